"""Runs one part: python -m benchmarks.gpu_offline.part MODULE:FUNCTION FOLDER.

A part is a generator of figures. They are written as they come, so those before a failure are kept.
"""

import importlib
import json
import os
import sys
from pathlib import Path

GPU = not os.environ.get("RLJOB_GPU_REHEARSAL")

if __name__ == "__main__":
    module, _, function = sys.argv[1].partition(":")
    folder, figures = Path(sys.argv[2]), {}
    for found in getattr(importlib.import_module(f"benchmarks.gpu_offline.{module}"), function)(folder):
        figures |= found
        (folder / "figures.json").write_text(json.dumps(figures))
