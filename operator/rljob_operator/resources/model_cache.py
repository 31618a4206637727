"""Chooses the claim of a job's model cache, builds it if the operator is to create it, and mounts it in pods."""

import posixpath

from rljob_api import launch as names
from rljob_api.base import Json
from rljob_api.launch import Launch, ModelCacheOffer
from rljob_api.reasons import Reason
from rljob_api.spec import ModelCacheSpec, RLJobSpec
from rljob_operator.reconcile.cause import Cause
from rljob_operator.resources import volumes
from rljob_operator.resources.merge import merge

DEFAULT_SIZE = "500Gi"
VOLUME = "rljob-model-cache"
MOUNT = "/rljob/cache"
# Every pod sees the models at this path.
PATH = posixpath.join(MOUNT, names.MODEL_CACHE_FOLDER)
SHARED_MODE = "ReadWriteMany"


def settings_of(spec: RLJobSpec, launch: Launch) -> ModelCacheSpec:
    """Returns the job's spec.modelCache, or the chart's if the job sets nothing there."""
    own = spec.model_cache
    if own and (own.names_a_volume or own.disabled):
        return own
    chart = ModelCacheSpec.model_validate(launch.model_cache_defaults)
    return chart.updated(disabled=None) if own and own.disabled is False else chart


def candidate(spec: RLJobSpec, launch: Launch) -> ModelCacheOffer | None:
    """Returns the claim that the job's model would be cached on, provided that it is ReadWriteMany."""
    settings = settings_of(spec, launch)
    is_named = spec.model_cache is not None and spec.model_cache.names_a_volume
    if settings.disabled or not (is_named or (spec.may_use_the_hub and not _sets_hub_cache(spec))):
        return None
    if not settings.names_a_volume:
        return ModelCacheOffer(claim=launch.claim, source="storage", holds_run=True) if launch.claim else None
    claim = settings.claim_name or f"rljob-models-{settings.storage_class_name}"[:253].rstrip("-.")
    return ModelCacheOffer(claim=claim, source="job" if is_named else "chart", holds_run=claim == launch.claim)


def _sets_hub_cache(spec: RLJobSpec) -> bool:
    """Returns whether any pod's `env` names a Hugging Face cache. The preflight also finds one from `envFrom`."""
    hosted = (model.hosting for model in spec.frozen_models if model.hosting)
    pods = (spec.pod, *(role.pod for role in (spec.driver, spec.trainer, spec.inference, spec.rollout, *hosted)))
    return any(variable.get("name") in names.HUB_CACHE_VARIABLES for pod in pods for variable in pod.env)


def new_claim(offer: ModelCacheOffer, settings: ModelCacheSpec, namespace: str) -> Json:
    """Builds the claim of a cache that names a StorageClass. It has no owner, since the namespace's jobs share it."""
    spec = {
        "accessModes": [SHARED_MODE],
        "storageClassName": settings.storage_class_name,
        "resources": {"requests": {"storage": settings.size or DEFAULT_SIZE}},
    }
    metadata = {"name": offer.claim, "namespace": namespace, "labels": {names.ROLE_LABEL: "model-cache"}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def claim_problem(offer: ModelCacheOffer, live: Json | None) -> Cause | None:
    """Returns why the claim cannot be the job's cache, given its `live` object."""
    field = "spec.modelCache" if offer.source == "job" else "the chart's defaults.modelCache"
    subject = f"The claim {offer.claim}, which {field} names,"
    other_fix = "or name another in spec.modelCache, or set spec.modelCache.disabled."
    if live is None:
        message = f"{subject} does not exist in this namespace. Create it as {SHARED_MODE}, {other_fix}"
    elif "deletionTimestamp" in live["metadata"]:
        message = f"{subject} is being deleted. Let that finish and create it again, {other_fix}"
    elif SHARED_MODE not in live["spec"]["accessModes"]:
        modes = " and ".join(live["spec"]["accessModes"])
        message = f"{subject} is {modes}, so pods cannot share it. Replace it by a {SHARED_MODE} one, {other_fix}"
    else:
        return None
    return Cause(Reason.MODEL_CACHE_UNUSABLE, message)


def for_reading(pod: Json, claim: str) -> Json:
    """Returns the pod with only the cache's folder of the claim mounted, read-only."""
    return _mounted(pod, claim, {"mountPath": PATH, "subPath": names.MODEL_CACHE_FOLDER, "readOnly": True})


def for_preflight(pod: Json, claim: str) -> Json:
    """Returns the pod with the whole claim mounted, read-only. The kubelet would create a missing folder as root."""
    return _mounted(pod, claim, {"mountPath": MOUNT, "readOnly": True})


def for_writing(pod: Json, claim: str) -> Json:
    return _mounted(pod, claim, {"mountPath": MOUNT})


def _mounted(pod: Json, claim: str, mount: Json) -> Json:
    container = {"name": names.CONTAINER, "env": [{"name": names.MODEL_CACHE, "value": PATH}]}
    merged: Json = merge(volumes.with_claim(pod, claim, VOLUME, mount), {"spec": {"containers": [container]}})
    return merged
