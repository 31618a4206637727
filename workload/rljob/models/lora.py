"""Low-rank adapters. They go into the model in place, so nothing wraps it as a model of some task."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import Lora

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
ADAPTER = "default"


def with_targets(lora: Lora, model: Any) -> Lora:
    """Names the layers, so that the trainer, the engines and the export all mean the same ones."""
    linear = sorted({name.rpartition(".")[2] for name in _linear_layers(model)})
    if unknown := [name for name in lora.target_modules if name not in linear]:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.model.lora.targetModules: the model has no {unknown[0]}. It has {', '.join(linear)}.",
        )
    return lora.but(target_modules=lora.target_modules or linear)


def size(lora: Lora, model: Any) -> int:
    layers = [each for name, each in _linear_layers(model).items() if name.rpartition(".")[2] in lora.target_modules]
    return sum(lora.rank * sum(layer.weight.shape) for layer in layers)


def attach(model: Any, lora: Lora) -> None:
    """Freezes all else."""
    import peft

    transposed = any(isinstance(layer, Conv1D) for layer in _linear_layers(model).values())
    peft.inject_adapter_in_model(_config(lora, fan_in_fan_out=transposed), model, ADAPTER)
    model.eval()


def layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextlib.contextmanager
def switched_off(model: Any) -> Iterator[None]:
    # peft's own switch skips modules and freezes parameters, and ZeRO counts on neither changing.
    adapted = layers(model).values()
    for layer in adapted:
        layer.set_scale(ADAPTER, 0)
    try:
        yield
    finally:
        for layer in adapted:
            layer.set_scale(ADAPTER, 1)


def name_in_file(name: str) -> str:
    return "base_model.model." + name.replace(f".{ADAPTER}.", ".")


def write_config(folder: Path, lora: Lora, base: str, revision: str | None) -> None:
    config = _config(lora, task_type="CAUSAL_LM", base_model_name_or_path=base, revision=revision, inference_mode=True)
    (folder / CONFIG_FILE).write_text(json.dumps(config.to_dict(), indent=2, default=sorted))


def _config(lora: Lora, **more: Any) -> Any:
    import peft

    return peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.target_modules), **more)


def _linear_layers(model: Any) -> dict[str, Any]:
    modules = model.base_model.named_modules()
    return {name: module for name, module in modules if isinstance(module, torch.nn.Linear | Conv1D)}
