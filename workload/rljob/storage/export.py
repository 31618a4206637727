"""Builds the export of a language model: a folder that vLLM and transformers (or peft, for an adapter) can load."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rljob.models import preparation
from rljob.models.chat import PROCESSOR_TEMPLATE_FILE, ChatTokenizer
from rljob.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, SMALL_FILES, WEIGHTS, ModelFiles, Shapes
from rljob.models.hub_cache import GENERATION_CONFIG
from rljob.storage.backend import PendingFile
from rljob_api.credentials import is_credential
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# A safetensors file, and the shapes of the tensors in it.
Shard = tuple[PendingFile, Shapes]
# Files of the source that describe other weights than the export's, or the training that made them.
NOT_COPIED = ("*.index.json", "trainer_state.json", "*_results.json", "*quant*_config.json")
MAX_UNKNOWN_FILE_BYTES = 2**20
# These may be large. They also name tokens, and so can look like files with secrets.
_MODEL_FILE = re.compile(
    r"(tokenizer|vocab|merges|tekken|special_tokens_map|added_tokens)\..*|.*config\.json|.*\.(py|model|tiktoken)"
)


@dataclass(frozen=True)
class ExportContents:
    """What an export must hold."""

    shapes: Shapes
    """Every tensor. For a whole model, these are the tensors of the source's files."""
    file_count: int
    adapter_config: bytes | None
    """peft's configuration if the export is an adapter, or None if it is a whole model."""


def files(
    shards: Iterable[Shard], contents: ExportContents, base: ModelFiles, chat: ChatTokenizer, bf16: bool
) -> Iterator[PendingFile]:
    """Yields the export's files: the weights, the tokenizer, the source's other files, and the config.

    The config comes last, and only if the weights are complete. No library loads a folder without it, so an incomplete
    export cannot be loaded by mistake.
    """
    yield from _weight_files(shards, contents)
    source = base.without_weights()
    side_files = _source_files(source) | _tokenizer_files(chat)
    if PROCESSOR_TEMPLATE_FILE in side_files:
        side_files[PROCESSOR_TEMPLATE_FILE] = _json_bytes({"chat_template": chat.image_template})
    generation_config = side_files.pop(GENERATION_CONFIG, None)
    yield from (PendingFile.of(name, content) for name, content in side_files.items())
    if contents.adapter_config:
        yield PendingFile.of(ADAPTER_CONFIG, contents.adapter_config)
        return
    if generation_config := _with_end_tokens(generation_config, chat):
        yield PendingFile.of(GENERATION_CONFIG, generation_config)
    config = preparation.read_config(source)
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        had_dtype = [section.pop(key, None) for key in ("torch_dtype", "dtype")]
        if section is config or any(had_dtype):
            section["dtype"] = "bfloat16" if bf16 else "float32"
    yield PendingFile.of(preparation.CONFIG_FILE, _json_bytes(config))


def _weight_files(shards: Iterable[Shard], contents: ExportContents) -> Iterator[PendingFile]:
    unsharded_name = ADAPTER_WEIGHTS if contents.adapter_config else WEIGHTS
    weight_map: dict[str, str] = {}
    written: Shapes = {}
    total_size = 0
    for file, shapes in shards:
        yield file if contents.file_count > 1 else replace(file, name=unsharded_name)
        weight_map |= dict.fromkeys(shapes, file.name)
        written |= shapes
        total_size += file.size
    _require_complete(written, contents.shapes)
    if contents.file_count > 1:
        yield PendingFile.of(INDEX, _json_bytes({"metadata": {"total_size": total_size}, "weight_map": weight_map}))


def _require_complete(written: Shapes, expected: Shapes) -> None:
    if differing := sorted(name for name in written | expected if written.get(name) != expected.get(name)):
        name = differing[0]
        raise Failure(
            Reason.EXPORT_INCOMPLETE,
            f"The export would differ from its source in {len(differing)} tensors. For example, {name} has the shape "
            f"{written.get(name)} there, and should have {expected.get(name)}. The checkpoints are intact.",
        )


def _source_files(source: Path) -> dict[str, bytes]:
    """Returns the source's files other than its weights and config, such as its processor's settings and its code."""
    paths = {path for pattern in (*SMALL_FILES, "LICENSE*", "NOTICE*") for path in source.glob(pattern)}
    left_out = {path for pattern in (preparation.CONFIG_FILE, *NOT_COPIED) for path in source.glob(pattern)}
    copied = (path for path in sorted(paths - left_out) if path.is_file() and _belongs_to_model(path))
    return {path.name: path.read_bytes() for path in copied}


def _belongs_to_model(path: Path) -> bool:
    """Returns False for a credential or a dataset that merely lies in the model's folder."""
    if _MODEL_FILE.fullmatch(path.name):
        return True
    return path.stat().st_size <= MAX_UNKNOWN_FILE_BYTES and not is_credential(path)


def _tokenizer_files(chat: ChatTokenizer) -> dict[str, bytes]:
    """Returns the files of the tokenizer and the chat template that were trained with."""
    with tempfile.TemporaryDirectory(prefix="rljob-export-") as scratch:
        chat.tokenizer.save_pretrained(scratch)
        paths = (path for path in Path(scratch).rglob("*") if path.is_file())
        return {str(path.relative_to(scratch)): path.read_bytes() for path in paths}


def _with_end_tokens(generation_config: bytes | None, chat: ChatTokenizer) -> bytes | None:
    """Adds any end tokens that the file lacks, so that a served model stops where it did in training."""
    settings = json.loads(generation_config or b"{}")
    named = settings.get("eos_token_id")
    if set(chat.end_tokens) <= set(named if isinstance(named, list) else [named]):
        return generation_config
    return _json_bytes(settings | {"eos_token_id": list(chat.end_tokens)})


def _json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()
