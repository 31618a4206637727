"""Loads a causal language model with transformers, or reads its dimensions without loading it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from rljob.models import lora
from rljob.models.files import ModelFiles
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LoraSpec, ModelSpec


@dataclass(frozen=True)
class ModelShape:
    """A model's dimensions, for estimating its memory. A width counts the elements for one token in one layer."""

    parameters: int
    positions: int | None
    """The maximum context length, if the model declares one."""
    layers: int
    width: int
    """The hidden size."""
    inner_width: int
    """The feed-forward network's intermediate size, summed over the experts that a token is routed to."""
    cache_width: int
    """The size of a token's key and value together."""
    attention_width: int
    """The size of the activations that attention saves for the backward pass."""
    routed_width: int
    """The size of the copies of a token that are sent to its experts. 0 for a dense model."""
    copied: bool
    """Whether loading copies the weights, to fuse experts or convert the dtype, instead of memory-mapping the files."""
    lora: LoraSpec | None = None
    """The LoRA settings, with the target modules filled in."""
    adapter_parameters: int = 0
    head_width: int | None = None
    """The size of an attention head. None if the model has no attention heads, or uses latent attention."""


def shape_of(folder: Path, settings: ModelSpec) -> ModelShape:
    """Returns the model's dimensions by building it on the meta device. Refuses a model that cannot be trained."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    except (ValueError, OSError) as error:
        cause = str(error).splitlines()[0]
        fix = " Set spec.model.trustRemoteCode if you trust that code." if "trust_remote_code" in str(error) else ""
        raise Refusal(
            Reason.INVALID_MODEL, f"spec.model.name does not load as a causal language model: {cause}{fix}"
        ) from None
    if getattr(config, "quantization_config", None):
        raise Refusal(
            Reason.INVALID_MODEL, "spec.model.name is quantised, and cannot be trained. Name the original model."
        )

    def dimension(name: str, default: int) -> int:
        value = getattr(config.get_text_config(), name, None)
        return value if isinstance(value, int) and value > 0 else default

    width = model.get_input_embeddings().embedding_dim
    heads = dimension("num_attention_heads", 1)
    head_width = dimension("head_dim", width // heads)
    query_width = heads * head_width
    key_width = dimension("num_key_value_heads", heads) * head_width
    experts_per_token = dimension("num_experts_per_tok", 0)
    intermediate_size = dimension("moe_intermediate_size", dimension("intermediate_size", 4 * width))
    normalises_heads = any(name.endswith(".q_norm") for name, _ in model.named_modules())
    adapter = lora.with_targets(settings.lora, model) if settings.lora else None
    return ModelShape(
        parameters=model.num_parameters(),
        positions=dimension("max_position_embeddings", 0) or None,
        layers=dimension("num_hidden_layers", 1),
        width=width,
        inner_width=max(experts_per_token, 1) * intermediate_size,
        cache_width=2 * key_width,
        attention_width=(5 if normalises_heads else 2) * (query_width + key_width),
        routed_width=experts_per_token * width,
        copied=experts_per_token > 0 or config.dtype not in (None, torch.bfloat16),
        lora=adapter,
        adapter_parameters=lora.parameter_count(adapter, model) if adapter else 0,
        head_width=head_width if dimension("num_attention_heads", 0) and not dimension("kv_lora_rank", 0) else None,
    )


def load(files: ModelFiles, bf16: bool) -> Any:
    """Loads the model with its weights, in evaluation mode.

    The trainer uses that mode too, because with dropout its probabilities would differ from the engine's.
    """
    transformers.utils.logging.disable_progress_bar()
    model, report = AutoModelForCausalLM.from_pretrained(
        files.with_weights(),
        dtype=torch.bfloat16 if bf16 else torch.float32,
        trust_remote_code=files.trust_remote_code,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise Refusal(
            Reason.INVALID_MODEL, f"spec.model.name: its files lack {len(missing)} weights, such as {missing[0]}."
        )
    return model.eval()


def load_uninitialized(files: ModelFiles, bf16: bool) -> Any:
    """Builds the model with uninitialized weights, which take no physical memory until they are written."""
    config = AutoConfig.from_pretrained(files.without_weights(), trust_remote_code=files.trust_remote_code)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if bf16 else torch.float32, trust_remote_code=files.trust_remote_code
        )
    model.tie_weights()
    return model.eval()
