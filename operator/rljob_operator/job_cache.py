"""What the controller keeps of a job between looks. All of it can be found again after a restart."""

from dataclasses import dataclass, field, replace

from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.kept import KeptRun
from rljob_api.status import RLJobStatus
from rljob_operator import children, hints
from rljob_operator.kube import ApiError
from rljob_operator.launches import Edition, Launches
from rljob_operator.reconcile import edits
from rljob_operator.reconcile.observed import OWN_ROLES, TRIAL_ROLE, Cause, Observed, ObservedCluster, ObservedPod
from rljob_operator.resources import launch
from rljob_operator.resources.limits import NamespaceLimits
from rljob_operator.resources.names import QUEUE_LABEL, JobRef, queue_labels
from rljob_operator.retention import Retention
from rljob_operator.watch import links


@dataclass
class Refusals:
    """What the API server last said against one edition's objects."""

    obstacle: Cause | None = None
    """The job waits for this to pass."""
    rejection: Cause | None = None
    """This never will."""

    def note(self, error: ApiError | Failure, limits: NamespaceLimits) -> None:
        if isinstance(error, ApiError):
            cause, is_final = children.cause_of(error, limits), children.is_final(error, limits)
        else:
            cause, is_final = Cause(error.reason, error.message), isinstance(error, Refusal)
        if is_final:
            self.rejection = cause
        else:
            self.obstacle = cause


@dataclass
class JobCache:
    children: children.Children
    retention: Retention
    generation: int = 0
    """Of the job, when its spec was read."""
    current: Edition | None = None
    """The job's spec as it stands, unless that is invalid or must wait."""
    accepted: Edition | None = None
    """The earlier spec that has passed a preflight, while the current one is an edit of it."""
    protected: str | None = None
    """The edition that `accepted` was looked up for."""
    of_current: Refusals = field(default_factory=Refusals)
    of_accepted: Refusals = field(default_factory=Refusals)
    is_rehearsed: bool = False
    """Whether the API server has judged the edited spec's pods."""
    namesake: KeptRun | None = None
    status: RLJobStatus = field(default_factory=RLJobStatus)
    pods: tuple[ObservedPod, ...] = ()
    """With the status, as of the last look. They tell whether a deleted job leaves anything."""
    link: links.Link | None = None
    asked: hints.Hints = field(default_factory=hints.Hints)

    async def load(self, launches: Launches, job: Json, status: RLJobStatus) -> None:
        """Raises ApiError if an earlier edition cannot be read, since deciding without it could end a healthy run."""
        generation, protected = job["metadata"]["generation"], edits.protected_edition(status)
        is_edited = generation != self.generation
        if is_edited or (self.current is None and self.of_current.rejection is None):
            self.current, self.of_current, self.is_rehearsed = None, Refusals(), False
            try:
                self.current = await launches.current(job)
            except ApiError as error:
                if protected:
                    raise
                self.of_current.note(error, NamespaceLimits())
            except Failure as failure:
                self.of_current.note(failure, NamespaceLimits())
            if self.current and not (status.resolved or status.step):
                self.namesake = await launches.namesake(JobRef.of(job), self.current.launch)
        if is_edited or protected != self.protected:
            differs = protected and not (self.current and self.current.spec.edition == protected)
            self.accepted = await launches.earlier(job, protected) if protected and differs else None
            self.of_accepted = Refusals()
        self.generation, self.protected = generation, protected

    def running(self, status: RLJobStatus) -> tuple[Edition | None, Refusals]:
        """The edition of the status's attempt, and what stands against it."""
        if self.accepted and status.attempt and status.attempt.edition == self.accepted.spec.edition:
            return self.accepted, self.of_accepted
        return self.current, self.of_current

    def observe(self, job: Json, status: RLJobStatus, known: list[ObservedPod | ObservedCluster]) -> Observed:
        ref, (edition, refusals) = JobRef.of(job), self.running(status)
        settings = edition.launch if edition else None
        # Anyone can copy a label, so only what the job owns counts as its own.
        pods = (child for child in known if isinstance(child, ObservedPod))
        own = (pod for pod in pods if pod.role not in (*OWN_ROLES, TRIAL_ROLE) or pod.owner == ref.uid)
        seen = Observed(
            pods=tuple(map(self.asked.with_whole_outcome, own)),
            clusters=tuple(child for child in known if isinstance(child, ObservedCluster) and child.owner == ref.uid),
            contact=self.link.contact if self.link else None,
            obstacle=refusals.obstacle,
            rejection=refusals.rejection,
            generation=self.generation,
            edited=self.generation != status.observed_generation,
            queue=queue_labels(job).get(QUEUE_LABEL),
            hints=self.asked.found,
            uncounted=self.asked.uncounted,
            namesake=self.namesake.offer() if self.namesake else None,
        )
        if settings:
            seen = replace(
                seen,
                claim=settings.claim,
                owns_claim=launch.owns_claim(ref, settings),
                retains_claim=launch.claim_settings(settings, job).get("retain") is not False,
                resize_refusal=self.retention.resize_refusal,
                bucket=settings.uri if settings.durable and not settings.claim else None,
            )
        if self.accepted:
            seen = replace(
                seen,
                accepted=self.accepted.spec,
                objection=self.of_current.rejection,
                edit_obstacle=self.of_current.obstacle,
            )
        return seen
