"""The controller's in-memory state for one job."""

from dataclasses import dataclass, field, replace

from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.launch import FORGET_NODES_ANNOTATION
from rljob_api.status import RLJobStatus
from rljob_api.stored_runs import StoredRun
from rljob_operator.blockers import Blockers
from rljob_operator.children import ChildCreator
from rljob_operator.diagnostics import ChildDiagnostics
from rljob_operator.kube import ApiError
from rljob_operator.launches import LaunchLoader, ParsedLaunch
from rljob_operator.names import QUEUE_LABEL, JobRef, queue_labels
from rljob_operator.reconcile import edits
from rljob_operator.reconcile.observed import (
    EDIT_CHECK_ROLE,
    JOB_OWNED_ROLES,
    ObservedCluster,
    ObservedPod,
    ObservedState,
)
from rljob_operator.resources import launch
from rljob_operator.resources.limits import NamespaceLimits
from rljob_operator.retention import RunRetention
from rljob_operator.watch import driver_sync


@dataclass
class JobCache:
    """What the controller remembers about a job between reconciles. All of it can be rebuilt after a restart."""

    creator: ChildCreator
    retention: RunRetention
    generation: int = 0
    """The job's metadata.generation when its spec was last loaded."""
    current: ParsedLaunch | None = None
    """The job's current spec, unless that is invalid or cannot be loaded yet."""
    accepted: ParsedLaunch | None = None
    """The earlier spec that passed a preflight, while the current spec is an edit of it."""
    protected_edition: str | None = None
    """The edition for which `accepted` was looked up."""
    current_blockers: Blockers = field(default_factory=Blockers)
    accepted_blockers: Blockers = field(default_factory=Blockers)
    dry_run_passed: bool = False
    """Whether the API server has accepted the edited spec's pods in a dry run."""
    earlier_run: StoredRun | None = None
    """The newest run that an earlier job of the same name left behind."""
    status: RLJobStatus = field(default_factory=RLJobStatus)
    pods: tuple[ObservedPod, ...] = ()
    """The pods as of the last reconcile. Together with `status`, they show whether a deleted job leaves a run."""
    connection: driver_sync.DriverConnection | None = None
    diagnostics: ChildDiagnostics = field(default_factory=ChildDiagnostics)

    async def load(self, loader: LaunchLoader, job: Json, status: RLJobStatus) -> None:
        """Loads the current and the accepted spec, if they are missing or out of date.

        Raises ApiError if a job that has passed a preflight cannot be loaded, because a decision made without its
        accepted spec could end a healthy run.
        """
        generation = job["metadata"]["generation"]
        protected = edits.protected_edition(status)
        is_edited = generation != self.generation
        if is_edited or (self.current is None and self.current_blockers.rejection is None):
            self.current = None
            self.current_blockers = Blockers()
            self.dry_run_passed = False
            try:
                self.current = await loader.load_current(job)
            except ApiError as error:
                if protected:
                    raise
                self.current_blockers.record_error(error, NamespaceLimits())
            except Failure as failure:
                self.current_blockers.record_error(failure, NamespaceLimits())
            if self.current and not (status.resolved or status.step):
                self.earlier_run = await loader.find_earlier_run(JobRef.of(job), self.current.launch)
        if is_edited or protected != self.protected_edition:
            if protected and not (self.current and self.current.spec.edition == protected):
                self.accepted = await loader.load_edition(job, protected)
            else:
                self.accepted = None
            self.accepted_blockers = Blockers()
        self.generation = generation
        self.protected_edition = protected

    def active_launch(self, status: RLJobStatus) -> tuple[ParsedLaunch | None, Blockers]:
        """Returns the launch that the status's attempt runs, and the errors that block it."""
        if self.accepted and status.attempt and status.attempt.edition == self.accepted.spec.edition:
            return self.accepted, self.accepted_blockers
        return self.current, self.current_blockers

    def observe(self, job: Json, status: RLJobStatus, children: list[ObservedPod | ObservedCluster]) -> ObservedState:
        """Combines this cache with the job's watched children into the input of `decide`."""
        ref = JobRef.of(job)
        active, blockers = self.active_launch(status)
        # Anyone can copy a label, so a preflight, driver or RayCluster counts only if the job owns it.
        labelled_pods = (child for child in children if isinstance(child, ObservedPod))
        pods = (
            pod for pod in labelled_pods if pod.role not in (*JOB_OWNED_ROLES, EDIT_CHECK_ROLE) or pod.owner == ref.uid
        )
        clusters = (child for child in children if isinstance(child, ObservedCluster) and child.owner == ref.uid)
        observed = ObservedState(
            pods=tuple(map(self.diagnostics.with_full_outcome, pods)),
            clusters=tuple(clusters),
            contact=self.connection.contact if self.connection else None,
            obstacle=blockers.obstacle,
            rejection=blockers.rejection,
            generation=self.generation,
            edited=self.generation != status.observed_generation,
            queue=queue_labels(job).get(QUEUE_LABEL),
            forget_nodes=job["metadata"].get("annotations", {}).get(FORGET_NODES_ANNOTATION),
            hints=self.diagnostics.hints,
            uncounted=self.diagnostics.uncounted_groups,
            earlier_run_notice=self.earlier_run.resume_hint() if self.earlier_run else None,
        )
        if active:
            observed = replace(
                observed,
                claim=active.launch.claim,
                owns_claim=launch.owns_claim(ref, active.launch),
                retains_claim=launch.claim_settings(active.launch, job).get("retain") is not False,
                resize_error=self.retention.resize_error,
                bucket=active.launch.uri if active.launch.durable and not active.launch.claim else None,
            )
        if self.accepted:
            observed = replace(
                observed,
                accepted=self.accepted.spec,
                edit_rejection=self.current_blockers.rejection,
                edit_obstacle=self.current_blockers.obstacle,
            )
        return observed
