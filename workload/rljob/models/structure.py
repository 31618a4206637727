"""Finds a transformers model's backbone, its layers' settings, and the towers for images or sound that text skips."""

import inspect
from collections.abc import Callable
from typing import Any

import transformers


def backbone(model: Any) -> Any:
    """Returns the model without its output head. Given a backbone, returns that."""
    if model.base_model is not model:
        return model.base_model
    # Llama 4's `base_model_prefix` names the attribute of its multimodal class only.
    return getattr(model, "model", model)


def takes_encoded_images(model: Any) -> bool:
    """Returns whether the model can be given its tower's output in the place of pixels."""
    return "mm_encoder_outputs" in inspect.signature(backbone(model).forward).parameters


def tower_prefixes(model: Any) -> tuple[str, ...]:
    """Returns the prefixes of the names of all tensors and modules in the model's towers."""
    trunk = backbone(model)
    decoder = trunk.get_decoder()
    if model.config.get_text_config() is model.config or decoder is trunk:
        return ()
    towers = [child for child in trunk.children() if decoder not in child.modules()]
    prefixes = [f"{name}." for name, module in model.named_modules() if module in towers]
    # Such as the embedding that some models put between the rows of an image.
    own = {id(parameter) for parameter in trunk.parameters(recurse=False)}
    return (*prefixes, *(name for name, parameter in model.named_parameters() if id(parameter) in own))


def image_tower_prefixes(model: Any) -> tuple[str, ...]:
    """Returns those of `tower_prefixes` that images pass through: the vision tower and its projector."""
    return tuple(prefix for prefix in tower_prefixes(model) if "audio" not in prefix)


def frozen_tower_prefixes(model: Any) -> tuple[str, ...]:
    """Returns those of `tower_prefixes` under which no parameter is trained."""
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return tuple(prefix for prefix in tower_prefixes(model) if not any(name.startswith(prefix) for name in trained))


def has_separate_backbone(model: Any) -> bool:
    """Returns whether `backbone` leaves out the output head. Llama 4's class for images has no such part."""
    return model.get_output_embeddings() not in set(backbone(model).modules())


def text_naming(model: Any) -> Callable[[str], str]:
    """Returns a function from a tensor's name in the model to its name in the class that a job on text loads.

    Qwen3.5 and Llama 4 have a class without the tower, whose names lack one word. Checkpoints use those names.
    """
    trunk = backbone(model)
    text_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if not tower_prefixes(model) or text_class is None or type(model.config) is text_class.config_class:
        return lambda name: name
    holder = next(name for name, child in trunk.named_children() if trunk.get_decoder() in child.modules())
    return lambda name: name.replace(f"{holder}.", "", 1)


def setting(config: Any, name: str) -> Any:
    """Returns a setting of the model's text layers, or None. Where layers differ, returns the largest value."""
    text_config = config.get_text_config()
    if name not in (getattr(text_config, "per_layer_attributes", None) or ()):
        return getattr(text_config, name, None)
    return max(filter(None, (getattr(layer, name, None) for layer in text_config.per_layer_config)), default=None)


def needs_own_attention(model: Any) -> bool:
    """Returns whether the model's attention has capped scores, chunks or sinks, which packed attention lacks."""
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    return has_sinks or any(setting(model.config, name) for name in ("attn_logit_softcapping", "attention_chunk_size"))


def size(config: Any, name: str) -> int | None:
    """Returns a `setting` that is a positive integer, or None for any other value."""
    value = setting(config, name)
    return value if isinstance(value, int) and value > 0 else None
