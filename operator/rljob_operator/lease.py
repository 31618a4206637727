"""Chooses the one replica that acts.

The client's own elector never gives a Lease back, so every upgrade would leave the jobs alone until it ran out.
"""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from rljob_api.base import Json
from rljob_operator.kube import API_TROUBLE, Kube

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LeaseTimings:
    lasts: float = 14
    renew_within: float = 10
    """The leader gives up before any other may take over."""
    pause: float = 1


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str, identity: str, terms: LeaseTimings | None = None) -> None:
        self._kube, self._namespace, self._name, self._identity = kube, namespace, name, identity
        self._terms, self._renewed = terms or LeaseTimings(), 0.0
        # Nodes' clocks differ, so a Lease has run out once it has stayed the same for long enough on this one.
        self._seen: tuple[str, float] = ("", 0)

    async def acquire(self) -> None:
        while not await self._try(self._terms.renew_within):  # noqa: ASYNC110 (it polls the API server)
            await asyncio.sleep(self._terms.pause)

    async def hold(self) -> None:
        """Returns once it is lost."""
        while True:
            await asyncio.sleep(2 * self._terms.pause)
            left = self._renewed + self._terms.renew_within - time.monotonic()
            if left <= 0 or await self._try(left) is False:
                return

    async def release(self) -> None:
        with contextlib.suppress(*API_TROUBLE):  # Then it runs out.
            async with asyncio.timeout(2 * self._terms.pause):
                lease = await self._kube.get("Lease", self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._kube.replace(lease | {"spec": lease["spec"] | {"holderIdentity": None}})

    async def _try(self, seconds: float) -> bool | None:
        """Whether this replica holds it, or None if that is not known."""
        started = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                lease = await self._kube.get("Lease", self._namespace, self._name)
                if lease and not self._may_take(lease):
                    return False
                if not await (self._kube.replace if lease else self._kube.ensure)(self._taken(lease)):
                    return None
        except API_TROUBLE as error:
            log.warning("The Lease cannot be reached: %s", str(error) or "no answer")
            return None
        self._renewed = started
        return True

    def _may_take(self, lease: Json) -> bool:
        if (version := lease["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = (version, time.monotonic())
        lasts = lease["spec"].get("leaseDurationSeconds", 0)
        free = lease["spec"].get("holderIdentity") in (None, "", self._identity)
        return bool(free or time.monotonic() - self._seen[1] > lasts)

    def _taken(self, lease: Json | None) -> Json:
        old, moment = lease["spec"] if lease else {}, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": self._terms.lasts, "renewTime": moment}
        if old.get("holderIdentity") != self._identity:
            spec |= {"acquireTime": moment, "leaseTransitions": old.get("leaseTransitions", -1) + 1}
        metadata = lease["metadata"] if lease else {"name": self._name, "namespace": self._namespace}
        return {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": old | spec}
