"""Reads and writes a LoRA adapter in peft's format."""

import json
import math
import re
import warnings
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from rljob.models import lora, network
from rljob.models.file_layout import FileLayout
from rljob.models.files import ADAPTER_CONFIG, ADAPTER_FIELD, ADAPTER_WEIGHTS, ModelFiles, Shapes
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LoraSpec

PREFIX = "base_model.model."
MERGE_ADVICE = "Merge it into its base model with peft, and name the result in spec.model.name."
_LORA_MATRIX = re.compile(r"(?P<layer>.+)\.lora_[AB]\.weight")


def settings_of(files: ModelFiles, written: LoraSpec) -> tuple[LoraSpec, bool]:
    """Returns the settings with which to go on from an adapter, and whether it has fused experts.

    Refuses an adapter that is more than plain LoRA, and settings in `written` that contradict it.
    """
    config, tensors = _read(files)
    if config.get("peft_type") != "LORA":
        raise _refusal(f"is of the type {config.get('peft_type')}, and not LoRA. {MERGE_ADVICE}")
    if other := [name for name in tensors if not _LORA_MATRIX.fullmatch(name)]:
        raise _refusal(f"has more than LoRA's matrices on linear layers, such as {other[0]}. {MERGE_ADVICE}")
    has_experts = any(".experts." in name for name in tensors)
    patterns = [*(config.get("rank_pattern") or ()), *(config.get("alpha_pattern") or ())]
    if any(not (has_experts and "gate_up_proj" in pattern) for pattern in patterns):
        raise _refusal(f"has ranks or alphas that differ by layer. {MERGE_ADVICE}")
    if config.get("alora_invocation_tokens") or config.get("layer_replication"):
        raise _refusal(f"is a variant of LoRA that changes how the model runs. {MERGE_ADVICE}")
    if re.match("pissa|olora|corda|loftq|lora_ga", initialization := str(config.get("init_lora_weights"))):
        raise _refusal(f"was initialised with {initialization}, which also changes the base weights. {MERGE_ADVICE}")
    changed = [name for name, tensor in tensors.items() if name.endswith("lora_B.weight") and tensor.any()]
    layers = {name.split(".")[-3] for name in changed or tensors} - {"experts", "base_layer"}
    if has_experts:
        layers |= {"gate_proj", "up_proj", "down_proj"}
    found = {"rank": int(config["r"]), "alpha": max(round(config["lora_alpha"]), 1)}
    for name, value in found.items():
        # The API server fills in defaults, so a default value does not show that the user wrote it.
        if getattr(written, name) not in (value, LoraSpec.model_fields[name].default):
            raise _refusal(f"has {name} {value}, and spec.model.lora.{name} is {getattr(written, name)}. Remove that.")
    if written.target_modules and (left_out := sorted(layers - set(written.target_modules))):
        raise _refusal(f"adapts {left_out[0]}, which spec.model.lora.targetModules leaves out. Add it.")
    return written.updated(**found, target_modules=written.target_modules or sorted(layers)), has_experts


def base_model_of(files: ModelFiles) -> str:
    """Returns the name of the model that the adapter says it was trained on, or an empty string."""
    return str(json.loads((files.adapter_folder() / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path") or "")


def load_initial(model: Any, adapter: lora.Adapter) -> None:
    """Loads `adapter.initial`, if there is one, into the model's attached adapter. Refuses one that does not fit."""
    import peft

    if adapter.initial is None:
        return
    config, tensors = _read(adapter.initial)
    # Rank-stabilised LoRA and a fractional alpha only scale the product, so they are folded into one of its factors.
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    factor = scale * adapter.settings.rank / adapter.settings.alpha
    tensors = {name: tensor.float() * (factor if ".lora_B." in name else 1) for name, tensor in tensors.items()}
    tensors = _in_models_names(tensors, model)
    try:
        with warnings.catch_warnings(action="ignore"):  # The preflight loads into a model on the meta device.
            result = peft.set_peft_model_state_dict(model, tensors, lora.ADAPTER)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise _refusal(f"was trained on another model than spec.model.name: {cause}") from None
    if result.unexpected_keys:
        raise _refusal(f"adapts {result.unexpected_keys[0]}, which the language model lacks. {MERGE_ADVICE}")


def name_in_file(name: str, layout: FileLayout) -> str:
    """Returns the key of an adapter's parameter in peft's weights file.

    Layers are named as in the class that the model is published as, since that is the class that vLLM serves.
    """
    layer, _, matrix = name.partition(".lora_")
    return f"{PREFIX}{layout.published_name(layer)}.lora_{matrix.replace(f'.{lora.ADAPTER}.', '.')}"


def expected_shapes(adapter: lora.Adapter, base: ModelFiles, layout: FileLayout) -> Shapes:
    """Returns the tensors that the adapter's weights file must have, by attaching it on the meta device."""
    model = network.build_on_meta(base.without_weights(), base.trust_remote_code, base.tower)
    lora.attach(model, adapter)
    parameters = ((name, tensor) for name, tensor in model.named_parameters() if lora.is_adapter_tensor(name))
    return {name_in_file(name, layout): tuple(tensor.shape) for name, tensor in parameters}


def config_for(adapter: lora.Adapter, base: ModelFiles, layout: FileLayout | None = None) -> bytes:
    """Returns the content of peft's configuration file. With the `layout`, peft adapts exactly the trained layers."""
    import peft

    config = peft.LoraConfig(
        r=adapter.settings.rank,
        lora_alpha=adapter.settings.alpha,
        target_modules=_exact_targets(adapter, layout) if layout else list(adapter.settings.target_modules),
        exclude_modules=_towers_pattern(adapter, layout) if layout else None,
        task_type="CAUSAL_LM",
        base_model_name_or_path=base.name,
        revision=base.revision,
        inference_mode=True,
    )
    return json.dumps(config.to_dict(), indent=2, default=sorted).encode()


def _exact_targets(adapter: lora.Adapter, layout: FileLayout) -> list[str]:
    """Returns the targets, each with its parent's name if peft would otherwise extend it to fused experts."""
    targets = list(adapter.settings.target_modules)
    names = [name for group in layout.groups for name in group.model_names]
    if adapter.experts or not any(".experts." in name for name in names):
        return targets
    layers = [name.split(".")[-3:-1] for name in names if name.endswith(".weight")]
    return sorted({".".join(layer) for layer in layers if layer[-1] in targets})


def _towers_pattern(adapter: lora.Adapter, layout: FileLayout) -> str | None:
    """Returns a pattern for the towers that have layers with the targets' names, or None if there are none."""
    text_words = {word for group in layout.groups for name in group.file_names for word in name.split(".")}
    towers = set()
    for name in layout.other_names:
        words = name.split(".")
        own_words = [word for word in words if word not in text_words]
        if own_words and set(words) & set(adapter.settings.target_modules):
            towers.add(re.escape(own_words[0]))
    return rf"(.*\.)?({'|'.join(sorted(towers))})\..*" if towers else None


def _in_models_names(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Renames an adapter's tensors to the model's layers, and drops the layers that it has not changed.

    The adapter may be for the model's text-only class or for its multimodal one, whose names have another prefix.
    """

    def without_prefix(layer: str) -> str:
        return re.sub(r"^((base_model|model|language_model|backbone)\.)+", "", layer)

    layers = {without_prefix(name): name for name in lora.adapted_layers(model)}
    renamed = {}
    for name, tensor in tensors.items():
        layer, _, matrix = name.partition(".lora_")
        if without_prefix(layer) in layers:
            renamed[f"{PREFIX}{layers[without_prefix(layer)]}.lora_{matrix}"] = tensor
        elif ".experts." in name or tensors[f"{layer}.lora_B.weight"].any():
            renamed[name] = tensor  # peft converts the adapters of single experts, and reports any other.
    return renamed


def _read(files: ModelFiles) -> tuple[Json, dict[str, Tensor]]:
    folder = files.adapter_folder()
    try:
        return json.loads((folder / ADAPTER_CONFIG).read_bytes()), safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
    except (ValueError, SafetensorError) as error:
        raise _refusal(f"has a damaged file ({error}). Download it again.") from None


def _refusal(problem: str) -> Refusal:
    return Refusal(Reason.INVALID_MODEL, f"{ADAPTER_FIELD} {problem}")
