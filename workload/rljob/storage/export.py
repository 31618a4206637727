"""Writes the trained model as a folder that transformers, or peft, and vLLM load."""

import json
import shutil
from pathlib import Path

from safetensors import safe_open

from rljob.models import lora
from rljob.models.chat import Chat
from rljob.models.files import INDEX, WEIGHTS, ModelFiles
from rljob.storage import files
from rljob.storage.checkpoints import Stream
from rljob_api.spec import Lora


def write(folder: Path, shards: Stream, base: ModelFiles, chat: Chat, adapter: Lora | None, bf16: bool) -> None:
    sizes = {name: files.write(folder / name, pieces).bytes for name, pieces in shards}
    chat.tokenizer.save_pretrained(folder)
    if adapter and not adapter.merge:
        (folder / next(iter(sizes))).rename(folder / lora.WEIGHTS_FILE)
        lora.write_config(folder, adapter, base.name, base.revision)
        return
    if len(sizes) == 1:
        (folder / next(iter(sizes))).rename(folder / WEIGHTS)
    else:
        places = {key: name for name in sizes for key in safe_open(folder / name, "numpy").keys()}  # noqa: SIM118
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))

    source = base.without_weights()
    config = json.loads((source / "config.json").read_bytes())
    config.pop("torch_dtype", None)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16" if bf16 else "float32"}, indent=2))
    for path in (*source.glob("generation_config.json"), *source.glob("*.py")):
        shutil.copyfile(path, folder / path.name)
