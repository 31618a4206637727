"""Finds a job's launches: those that are stored, or a new one from the chart's defaults."""

from dataclasses import dataclass

from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal, validate
from rljob_api.kept import KeptRun
from rljob_api.launch import Launch
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.spec.job import FOR_OPERATOR
from rljob_operator.kube import Kube
from rljob_operator.lookups import Lookups
from rljob_operator.resources import launch, origin
from rljob_operator.resources.names import JobRef

OPERATORS_FIELDS = {RLJobSpec.model_fields[name].alias for name in FOR_OPERATOR}


@dataclass(frozen=True)
class Edition:
    """One version of a job's spec, with the launch that its pods read."""

    launch: Launch
    spec: RLJobSpec

    @classmethod
    def of(cls, settings: Launch) -> "Edition":
        return cls(settings, validate(RLJobSpec, settings.spec, "spec"))


class Launches:
    def __init__(self, kube: Kube, lookups: Lookups, defaults: launch.Defaults) -> None:
        self._kube, self._lookups, self._defaults = kube, lookups, defaults

    async def current(self, job: Json) -> Edition:
        """Raises Refusal if there can be none, and Failure if it must wait. None is stored before a status is."""
        stored = await self.stored(JobRef.of(job)) if "status" in job else None
        return Edition.of(launch.with_spec(stored, job["spec"]) if stored else await self._new(job))

    async def earlier(self, job: Json, edition: str) -> Edition | None:
        """That edition, with the job's present values of the fields that only the operator acts on."""
        ref = JobRef.of(job)
        if (stored := await self.stored(ref, edition) or await self.stored(ref)) is None:
            return None
        spec = {name: value for name, value in stored.spec.items() if name not in OPERATORS_FIELDS}
        spec |= {name: value for name, value in job["spec"].items() if name in OPERATORS_FIELDS}
        try:
            found = Edition.of(stored.but(spec=spec))
        except Refusal:
            return None
        return found if found.spec.edition == edition else None

    async def stored(self, ref: JobRef, edition: str | None = None) -> Launch | None:
        stored = await self._kube.get("ConfigMap", ref.namespace, launch.name_of(ref, edition))
        return Launch.model_validate_json(stored["data"][launch.LAUNCH_KEY]) if stored else None

    async def namesake(self, ref: JobRef, own: Launch) -> KeptRun | None:
        """The newest run of an earlier job with this name, unless this job goes on from a run."""
        runs = [run for run in await self._lookups.runs(ref.namespace) if run.name == ref.name and run.uid != ref.uid]
        goes_on = own.source or any(run.launch.uri == own.uri for run in runs)
        return runs[0] if runs and not goes_on else None

    async def _new(self, job: Json) -> Launch:
        ref, settings = JobRef.of(job), launch.launch_of(job, self._defaults)
        if launch.needs_default_class(settings, job) and not launch.default_class(
            await self._lookups.storage_classes()
        ):
            raise Failure(Reason.NO_STORAGE, launch.NO_STORAGE, final=False)
        wanted = job["spec"].get("from", {})
        name = wanted.get("job")
        if "sweep" in wanted:
            name = origin.best_of(wanted["sweep"], await self._kube.get("RLSweep", ref.namespace, wanted["sweep"]))
        return origin.with_source(settings, await self._parent(ref, name) if name else None)

    async def _parent(self, ref: JobRef, name: str) -> Launch | None:
        """The launch of the job with that name, else of the newest run that one has left."""
        if name != ref.name and (live := await self._kube.get("RLJob", ref.namespace, name)):
            return await self.stored(JobRef.of(live))
        runs = await self._lookups.runs(ref.namespace)
        return next((run.launch for run in runs if name in (run.name, run.id) and run.uid != ref.uid), None)
