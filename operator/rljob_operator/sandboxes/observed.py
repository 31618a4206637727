"""How a sandbox stands, and who is to blame if it has ended."""

import re
from dataclasses import dataclass
from typing import Self

from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxState
from rljob_api.status import plain
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.sandboxes import EGRESS_LABEL

# The kubelet's words for a pod that is over a limit of its own, and not on a node that is short of disk.
OWN_DISK = ("exceeds the total limit of containers", "exceeded its local ephemeral storage limit")

NO_SUCH_IMAGE = re.compile("not found|manifest unknown|unauthorized|denied|forbidden|invalid reference", re.IGNORECASE)

DELETED = SandboxState(ended="lost", message="was deleted")


@dataclass(frozen=True)
class Seen:
    name: str
    uid: str
    owner: str | None
    egress: str | None
    deleted: bool
    state: SandboxState

    @classmethod
    def of(cls, body: Json, gone: bool = False) -> Self:
        pod = ObservedPod.of(body, gone)
        state = _ending(pod, body.get("status", {})) or _waiting(pod, body)
        state = state.but(message=plain(state.message, 400))
        return cls(pod.name, pod.uid, pod.owner, body["metadata"]["labels"].get(EGRESS_LABEL), pod.deleted, state)


def _ending(pod: ObservedPod, status: Json) -> SandboxState | None:
    if any(words in status.get("message", "") for words in OWN_DISK):
        return SandboxState(ended="own", message="used more disk than its limit")
    if pod.disruption is not None or status.get("reason") == "Evicted":
        return SandboxState(ended="lost", message=f"was taken away by the cluster. {pod.disruption or ''}".strip())
    if pod.deleted:
        return DELETED
    if not pod.exit:
        return None
    ran = any("terminated" in each.get("state", {}) for each in status.get("containerStatuses", []))
    # The helper ends with 0 once its worker has hung up. The runtime says 255 of a container that it has lost.
    if pod.exit.code in (None, 0, 255) or pod.exit.reason == "ContainerStatusUnknown":
        return SandboxState(
            ended="lost", message=f"was cut off from its worker, or lost by its node. {pod.exit.message}"
        )
    if not ran or pod.exit.reason == "StartError":
        return SandboxState(
            ended="failed", reason=Reason.SANDBOX_CANNOT_START, message=pod.exit.message or pod.exit.reason
        )
    how = "ran out of memory" if pod.exit.reason == "OOMKilled" else f"ended with code {pod.exit.code}"
    return SandboxState(ended="own", message=f"{how}. {pod.exit.message}".strip(". "))


def _waiting(pod: ObservedPod, body: Json) -> SandboxState:
    if not (trouble := pod.trouble):
        return SandboxState(address=pod.address if pod.running_since else None)
    message = trouble.message.replace("spec.pod.imagePullSecrets", "sandbox.pod.imagePullSecrets")
    passing = trouble.reason == Reason.IMAGE_PULL_FAILED and not NO_SUCH_IMAGE.search(message)
    crowded = not body["spec"].get("nodeName")
    return SandboxState(
        ended=None if passing or crowded else "failed", crowded=crowded, reason=trouble.reason, message=message
    )
