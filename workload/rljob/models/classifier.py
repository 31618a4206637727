"""Builds a sequence classifier with transformers, and refuses one whose files have no trained head."""

import json
import textwrap
from collections.abc import Collection
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification

from rljob.models import positions, preparation, structure, weight_files
from rljob.models.files import INDEX, ModelFiles
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# A smaller model computes in fp32 on a GPU too. Encoders such as DeBERTa were trained so, and cost little either way.
MIN_BF16_PARAMETERS = 500_000_000


def is_classifier(files: ModelFiles) -> bool:
    """Returns whether the model's config says that it was saved as a sequence classifier."""
    config = preparation.read_config(files.published())
    saved_as: str = next(iter(config.get("architectures") or ()), "")
    own_class = config.get("auto_map", {}).get("AutoModelForSequenceClassification", "")
    return saved_as.endswith("ForSequenceClassification") or own_class.endswith(f".{saved_as}")


def build_on_meta(files: ModelFiles) -> Any:
    """Builds the classifier without weights. Refuses it if its tensors are listed here, and lack those of its head."""
    if method := preparation.quantization_method(files.published()):
        raise _refusal(f"is quantised with {method}, which a classifier cannot be. Name the original model.")
    try:
        config = AutoConfig.from_pretrained(files.without_weights(), trust_remote_code=files.trust_remote_code)
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=files.trust_remote_code)
    except Exception as error:  # A model's constructor may raise anything for a config that it does not expect.
        cause = textwrap.shorten(str(error), 300) or type(error).__name__
        fix = " Set spec.model.trustRemoteCode if you trust that code." if "trust_remote_code" in str(error) else ""
        raise _refusal(f"does not load as a sequence classifier: {cause}{fix}") from None
    if (stored := _stored_names(files)) is not None:
        body = {id(parameter) for parameter in model.base_model.parameters()}
        head = [name for name, parameter in model.named_parameters() if id(parameter) not in body]
        _require_none_missing([name for name in head if name not in stored])
    return model


def load(files: ModelFiles, bf16: bool) -> Any:
    """Loads the classifier with its weights, in evaluation mode. Its scores are in fp32 even if it computes in bf16."""
    transformers.utils.logging.disable_progress_bar()
    folder = files.with_weights()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=files.trust_remote_code)
    # transformers' default attention silently drops a cap on its scores.
    options = {"attn_implementation": "eager"} if structure.setting(config, "attn_logit_softcapping") else {}
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder,
        dtype=torch.bfloat16 if bf16 else torch.float32,
        trust_remote_code=files.trust_remote_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    _require_none_missing([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    model.config.get_text_config().use_cache = False
    head = getattr(model, "score", None)
    if bf16 and isinstance(head, torch.nn.Linear):  # bf16 has steps of 0.125 at a score of 20, which would make ties.
        head.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))
    return model.requires_grad_(False).eval()


def labels(model: Any) -> tuple[str, ...]:
    """Returns the name of each of the classifier's outputs."""
    return tuple(str(model.config.id2label[index]) for index in range(model.config.num_labels))


def context_length(model: Any) -> int | None:
    """Returns the number of tokens that the classifier can read, if it declares that."""
    limit = positions.context_length(model.config)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    # RoBERTa's positions start after its padding token's id.
    return limit - padding - 1 if limit and padding is not None else limit


def _stored_names(files: ModelFiles) -> Collection[str] | None:
    """Returns the names of the tensors in the model's files, or None if only a download could tell."""
    folder = files.published()
    if (folder / INDEX).exists():
        return set(json.loads((folder / INDEX).read_text())["weight_map"])
    return set(weight_files.open_tensors(folder)) if files.has_published_weights() else None


def _require_none_missing(names: Collection[str]) -> None:
    if names:
        raise _refusal(
            f"has no weights of the right shape for {min(names)}, so its scores would be random. "
            "Name a model that was trained and saved as a sequence classifier."
        )


def _refusal(problem: str) -> Refusal:
    return Refusal(Reason.INVALID_MODEL, f"spec.model.name {problem}")
