"""Loads a job's launch from its ConfigMap, or builds a new one from the chart's defaults.

A launch is the job's spec together with the chart's defaults as they were when the job started. The preflight and the
driver read it from a ConfigMap, of which there is one for each edition of the spec.
"""

from dataclasses import dataclass

from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal, validate
from rljob_api.launch import Launch
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.spec.job import OPERATOR_ONLY_FIELDS
from rljob_api.stored_runs import StoredRun
from rljob_operator.kube import KubeApi
from rljob_operator.list_cache import ListCache
from rljob_operator.names import JobRef
from rljob_operator.resources import launch, origin, stored_episodes

# The JSON names of the spec's fields that only the operator acts on.
OPERATOR_ONLY_KEYS = {RLJobSpec.model_fields[name].alias for name in OPERATOR_ONLY_FIELDS}


@dataclass(frozen=True)
class ParsedLaunch:
    """The launch for one version of a job's spec, with that spec validated."""

    launch: Launch
    spec: RLJobSpec

    @classmethod
    def of(cls, job_launch: Launch) -> "ParsedLaunch":
        """Validates the launch's spec. Raises Refusal if it is invalid."""
        return cls(job_launch, validate(RLJobSpec, job_launch.spec, "spec"))


class LaunchLoader:
    """Reads and builds the launches of jobs."""

    def __init__(self, kube: KubeApi, lookups: ListCache, defaults: launch.ChartDefaults) -> None:
        self._kube = kube
        self._lookups = lookups
        self._defaults = defaults

    async def load_current(self, job: Json) -> ParsedLaunch:
        """Returns the launch for the job's current spec.

        Raises Refusal if the spec can never run, and Failure if the job must wait.
        """
        # No launch is stored before the first status is written.
        stored = await self.read_stored(JobRef.of(job)) if "status" in job else None
        return ParsedLaunch.of(launch.with_spec(stored, job["spec"]) if stored else await self._build_new(job))

    async def load_edition(self, job: Json, edition: str) -> ParsedLaunch | None:
        """Returns the stored launch of an earlier edition, with the job's current values for operator-only fields."""
        ref = JobRef.of(job)
        stored = await self.read_stored(ref, edition) or await self.read_stored(ref)
        if stored is None:
            return None
        spec = {name: value for name, value in stored.spec.items() if name not in OPERATOR_ONLY_KEYS}
        spec |= {name: value for name, value in job["spec"].items() if name in OPERATOR_ONLY_KEYS}
        try:
            parsed = ParsedLaunch.of(stored.updated(spec=spec))
        except Refusal:
            return None
        return parsed if parsed.spec.edition == edition else None

    async def read_stored(self, ref: JobRef, edition: str | None = None) -> Launch | None:
        """Returns the launch in an edition's ConfigMap. Without an edition, returns the one the job started with."""
        config_map = await self._kube.get("ConfigMap", ref.namespace, launch.config_map_name(ref, edition))
        return Launch.model_validate_json(config_map["data"][launch.LAUNCH_KEY]) if config_map else None

    async def find_earlier_run(self, ref: JobRef, job_launch: Launch) -> StoredRun | None:
        """Returns the newest run of an earlier job with this name, unless this job forks or resumes a run."""
        stored_runs = await self._lookups.stored_runs(ref.namespace)
        runs = [run for run in stored_runs if run.name == ref.name and run.uid != ref.uid]
        continues_a_run = job_launch.source or any(run.launch.uri == job_launch.uri for run in runs)
        return runs[0] if runs and not continues_a_run else None

    async def _build_new(self, job: Json) -> Launch:
        """Builds a job's first launch, and resolves the other runs that it names."""
        ref = JobRef.of(job)
        job_launch = launch.build_launch(job, self._defaults)
        if launch.needs_default_class(job_launch, job):
            storage_classes = await self._lookups.storage_classes()
            if not launch.default_class(storage_classes):
                raise Failure(Reason.NO_STORAGE, launch.NO_STORAGE_MESSAGE, final=False)
        spec_from = job["spec"].get("from", {})
        parent_name = spec_from.get("job")
        if "sweep" in spec_from:
            sweep = await self._kube.get("RLSweep", ref.namespace, spec_from["sweep"])
            parent_name = origin.best_trial_job(spec_from["sweep"], sweep)
        parent = await self._find_parent(ref, parent_name) if parent_name else None
        job_launch = origin.with_source(job_launch, parent)
        samplers = {}
        for name in stored_episodes.named_jobs(job["spec"]):
            if name != ref.name and (live := await self._kube.get("RLJob", ref.namespace, name)):
                stored_episodes.require_settled(live)
            samplers[name] = await self._find_parent(ref, name)
        return stored_episodes.with_sources(job_launch, samplers)

    async def _find_parent(self, ref: JobRef, name: str) -> Launch | None:
        """Returns the launch of the job called `name`, or else of the newest stored run with that name or ID."""
        if name != ref.name and (live := await self._kube.get("RLJob", ref.namespace, name)):
            return await self.read_stored(JobRef.of(live))
        runs = await self._lookups.stored_runs(ref.namespace)
        return next((run.launch for run in runs if name in (run.name, run.id) and run.uid != ref.uid), None)
