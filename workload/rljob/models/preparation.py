"""Prepares a model's folder: with changes to its settings, without a stray adapter, and with dequantised weights.

The trainer, the engines and the export all read the prepared folder, so they cannot disagree on what the model is.
"""

import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

CONFIG_FILE = "config.json"
# The image processor's settings are a section of the first file or, if it has none, the whole of the second.
PROCESSOR_FILE = "processor_config.json"
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
QUANTIZATION = "quantization_config"
ADAPTER_PREFIX = "adapter_"
# The two keys under which a config may have its RoPE settings, the newer one first.
ROPE_KEYS = ("rope_parameters", "rope_scaling")


def read_config(folder: Path) -> Json:
    try:
        config: Json = json.loads((folder / CONFIG_FILE).read_bytes())
    except ValueError as error:
        raise Refusal(Reason.INVALID_MODEL, f"spec.model.name: {folder / CONFIG_FILE} is not JSON: {error}") from None
    return config


def with_overrides(config: Json, overrides: Json) -> Json:
    """Returns a model's config with the overrides merged in.

    In a model that also reads images, a key goes to `text_config` unless only the top level has it.
    """
    config = dict(config)
    for key, value in overrides.items():
        text_config = config.get("text_config")
        if isinstance(text_config, dict) and (key in text_config or key not in config):
            config["text_config"] = with_overrides(text_config, {key: value})
        elif key in ROPE_KEYS and isinstance(value, dict):
            # The settings may hold rope_theta too, which a new scaling must keep.
            rope_key = next((name for name in ROPE_KEYS if config.get(name)), ROPE_KEYS[1])
            config[rope_key] = _rope_settings(config.get(rope_key) or {}) | _rope_settings(value)
        elif isinstance(value, dict) and isinstance(config.get(key), dict):
            config[key] = with_overrides(config[key], value)
        else:
            config[key] = value
    return config


def prepared_config(folder: Path, overrides: Sequence[Json]) -> Json:
    """Returns the config that the model is trained with."""
    config = functools.reduce(with_overrides, overrides, read_config(folder))
    if config.get(QUANTIZATION):
        del config[QUANTIZATION]
    return config


def linked_folder(
    folder: Path, overrides: Sequence[Json], weights: Path | None = None, processor_overrides: Json | None = None
) -> Path:
    """Returns a folder with the prepared config, and links to the other files. That is `folder`, if it needs no change.

    An adapter's files are left out, because transformers would load them in place of the model. `weights` is a folder
    whose weights replace the model's own.
    """
    config = prepared_config(folder, overrides)
    paths = sorted(folder.iterdir())
    linked = [path for path in paths if not path.name.startswith(ADAPTER_PREFIX)]
    if weights:
        linked = [path for path in linked if ".safetensors" not in path.name] + sorted(weights.glob("*.safetensors*"))
    if config == read_config(folder) and linked == paths and not processor_overrides:
        return folder
    rewritten = {CONFIG_FILE: config} | (
        _processor_settings(folder, processor_overrides) if processor_overrides else {}
    )
    return Path(_temporary_links(tuple(linked), json.dumps(rewritten)).name)


def quantization_method(folder: Path) -> str | None:
    """Returns how the model's files are quantised, or None if they are not."""
    settings = read_config(folder).get(QUANTIZATION)
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


@functools.cache
def _temporary_links(paths: tuple[Path, ...], rewritten: str) -> tempfile.TemporaryDirectory[str]:
    """Returns a folder of links, and of the JSON files in `rewritten`. The cache keeps it while the process runs."""
    contents = json.loads(rewritten)
    links = tempfile.TemporaryDirectory(prefix="rljob-model-")
    for path in paths:
        if path.name not in contents:
            Path(links.name, path.name).symlink_to(path)
    for name, content in contents.items():
        Path(links.name, name).write_text(json.dumps(content, indent=2))
    return links


def _processor_settings(folder: Path, overrides: Json) -> dict[str, Json]:
    """Returns the content of each file with the image processor's settings, by name, with the overrides merged in."""

    def merged(settings: Json) -> Json:
        if "size" in overrides:  # Older files of Qwen's also have the size under these names, which would win.
            settings = {key: value for key, value in settings.items() if key not in ("min_pixels", "max_pixels")}
        return with_overrides(settings, overrides)

    names = [name for name in (PROCESSOR_FILE, IMAGE_PROCESSOR_FILE) if (folder / name).exists()]
    files = {name: json.loads((folder / name).read_bytes()) for name in names}
    if IMAGE_PROCESSOR_FILE in files:
        files[IMAGE_PROCESSOR_FILE] = merged(files[IMAGE_PROCESSOR_FILE])
    if "image_processor" in files.get(PROCESSOR_FILE, ()):
        files[PROCESSOR_FILE]["image_processor"] = merged(files[PROCESSOR_FILE]["image_processor"])
    return files


def _rope_settings(settings: Json) -> Json:
    return {"rope_type" if key == "type" else key: value for key, value in settings.items()}
