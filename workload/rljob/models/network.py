"""Loads a model with transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from rljob.models.files import ModelFiles
from rljob_api.errors import Refusal


@dataclass(frozen=True)
class Shape:
    parameters: int
    positions: int | None


def shape_of(folder: Path, trust_remote_code: bool) -> Shape:
    """Builds the model without weights, which also shows that it can be trained here."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    except (ValueError, OSError) as error:
        cause = str(error).splitlines()[0]
        fix = " Set spec.model.trustRemoteCode if you trust that code." if "trust_remote_code" in str(error) else ""
        raise Refusal(
            "InvalidModel", f"spec.model.name does not load as a causal language model: {cause}{fix}"
        ) from None
    return Shape(model.num_parameters(), getattr(config.get_text_config(), "max_position_embeddings", None))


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
        raise Refusal("InvalidModel", f"spec.model.name: its files lack {len(missing)} weights, such as {missing[0]}.")
    return model.eval()
