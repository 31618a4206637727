"""Resolves a job's frozen models without loading any weights: their files, commits, lengths and engines."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Literal

from rljob.inference import choice
from rljob.models import classifier, files, network, positions, preparation, quantization
from rljob.models.file_layout import FileLayout
from rljob.models.frozen import FrozenPlan, blaming
from rljob.models.shape import ModelShape, shape_of
from rljob.models.tokenizer import load_tokenizer
from rljob.runs import input_files
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import ModelSpec, RLJobSpec
from rljob_api.spec.frozen import FrozenModel
from rljob_api.status import Resolved, ResolvedFrozenModel

# By default a reward model reads twice the policy's length, since its tokens may be smaller, and this many more.
EXTRA_REWARD_TOKENS = 2048


def read_all(spec: RLJobSpec, base: Path, policy_length: int, earlier: Resolved | None) -> dict[str, FrozenPlan]:
    """Returns the plan of each frozen model by its key, or refuses one.

    Args:
        spec: The job's spec.
        base: The folder that relative paths start from.
        policy_length: The resolved spec.model.maxLength.
        earlier: What the preflight, or the run being resumed, has resolved. Each model stays on the commit it has.
    """
    plans = {}
    for source in spec.frozen_models:
        with blaming(source.field):
            plans[source.key] = _read(source, base, policy_length, _pinned_commit(source, earlier))
    return plans


def resolved(plan: FrozenPlan) -> ResolvedFrozenModel:
    """Returns what the status records of a frozen model."""
    digest = plan.files.digest()
    if not plan.files.revision:  # A commit on the Hub also pins the tokenizer, which decides the scores as much.
        digests = input_files.of_model(plan.files.published()).digests
        digest = hashlib.sha256(json.dumps([digest, digests], sort_keys=True).encode()).hexdigest()[:16]
    settings = plan.source.settings
    return ResolvedFrozenModel(
        name=settings.name,
        requested_revision=settings.revision,
        revision=plan.files.revision,
        digest=digest,
        trust_remote_code=settings.trust_remote_code,
    )


def _pinned_commit(source: FrozenModel, earlier: Resolved | None) -> str | None:
    """Returns the commit that the run is on. Keeping it for another model than it was found for would hide an edit."""
    found = earlier.frozen_models.get(source.key) if earlier else None
    if found and (found.name, found.requested_revision) == (source.settings.name, source.settings.revision):
        return found.revision
    return None


def _read(source: FrozenModel, base: Path, policy_length: int, commit: str | None) -> FrozenPlan:
    settings = source.settings
    as_model = ModelSpec(name=settings.name).updated(
        revision=settings.revision, trust_remote_code=settings.trust_remote_code
    )
    model_files = files.locate(as_model, base, commit)
    if source.role == "reward" and classifier.is_classifier(model_files):
        return _read_classifier(source, model_files, policy_length)
    if method := preparation.quantization_method(model_files.published()):
        quantization.dequantising_config(model_files.published())
    if source.role == "reward":
        _require_language_model(source, model_files)
    model = network.build_on_meta(model_files.without_weights(), settings.trust_remote_code)
    if model_files.has_published_weights() and not method:
        FileLayout(model_files, model_files.shapes())
    shape = replace(shape_of(model), dequantised=method is not None)
    max_length = _max_length(source, positions.context_length(model.config), policy_length)
    if overrides := positions.one_rope_table(model.config, max_length):
        model_files = replace(model_files, overrides=(overrides,))
    return FrozenPlan(source, model_files, shape, max_length, choose_engine(source, shape))


def _read_classifier(source: FrozenModel, model_files: files.ModelFiles, policy_length: int) -> FrozenPlan:
    if source.hosting and source.hosting.needs_vllm:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"{source.field} is a classifier, which runs in transformers on one device: remove engine, "
            "tensorParallel, gpuMemoryUtilization and engineArgs.",
        )
    model = classifier.build_on_meta(model_files)
    context = classifier.context_length(model)
    tokenizer = load_tokenizer(model_files.without_weights(), model_files.trust_remote_code)
    max_length = _max_length(source, context, policy_length)
    if not source.max_length:  # The length that it was trained with, which may be below what its positions allow.
        max_length = min(max_length, int(tokenizer.model_max_length))
    return FrozenPlan(source, model_files, shape_of(model), max_length, "transformers", classifier.labels(model))


def _require_language_model(source: FrozenModel, model_files: files.ModelFiles) -> None:
    """Refuses a reward model that is neither a classifier nor able to write a verdict, such as a plain encoder."""
    names = preparation.read_config(model_files.published()).get("architectures") or ()
    if names and not names[0].endswith(("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")):
        raise Refusal(
            Reason.INVALID_MODEL,
            f"{source.field}.name was saved as {names[0]}, which is neither a sequence classifier nor a causal "
            "language model. With a new head, its scores would be random.",
        )


def _max_length(source: FrozenModel, context: int | None, policy_length: int) -> int:
    if source.max_length and context and source.max_length > context:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"{source.field}.maxLength is {source.max_length}, but the model reads only {context} tokens.",
        )
    default = 2 * policy_length + EXTRA_REWARD_TOKENS if source.role == "reward" else policy_length
    return source.max_length or min(default, context or default)


def choose_engine(source: FrozenModel, shape: ModelShape) -> Literal["vllm", "transformers"] | None:
    hosting = source.hosting
    if hosting is None:
        return None
    if hosting.engine == "transformers":
        return "transformers"
    obstacle = choice.why_not_vllm(hosting.gpus > 0, shape)
    if obstacle and hosting.needs_vllm:
        fix = obstacle.replace("inference.gpus", "its gpus")
        raise Refusal(
            Reason.ENGINE_UNAVAILABLE, f"{source.hosting_field} needs vLLM, but {fix}, or use engine: transformers."
        )
    return "transformers" if obstacle else "vllm"
