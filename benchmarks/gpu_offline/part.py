"""Runs one part: python -m benchmarks.gpu_offline.part MODULE:FUNCTION FOLDER.

A part is a generator of dicts of results. Each is written at once, so the results from before a failure are kept.
"""

import importlib
import json
import os
import sys
from pathlib import Path

GPU = not os.environ.get("RLJOB_GPU_REHEARSAL")

if __name__ == "__main__":
    module, _, function = sys.argv[1].partition(":")
    folder = Path(sys.argv[2])
    results = {}
    for new_results in getattr(importlib.import_module(f"benchmarks.gpu_offline.{module}"), function)(folder):
        results |= new_results
        (folder / "results.json").write_text(json.dumps(results))
