"""Writes the trained model as a folder that transformers and vLLM load."""

import json
import shutil
from pathlib import Path

from safetensors import safe_open

from rljob.models.chat import Chat
from rljob.models.files import INDEX, WEIGHTS
from rljob.storage import files
from rljob.storage.checkpoints import Stream


def write(folder: Path, shards: Stream, source: Path, chat: Chat, bf16: bool) -> None:
    """`source` is the folder of the model that the run started from."""
    sizes = {name: files.write(folder / name, pieces).bytes for name, pieces in shards}
    if len(sizes) == 1:
        (folder / next(iter(sizes))).rename(folder / WEIGHTS)
    else:
        places = {key: name for name in sizes for key in safe_open(folder / name, "numpy").keys()}  # noqa: SIM118
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))

    config = json.loads((source / "config.json").read_bytes())
    config.pop("torch_dtype", None)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16" if bf16 else "float32"}, indent=2))
    for path in (*source.glob("generation_config.json"), *source.glob("*.py")):
        shutil.copyfile(path, folder / path.name)
    chat.tokenizer.save_pretrained(folder)
