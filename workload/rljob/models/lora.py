"""LoRA adapters. They are injected into the model in place, so none of peft's task-specific classes wraps the model."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rljob.models import structure
from rljob.models.files import ModelFiles
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LoraSpec

# peft's name for the only adapter.
ADAPTER = "default"
# The names of an adapted layer's own parameters.
MATRICES = (f"lora_A.{ADAPTER}.weight", f"lora_B.{ADAPTER}.weight")
# peft moves the tensors of a layer that it adapts into this submodule.
_BASE_LAYER = ".base_layer"


@dataclass(frozen=True)
class Adapter:
    """The adapter that a job trains."""

    settings: LoraSpec
    """spec.model.lora, with the rank, alpha and target modules resolved."""
    experts: bool = False
    """Whether fused experts are adapted too. They are only to go on from an adapter or a checkpoint that has them."""
    initial: ModelFiles | None = None
    """The files of spec.model.lora.adapter."""


def resolve_targets(model: Any, requested: Sequence[str], experts: bool, field: str) -> list[str]:
    """Returns the requested names of layers or, by default, all that can be adapted. Refuses any other name.

    An explicit list ensures that the trainer, the engines and the export all adapt the same layers.
    """
    adaptable = sorted({_leaf(name) for name, layer in _linear_layers(model).items() if _can_adapt(model, name, layer)})
    # peft finds the fused experts by the names of the layers that they replace.
    if not experts and (unknown := [name for name in requested if name not in adaptable]):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"{field}: the model has no {unknown[0]} that can be adapted. It has {', '.join(adaptable)}.",
        )
    return list(requested or adaptable)


def attach(model: Any, adapter: Adapter) -> None:
    """Injects a new adapter into the model or backbone, and freezes all other parameters."""
    import peft

    layers = _linear_layers(model)
    targets = adapter.settings.target_modules
    # peft extends a short name, such as up_proj, to the fused experts that once had layers of that name.
    names = list(targets) if adapter.experts else [name for name in layers if _leaf(name) in targets]
    towers = structure.tower_prefixes(model)
    config = peft.LoraConfig(
        r=adapter.settings.rank,
        lora_alpha=adapter.settings.alpha,
        target_modules=names,
        exclude_modules=f"({'|'.join(map(re.escape, towers))}).*" if towers and adapter.experts else None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    peft.inject_adapter_in_model(config, model, ADAPTER)
    model.eval()


def adapted_layers(model: Any) -> dict[str, Any]:
    """Returns the layers that have an adapter, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def adapts_experts(model: Any) -> bool:
    """Returns whether the model's adapter includes fused experts."""
    return any(hasattr(layer, "parameter_name") for layer in adapted_layers(model).values())


def is_adapter_tensor(name: str) -> bool:
    return ".lora_" in name


def name_without_adapter(name: str) -> str:
    """Returns the name that a layer or a tensor had before an adapter was attached. The adapter's own keep theirs."""
    return name if is_adapter_tensor(name) else name.replace(_BASE_LAYER, "")


def layers_by_weight(model: Any) -> dict[str, Any]:
    """Returns each adapted layer by the name that the weight which it changes had before the adapter was attached."""
    return {
        f"{name_without_adapter(name)}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for name, layer in adapted_layers(model).items()
    }


def weight_change(layer: Any) -> Tensor:
    """Returns what merging an adapted layer adds to its weight."""
    change: Tensor = layer.get_delta_weight(ADAPTER)
    return change


@contextlib.contextmanager
def disabled(model: Any) -> Iterator[None]:
    """Makes the model compute as the base model within the context, by scaling the adapter to 0.

    peft's own switch skips modules and freezes parameters, and ZeRO relies on neither changing.
    """
    adapted = adapted_layers(model).values()
    for layer in adapted:
        layer.set_scale(ADAPTER, 0)
    try:
        yield
    finally:
        for layer in adapted:
            layer.set_scale(ADAPTER, 1)


def _linear_layers(model: Any) -> dict[str, Any]:
    """Returns the linear layers that text passes through, except the output head, by name."""
    in_backbone = set(structure.backbone(model).modules()) - {model.get_output_embeddings()}
    towers = structure.tower_prefixes(model)
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module in in_backbone and not name.startswith(towers)
    }


def _can_adapt(model: Any, name: str, layer: Any) -> bool:
    """Returns whether an adapter on the layer would get a gradient, and would act alike in transformers and vLLM."""
    parent = type(model.get_submodule(name.rpartition(".")[0])).__name__
    # A subclass, such as Llama 4's router, may compute more than a product. Falcon's does not.
    is_plain = type(layer).forward in (torch.nn.Linear.forward, Conv1D.forward) or "Falcon" in type(layer).__name__
    # Mamba's code reads these weights directly, and an indexer only chooses which tokens are attended to.
    is_bypassed = _leaf(name) in ("out_proj", "dt_proj") and re.search("Mamba|Mixer", parent)
    # vLLM reorders the rows of these weights as it loads them, but not those of an adapter.
    is_served_wrongly = "Llama4" in parent and _leaf(name) in ("q_proj", "k_proj")
    return is_plain and not is_bypassed and not is_served_wrongly and "Indexer" not in parent


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
