"""Lists and opens the safetensors files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from rljob.models.hub_cache import INDEX, WEIGHTS


def names(folder: Path) -> list[str]:
    """Returns the names of the files that hold the model's weights, whether or not they are there."""
    if not (folder / INDEX).exists():
        return [WEIGHTS]
    return sorted(set(json.loads((folder / INDEX).read_text())["weight_map"].values()))


def open_tensors(folder: Path) -> dict[str, Any]:
    """Returns, for each of the model's tensors, the open file that has it."""
    return {tensor: file for file in (_open(folder / name) for name in names(folder)) for tensor in file.offset_keys()}


def add_file(folder: Path, tensors: dict[str, Any]) -> None:
    """Adds tensors to a saved model, in a file of their own."""
    import safetensors.torch

    safetensors.torch.save_file(tensors, folder / "model-added.safetensors", {"format": "pt"})
    if (folder / WEIGHTS).exists():  # transformers would prefer a file of this name to the index.
        (folder / WEIGHTS).rename(folder / "model-first.safetensors")
    weight_map = {tensor: path.name for path in folder.glob("*.safetensors") for tensor in _open(path).offset_keys()}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _open(path: Path) -> Any:
    return safe_open(path, "pt")
