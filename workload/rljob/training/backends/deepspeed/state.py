"""Reads and writes a sharded model's state by whole parameter, so that it fits any ZeRO stage and any number of ranks.

Every function here that reads or writes a parameter is collective: all ranks must call it alike.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rljob.models import lora
from rljob.training.messages import Kind


def size(parameter: Any) -> int:
    return int(getattr(parameter, "ds_numel", None) or parameter.numel())


def trainable(model: Any) -> dict[str, Any]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def everything(model: Any) -> dict[str, Any]:
    """What a model's files hold: its parameters, tied ones once, and its lasting buffers."""
    lasting = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in lasting}


def buckets(tensors: dict[str, Any], max_elements: int) -> list[list[str]]:
    found: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if size(tensor) > room:
            found.append([])
            room = max_elements
        found[-1].append(name)
        room -= size(tensor)
    return found


def working_weights(model: Any, names: Iterable[str], as_in_files: bool) -> Iterator[tuple[str, Tensor]]:
    """The weights in the precision that the model computes in, gathered one at a time.

    transformers fuses some weights as it loads them. `as_in_files` gives them back as they stand in the model's files.
    A weight that has an adapter comes with that merged in.
    """
    tensors, adapted = everything(model), lora.layers(model)
    for name in names:
        owner, wrapped, leaf = name.partition(".base_layer.")
        layer = adapted[owner] if wrapped and leaf == "weight" else None
        needed = list(layer.parameters()) if layer else [tensors[name]]
        sharded = hasattr(tensors[name], "ds_id")
        with torch.no_grad(), deepspeed.zero.GatheredParameters(needed, enabled=sharded):
            whole = tensors[name].detach()
            if layer:
                whole = whole + layer.get_delta_weight(lora.ADAPTER)
            elif sharded:
                whole = whole.clone()
        if not as_in_files:
            yield name, whole
        elif ".lora_" in name:
            yield lora.name_in_file(name), whole
        else:
            yield from revert_weight_conversion(model, {name.replace(".base_layer.", "."): whole}).items()


def read(parameter: Any, kind: Kind) -> Tensor:
    if kind == "weights":
        whole: Tensor = utils.safe_get_full_fp32_param(parameter)
    else:
        whole = utils.safe_get_full_optimizer_state(parameter, kind)
    return whole.detach().contiguous()


def names_in(file: bytes) -> list[str]:
    """A safetensors file begins with the length of its header."""
    return [name for name in json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")]) if name != "__metadata__"]


def write(parameter: Any, kind: Kind, whole: Tensor) -> None:
    if not hasattr(parameter, "ds_id"):
        value, setters = whole, (utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state)
    else:
        # ZeRO-3's setters for a whole parameter fail unless the ranks divide its size.
        ranks = dist.get_world_size()
        padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks))
        value = padded.view(ranks, -1)[dist.get_rank()]
        setters = (utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state)
    if kind == "weights":
        setters[0](parameter, value)
    else:
        setters[1](parameter, value, kind)
