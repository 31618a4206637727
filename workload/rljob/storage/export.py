"""The trained model's files, as a folder that transformers, or peft, and vLLM load."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rljob.models import lora
from rljob.models.chat import Chat
from rljob.models.files import INDEX, WEIGHTS, ModelFiles
from rljob.storage.backend import File
from rljob_api.spec import Lora

# A file of weights, and the names of those in it.
Shard = tuple[File, Sequence[str]]


def files(
    shards: Iterable[Shard], count: int, base: ModelFiles, chat: Chat, adapter: Lora | None, bf16: bool
) -> Iterator[File]:
    """The configuration comes last, since nothing loads a folder without it."""
    only_adapter = adapter and not adapter.merge
    places: dict[str, str] = {}
    size = 0
    for file, names in shards:
        yield file if count > 1 else replace(file, name=lora.WEIGHTS_FILE if only_adapter else WEIGHTS)
        places |= dict.fromkeys(names, file.name)
        size += file.size
    if count > 1:
        yield File.of(INDEX, json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2).encode())

    with tempfile.TemporaryDirectory(prefix="rljob-export-") as scratch:
        chat.tokenizer.save_pretrained(folder := Path(scratch))
        yield from (_copy(path, folder) for path in folder.rglob("*") if path.is_file())
        if adapter and only_adapter:
            lora.write_config(folder, adapter, base.name, base.revision)
            yield _copy(folder / lora.CONFIG_FILE, folder)
            return
    source = base.without_weights()
    yield from (_copy(path, source) for path in (*source.glob("generation_config.json"), *source.glob("*.py")))
    config = json.loads((source / "config.json").read_bytes())
    config.pop("torch_dtype", None)
    config["dtype"] = "bfloat16" if bf16 else "float32"
    yield File.of("config.json", json.dumps(config, indent=2).encode())


def _copy(path: Path, folder: Path) -> File:
    return File.of(str(path.relative_to(folder)), path.read_bytes())
