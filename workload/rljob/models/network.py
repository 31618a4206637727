"""Loads a model with transformers."""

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
from rljob_api.spec import Lora, Model


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    positions: int | None
    layers: int
    width: int
    inner_width: int
    """Of what a token passes through in a layer's feed-forward part."""
    cache_width: int
    """Of a token's key and value in one layer."""
    attention_width: int
    """Of what a layer's attention saves of a token for the backward pass."""
    routed_width: int
    """Of the copies of a token that go to its experts. 0 for a dense model."""
    copied: bool
    """Whether loading it copies its weights, to fuse experts or to round them, rather than mapping its files."""
    lora: Lora | None = None
    """With its layers named."""
    adapter_parameters: int = 0
    head_width: int | None = None
    """None without attention heads, or with latent ones."""


def shape_of(folder: Path, settings: Model) -> ModelShape:
    """Builds the model without weights, which also shows that it can be trained here."""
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

    def given(name: str, otherwise: int) -> int:
        value = getattr(config.get_text_config(), name, None)
        return value if isinstance(value, int) and value > 0 else otherwise

    width = model.get_input_embeddings().embedding_dim
    heads = given("num_attention_heads", 1)
    head_width = given("head_dim", width // heads)
    query_width = heads * head_width
    key_width = given("num_key_value_heads", heads) * head_width
    normalises_heads = any(name.endswith(".q_norm") for name, _ in model.named_modules())
    adapter = lora.with_targets(settings.lora, model) if settings.lora else None
    return ModelShape(
        parameters=model.num_parameters(),
        positions=given("max_position_embeddings", 0) or None,
        layers=given("num_hidden_layers", 1),
        width=width,
        inner_width=given("num_experts_per_tok", 1)
        * given("moe_intermediate_size", given("intermediate_size", 4 * width)),
        cache_width=2 * key_width,
        attention_width=(5 if normalises_heads else 2) * (query_width + key_width),
        routed_width=given("num_experts_per_tok", 0) * width,
        copied=given("num_experts_per_tok", 0) > 0 or config.dtype not in (None, torch.bfloat16),
        lora=adapter,
        adapter_parameters=lora.size(adapter, model) if adapter else 0,
        head_width=head_width if given("num_attention_heads", 0) and not given("kv_lora_rank", 0) else None,
    )


def load(files: ModelFiles, bf16: bool) -> Any:
    """In evaluation mode, also for training: with dropout, the trainer's probabilities would not be the engine's."""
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


def hollow(files: ModelFiles, bf16: bool) -> Any:
    """A model whose weights take no memory until they are written."""
    config = AutoConfig.from_pretrained(files.without_weights(), trust_remote_code=files.trust_remote_code)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if bf16 else torch.float32, trust_remote_code=files.trust_remote_code
        )
    model.tie_weights()
    return model.eval()
