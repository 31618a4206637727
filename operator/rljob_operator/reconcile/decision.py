"""The output of `decide`."""

from dataclasses import dataclass
from typing import Literal

from rljob_api.status import RLJobStatus
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod


@dataclass(frozen=True)
class Decision:
    """A job's next status, and the actions to take.

    The controller writes the status first, and takes the actions only if that write succeeds.
    """

    status: RLJobStatus
    create: Literal["preflight", "download", "cluster", "driver"] | None = None
    """The child object to create."""
    head: ObservedPod | None = None
    """The Ray head pod that a new driver connects to."""
    sync_with: ObservedPod | None = None
    """The driver or download pod to poll for progress."""
    ask_to_stop: bool = False
    """Whether to ask that driver to finish its step, save a checkpoint and exit."""
    evict: bool = False
    """Whether to ask that driver to save and exit at once, abandoning the step in progress."""
    save_for: tuple[str, ...] = ()
    """The UIDs of replaceable pods that are being evicted. The driver saves a checkpoint for each, and continues."""
    check_edit: bool = False
    """Whether to start a preflight pod that checks the edited spec while the current attempt keeps running."""
    stop: tuple[ObservedPod, ...] = ()
    """Pods to stop without deleting them, which keeps their logs."""
    delete_quickly: tuple[ObservedPod, ...] = ()
    """Pods to delete with a short grace period, because they have nothing left to save."""
    delete: tuple[ObservedPod | ObservedCluster, ...] = ()
    delete_job: bool = False
    needs_live_read: bool = False
    """Whether a stale watch cache could explain this decision, for example by lacking a pod.

    The controller then lists the job's children from the API server, and decides again.
    """
    wake_in: float | None = None
    """The seconds after which to reconcile the job again, even if nothing changes."""
