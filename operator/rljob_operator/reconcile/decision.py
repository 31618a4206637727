"""The result of one look at a job."""

from dataclasses import dataclass
from typing import Literal

from rljob_api.status import RLJobStatus
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod


@dataclass(frozen=True)
class Decision:
    """The status is written first, and nothing else is done unless that write succeeds."""

    status: RLJobStatus
    create: Literal["preflight", "cluster", "driver"] | None = None
    head: ObservedPod | None = None
    """What a new driver joins."""
    sync_with: ObservedPod | None = None
    ask_to_stop: bool = False
    """Whether that driver is to save and end."""
    evict: bool = False
    """Whether it is to do so at once, without the step under way."""
    save_for: tuple[str, ...] = ()
    """The UIDs of pods that it can replace, and whose eviction it answers with a save."""
    try_edit: bool = False
    """Whether a preflight is to try the edited spec beside the running attempt."""
    stop: tuple[ObservedPod, ...] = ()
    """Pods to end in a way that keeps their logs."""
    hurry: tuple[ObservedPod, ...] = ()
    """Pods to delete with a short grace period, as they have nothing left to save."""
    delete: tuple[ObservedPod | ObservedCluster, ...] = ()
    delete_job: bool = False
    rests_on_absence: bool = False
    """A cache may only be late, so this must be decided again from a live read."""
    wake_in: float | None = None
