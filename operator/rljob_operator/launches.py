"""Finds a job's launch: the one that is stored, or a new one from the chart's defaults."""

import time

from rljob_api.base import Json
from rljob_api.launch import Launch
from rljob_operator.kube import Kube
from rljob_operator.resources import launch, origin
from rljob_operator.resources.names import JobRef

CLASS_SECONDS = 5


class Launches:
    def __init__(self, kube: Kube, defaults: launch.Defaults) -> None:
        self._kube, self._defaults = kube, defaults
        self._class_seen = -float(CLASS_SECONDS)

    async def of(self, job: Json) -> Launch:
        """Raises Refusal if there can be none, and Failure if it must wait. None is stored before a status is."""
        stored = await self._stored(JobRef.of(job)) if "status" in job else None
        return launch.with_spec(stored, job["spec"]) if stored else await self._new(job)

    async def _stored(self, ref: JobRef) -> Launch | None:
        stored = await self._kube.get("ConfigMap", ref.namespace, launch.name_of(ref))
        return Launch.model_validate_json(stored["data"][launch.LAUNCH_KEY]) if stored else None

    async def _new(self, job: Json) -> Launch:
        has_default = not launch.names_storage(job, self._defaults) and await self._has_default_class()
        parent = None
        namespace, wanted = job["metadata"]["namespace"], job["spec"].get("from", {})
        name = wanted.get("job")
        if "sweep" in wanted:
            name = origin.best_of(wanted["sweep"], await self._kube.get("RLSweep", namespace, wanted["sweep"]))
        if name:
            live = await self._kube.get("RLJob", namespace, name)
            parent = await self._stored(JobRef.of(live)) if live else None
        return origin.with_source(launch.launch_of(job, self._defaults, has_default), parent)

    async def _has_default_class(self) -> bool:
        """Its absence is never remembered, since a job that starts without one saves nothing."""
        if time.monotonic() - self._class_seen >= CLASS_SECONDS:
            if launch.default_class(await self._kube.list("StorageClass")) is None:
                return False
            self._class_seen = time.monotonic()
        return True
