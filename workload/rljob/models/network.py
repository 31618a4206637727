"""Builds a language model with transformers: with its weights, with uninitialized ones, or on the meta device."""

import textwrap
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.initialization import no_init_weights

from rljob.models import linear_attention, structure
from rljob.models.files import ModelFiles, TowerUse
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


def build_on_meta(folder: Path, trust_remote_code: bool, tower: TowerUse = "unused") -> Any:
    """Builds the model without any weights. Refuses one that transformers cannot build."""
    try:
        with torch.device("meta"):
            return _from_config(folder, trust_remote_code, tower)
    except Exception as error:  # A model's constructor may raise anything for a config that it does not expect.
        cause = textwrap.shorten(str(error), 300) or type(error).__name__
        fix = " Set spec.model.trustRemoteCode if you trust that code." if "trust_remote_code" in str(error) else ""
        raise Refusal(
            Reason.INVALID_MODEL, f"spec.model.name does not load as a causal language model: {cause}{fix}"
        ) from None


def load(files: ModelFiles, bf16: bool) -> Any:
    """Loads the model with its weights, in evaluation mode, and with its towers frozen unless `files` says otherwise.

    The trainer uses that mode too, because with dropout its probabilities would differ from the engine's.
    """
    transformers.utils.logging.disable_progress_bar()
    folder = files.with_weights()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=files.trust_remote_code)
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()  # The report would list each tensor of a tower that is not loaded.
    try:
        model, report = _auto_class(config, files.tower).from_pretrained(
            folder,
            dtype=torch.bfloat16 if bf16 else torch.float32,
            trust_remote_code=files.trust_remote_code,
            output_loading_info=True,
            **_attention_option(config),
        )
    finally:
        transformers.utils.logging.set_verbosity(verbosity)
    unused = unused_prefixes(model, files.tower)
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise Refusal(
            Reason.INVALID_MODEL, f"spec.model.name: its files lack {len(missing)} weights, such as {missing[0]}."
        )
    return _prepare(model, files.tower)


def load_uninitialized(files: ModelFiles, bf16: bool) -> Any:
    """Builds the model with uninitialized weights, which take no physical memory until they are written."""
    with no_init_weights():
        model = _from_config(
            files.without_weights(),
            files.trust_remote_code,
            files.tower,
            dtype=torch.bfloat16 if bf16 else torch.float32,
        )
    model.tie_weights()
    return model


def unused_prefixes(model: Any, tower: TowerUse) -> tuple[str, ...]:
    """Returns the prefixes of the tensors that no input passes through, and that the model's files may lack."""
    used = () if tower == "unused" else structure.image_tower_prefixes(model)
    return tuple(prefix for prefix in structure.tower_prefixes(model) if prefix not in used)


def _from_config(folder: Path, trust_remote_code: bool, tower: TowerUse, **options: Any) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    options |= _attention_option(config)
    model = _auto_class(config, tower).from_config(config, trust_remote_code=trust_remote_code, **options)
    return _prepare(model, tower)


def _auto_class(config: Any, tower: TowerUse) -> Any:
    """Returns the class that loads the model. Some models load only together with their tower, even for text."""
    if tower != "unused":
        return AutoModelForImageTextToText
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return AutoModelForImageTextToText if reads_images and not is_causal else AutoModelForCausalLM


def _attention_option(config: Any) -> dict[str, str]:
    """Selects the model's own attention code if it caps its scores. transformers' default silently drops the cap."""
    return {"attn_implementation": "eager"} if structure.setting(config, "attn_logit_softcapping") else {}


def _prepare(model: Any, tower: TowerUse) -> Any:
    frozen = unused_prefixes(model, tower) if tower == "trained" else structure.tower_prefixes(model)
    for name, parameter in model.named_parameters():
        if name.startswith(frozen):
            parameter.requires_grad_(False)
    linear_attention.install(model)
    return model.eval()
