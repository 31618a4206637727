"""Leader election among the operator's replicas, through a Kubernetes Lease.

The Kubernetes client's own elector never releases the Lease, so every upgrade would leave the jobs unattended until
it expired.
"""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from rljob_api.base import Json
from rljob_operator.kube import API_ERRORS, KubeApi

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LeaseTimings:
    """The timings of the leader election, in seconds."""

    lasts: float = 14
    """How long the Lease stays valid without a renewal."""
    renew_within: float = 10
    """The leader gives up if it cannot renew for this long, which is before any other replica may take over."""
    pause: float = 1
    """The interval between tries to acquire the Lease. The leader renews at twice this interval."""


class LeaderElector:
    """One replica's part in the leader election."""

    def __init__(
        self, kube: KubeApi, namespace: str, name: str, identity: str, timings: LeaseTimings | None = None
    ) -> None:
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._timings = timings or LeaseTimings()
        self._renewed_at = 0.0
        # Nodes' clocks differ, so a Lease has expired once its version has stayed the same long enough by our clock.
        self._observed_version = ""
        self._observed_at = 0.0

    async def acquire(self) -> None:
        """Waits until this replica is the leader."""
        while not await self._acquire_or_renew(self._timings.renew_within):  # noqa: ASYNC110 (it polls the API server)
            await asyncio.sleep(self._timings.pause)

    async def hold(self) -> None:
        """Keeps renewing the Lease, and returns once it is lost."""
        while True:
            await asyncio.sleep(2 * self._timings.pause)
            seconds_left = self._renewed_at + self._timings.renew_within - time.monotonic()
            if seconds_left <= 0 or await self._acquire_or_renew(seconds_left) is False:
                return

    async def release(self) -> None:
        """Gives up the Lease if this replica holds it, so that another can take over at once."""
        with contextlib.suppress(*API_ERRORS):  # The Lease then expires by itself.
            async with asyncio.timeout(2 * self._timings.pause):
                lease = await self._kube.get("Lease", self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._kube.replace(lease | {"spec": lease["spec"] | {"holderIdentity": None}})

    async def _acquire_or_renew(self, timeout: float) -> bool | None:
        """Tries once to write the Lease. Returns whether this replica holds it, or None if that is unknown."""
        started = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                lease = await self._kube.get("Lease", self._namespace, self._name)
                if lease and not self._may_take(lease):
                    return False
                write = self._kube.replace if lease else self._kube.ensure
                if not await write(self._renewed_body(lease)):
                    return None
        except API_ERRORS as error:
            log.warning("The Lease cannot be reached: %s", str(error) or "no answer")
            return None
        self._renewed_at = started
        return True

    def _may_take(self, lease: Json) -> bool:
        """Returns whether the Lease is free, held by this replica, or expired."""
        version = lease["metadata"]["resourceVersion"]
        if version != self._observed_version:
            self._observed_version = version
            self._observed_at = time.monotonic()
        duration = lease["spec"].get("leaseDurationSeconds", 0)
        is_available = lease["spec"].get("holderIdentity") in (None, "", self._identity)
        return bool(is_available or time.monotonic() - self._observed_at > duration)

    def _renewed_body(self, lease: Json | None) -> Json:
        """Returns the Lease object with this replica as its holder."""
        old_spec = lease["spec"] if lease else {}
        timestamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": self._timings.lasts, "renewTime": timestamp}
        if old_spec.get("holderIdentity") != self._identity:
            spec |= {"acquireTime": timestamp, "leaseTransitions": old_spec.get("leaseTransitions", -1) + 1}
        metadata = lease["metadata"] if lease else {"name": self._name, "namespace": self._namespace}
        return {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": old_spec | spec}
