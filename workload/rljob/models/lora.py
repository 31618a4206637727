"""LoRA adapters. They are injected into the model in place, so none of peft's task-specific classes wraps the model."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LoraSpec

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# peft's name for the only adapter.
ADAPTER = "default"


def with_targets(lora: LoraSpec, model: Any) -> LoraSpec:
    """Returns the settings with `target_modules` filled in, by default with all linear layers except the output head.

    An explicit list ensures that the trainer, the engines and the export all adapt the same layers. Refuses a target
    that the model does not have.
    """
    linear = sorted({name.rpartition(".")[2] for name in _linear_layers(model)})
    if unknown := [name for name in lora.target_modules if name not in linear]:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.model.lora.targetModules: the model has no {unknown[0]}. It has {', '.join(linear)}.",
        )
    return lora.updated(target_modules=lora.target_modules or linear)


def parameter_count(lora: LoraSpec, model: Any) -> int:
    """Returns the number of parameters that the adapter would add to the model."""
    layers = [layer for name, layer in _linear_layers(model).items() if name.rpartition(".")[2] in lora.target_modules]
    return sum(lora.rank * sum(layer.weight.shape) for layer in layers)


def attach(model: Any, lora: LoraSpec) -> None:
    """Injects a new adapter into the model, and freezes all other parameters."""
    import peft

    transposed = any(isinstance(layer, Conv1D) for layer in _linear_layers(model).values())
    peft.inject_adapter_in_model(_peft_config(lora, fan_in_fan_out=transposed), model, ADAPTER)
    model.eval()


def adapted_layers(model: Any) -> dict[str, Any]:
    """Returns the layers that have an adapter, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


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


def name_in_file(name: str) -> str:
    """Returns the key that an adapter's parameter has in peft's weights file."""
    return "base_model.model." + name.replace(f".{ADAPTER}.", ".")


def write_config(folder: Path, lora: LoraSpec, base: str, revision: str | None) -> None:
    """Writes peft's configuration file into the folder. `base` and `revision` identify the base model."""
    config = _peft_config(
        lora, task_type="CAUSAL_LM", base_model_name_or_path=base, revision=revision, inference_mode=True
    )
    (folder / CONFIG_FILE).write_text(json.dumps(config.to_dict(), indent=2, default=sorted))


def _peft_config(lora: LoraSpec, **options: Any) -> Any:
    import peft

    return peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.target_modules), **options)


def _linear_layers(model: Any) -> dict[str, Any]:
    modules = model.base_model.named_modules()
    return {name: module for name, module in modules if isinstance(module, torch.nn.Linear | Conv1D)}
