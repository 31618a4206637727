"""Builds the export of a language model: a folder that vLLM and transformers (or peft, for an adapter) can load."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rljob.models import lora
from rljob.models.chat import ChatTokenizer
from rljob.models.files import INDEX, WEIGHTS, ModelFiles
from rljob.storage.backend import PendingFile
from rljob_api.spec import LoraSpec

# A safetensors file, and the names of the tensors in it.
Shard = tuple[PendingFile, Sequence[str]]


def files(
    shards: Iterable[Shard],
    shard_count: int,
    base: ModelFiles,
    chat: ChatTokenizer,
    adapter: LoraSpec | None,
    bf16: bool,
) -> Iterator[PendingFile]:
    """Yields the export's files: the weights, the tokenizer and the config.

    The config comes last. No library loads a folder without it, so an incomplete export cannot be loaded by mistake.
    """
    adapter_only = adapter and not adapter.merge
    unsharded_name = lora.WEIGHTS_FILE if adapter_only else WEIGHTS
    weight_map: dict[str, str] = {}
    total_size = 0
    for file, tensor_names in shards:
        yield file if shard_count > 1 else replace(file, name=unsharded_name)
        weight_map |= dict.fromkeys(tensor_names, file.name)
        total_size += file.size
    if shard_count > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        yield PendingFile.of(INDEX, json.dumps(index, indent=2).encode())

    with tempfile.TemporaryDirectory(prefix="rljob-export-") as scratch:
        folder = Path(scratch)
        chat.tokenizer.save_pretrained(folder)
        yield from (_copy_of(path, folder) for path in folder.rglob("*") if path.is_file())
        if adapter and adapter_only:
            lora.write_config(folder, adapter, base.name, base.revision)
            yield _copy_of(folder / lora.CONFIG_FILE, folder)
            return
    source = base.without_weights()
    yield from (_copy_of(path, source) for path in (*source.glob("generation_config.json"), *source.glob("*.py")))
    config = json.loads((source / "config.json").read_bytes())
    config.pop("torch_dtype", None)
    config["dtype"] = "bfloat16" if bf16 else "float32"
    yield PendingFile.of("config.json", json.dumps(config, indent=2).encode())


def _copy_of(path: Path, folder: Path) -> PendingFile:
    """Reads a local file into memory, and names it by its path relative to `folder`."""
    return PendingFile.of(str(path.relative_to(folder)), path.read_bytes())
