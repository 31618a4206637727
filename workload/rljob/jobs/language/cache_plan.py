"""Decides in a cluster's preflight whether the job uses the model cache that the operator has offered it."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

from rljob.jobs.base import Notice
from rljob.jobs.language.memory import BF16_BYTES, DISK_BYTES_PER_PARAMETER, GIB, MIB
from rljob.jobs.language.plan import LanguagePlan
from rljob.models import files, weight_files
from rljob.models.hub_listing import HubListing
from rljob.models.model_cache import CacheEntry, size_of
from rljob.models.shape import ModelShape
from rljob.storage import capacity
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import HUB_CACHE_VARIABLES, MODEL_CACHE, MODEL_CACHE_FOLDER, MODEL_CACHE_OFFER, ModelCacheOffer
from rljob_api.reasons import Reason
from rljob_api.status import ResolvedModelCache

ModelAndShape = tuple[files.ModelFiles, ModelShape]


def with_model_cache(plan: LanguagePlan, notice: Notice) -> LanguagePlan:
    """Returns the plan with `resolved.model_cache` set if the job uses the cache. Its pods then need no disk.

    A cache that the job has not named itself is passed over if it cannot be filled, or if the job has its own.
    """
    if MODEL_CACHE_OFFER not in os.environ:
        return plan
    offer = ModelCacheOffer.model_validate_json(os.environ[MODEL_CACHE_OFFER])
    is_named = offer.source == "job"
    model, adapter = _entries(plan)
    models = _hub_models(plan)
    entries = [*models, *([adapter] if adapter else [])]
    if is_named and not entries:
        message = "spec.modelCache applies only to a model or an adapter from the hub, and spec.model.name is a folder."
        raise Refusal(Reason.INVALID_SPEC, message)
    if not entries or (not is_named and _has_own_cache(models)):
        return plan
    missing = [entry for entry in entries if not entry.is_complete()]
    try:
        sizes = {entry: _size(entry, models.get(entry)) for entry in entries}
        if missing:
            _require_room(offer, sum(sizes[entry] - size_of(entry.folder) for entry in missing), plan)
    except Failure as failure:
        if is_named:
            raise
        message = f"Each pod downloads the model itself. {failure.message}"
        notice(message)
        return replace(plan, resolved=plan.resolved.updated(model_cache_skipped=message))
    dequantised_parameters = max((shape.parameters for _, shape in models.values() if shape.dequantised), default=0)
    disk_mib = {role: estimate.disk_mib for role, estimate in plan.resolved.needs.items()}
    cache = ResolvedModelCache(
        claim=offer.claim,
        model=model.name if model else None,
        adapter=adapter.name if adapter else None,
        adapter_revision=adapter.revision if adapter else None,
        size_bytes=sum(sizes.values()),
        memory_mib=math.ceil(DISK_BYTES_PER_PARAMETER * dequantised_parameters / MIB),
        fallback_disk_mib=None if is_named else disk_mib,
        filled=not missing,
    )
    needs = {role: estimate.updated(disk_mib=0) for role, estimate in plan.resolved.needs.items()}
    return replace(plan, resolved=plan.resolved.updated(model_cache=cache, needs=needs))


def _entries(plan: LanguagePlan) -> tuple[CacheEntry | None, CacheEntry | None]:
    """Returns the cache entries of the model and of the adapter that it starts with, each if it is from the hub."""
    model = plan.model
    adapter = plan.model_plan.adapter.initial if plan.model_plan.adapter else None
    return (
        CacheEntry(model.name, model.revision) if model.revision else None,
        CacheEntry(adapter.name, adapter.revision, "adapter") if adapter and adapter.revision else None,
    )


def _hub_models(plan: LanguagePlan) -> dict[CacheEntry, ModelAndShape]:
    """Returns those of the job's own and frozen models that are from the hub, by their cache entries."""
    models = [(plan.model, plan.model_plan.shape), *((model.files, model.shape) for model in plan.frozen.values())]
    return {CacheEntry(model.name, model.revision): (model, shape) for model, shape in models if model.revision}


def _has_own_cache(models: dict[CacheEntry, ModelAndShape]) -> bool:
    """Returns whether the job names a Hugging Face cache, or has the weights in the default one, as from its image."""
    missing = [model for entry, (model, _) in models.items() if not entry.is_complete()]
    has_weights = bool(missing) and all(model.has_published_weights() for model in missing)
    return has_weights or not HUB_CACHE_VARIABLES.isdisjoint(os.environ)


def _size(entry: CacheEntry, model: ModelAndShape | None) -> int:
    """Returns the bytes that the entry takes once it is complete. `model` is None for an adapter."""
    if entry.is_complete():
        return size_of(entry.folder)
    listing = HubListing(entry)
    weights = listing.named(weight_files.names(model[0].published()) if model else [files.ADAPTER_WEIGHTS])
    shape = model[1] if model else None
    dequantised_bytes = BF16_BYTES * shape.parameters if shape and shape.dequantised else 0
    return sum(file.size for file in (*listing.small_files(), *weights)) + dequantised_bytes


def _require_room(offer: ModelCacheOffer, missing_bytes: int, plan: LanguagePlan) -> None:
    """Raises a `Failure` if the claim lacks room for the download, and for the run too if that is stored there."""
    run_bytes = capacity.run_bytes(plan.spec, plan.resolved) if offer.holds_run else 0
    total, _, free = shutil.disk_usage(Path(os.environ[MODEL_CACHE]).parent)
    if not total or missing_bytes + run_bytes <= free:  # Some network file systems report a size of 0.
        return
    for_run = f" beside {run_bytes / GIB:.1f} GiB for the run" if run_bytes else ""
    message = (
        f"The claim {offer.claim} has {free / GIB:.1f} GiB free, and the model needs {missing_bytes / GIB:.1f} GiB"
        f"{for_run}. Expand the claim, or delete models from its folder {MODEL_CACHE_FOLDER}."
    )
    raise Failure(Reason.MODEL_CACHE_FULL, message, final=False)
