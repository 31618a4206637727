"""A model of 7 billion parameters that takes no disk. It passes the preflight, which reads only its file's header."""

import json
import shutil

from transformers import Qwen2Config

from rljob.models import network
from tests.support import tiny
from tests.support.cluster import claim_mounts

PATH = "/hollow"


def share(cluster, namespace, tiny_model):
    """Returns pod settings that mount the model at `PATH`."""
    folder = cluster.folder / f"{namespace.name}-hollow"
    _write(folder, tiny_model)
    cluster.share(namespace.name, "hollow", folder)
    return claim_mounts({"hollow": PATH})


def _write(folder, tiny_model):
    """Writes the model, with the tiny one's tokenizer. Its weights are a hole in their file."""
    shutil.copytree(tiny_model, folder)
    folder.chmod(0o755)
    Qwen2Config(**tiny.SEVEN_BILLION).save_pretrained(folder)
    entries = {}
    size = 0
    for name, tensor in network.build_on_meta(folder, False).state_dict().items():
        end = size + 2 * tensor.numel()
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [size, end]}
        size = end
    header = json.dumps(entries).encode()
    weights = folder / "model.safetensors"
    with weights.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    weights.chmod(0o644)
