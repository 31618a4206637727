"""Makes the sandboxes of one preflight or driver as it wants them, and tells it how each stands."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Protocol

import httpx

from rljob_api import sandboxes
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.sandboxes import MOST_CHANGES, SandboxRequest, SandboxState, SandboxSyncRequest, SandboxSyncResponse
from rljob_api.spec import Sandboxes
from rljob_api.status import plain
from rljob_operator.kube import API_TROUBLE, ApiError, Kube
from rljob_operator.resources import network, policies
from rljob_operator.resources.sandboxes import EGRESS_LABEL, SandboxPodContext, pod
from rljob_operator.sandboxes.observed import Seen
from rljob_operator.watch import links

log = logging.getLogger(__name__)
RETRY_SECONDS = 1.0


class Commons(Protocol):
    def room(self, keeper: "SandboxReconciler") -> int: ...

    async def turn(self) -> None:
        """Returns once another pod may be made."""


class Chores:
    """Names that need a look, in the order in which they came."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._some = asyncio.Event()

    def add(self, *names: str) -> None:
        self._names.update(dict.fromkeys(names))
        self._some.set()

    async def take(self, most: int) -> list[str]:
        while not self._names:
            self._some.clear()
            await self._some.wait()
        for name in (taken := list(itertools.islice(self._names, most))):
            del self._names[name]
        return taken


class SandboxReconciler:
    def __init__(self, yard: SandboxPodContext, key: str, pods: dict[str, Seen], kube: Kube, commons: Commons) -> None:
        """`pods` are the job's by their names, as the watch keeps them."""
        self.yard, self.demand = yard, 0
        self._key, self._pods, self._kube, self._commons = key, pods, kube, commons
        self._url = httpx.URL(scheme="http", host=yard.owner.address, port=sandboxes.PORT, path=sandboxes.PATH)
        self._most = min((yard.spec.sandboxes or Sandboxes()).max, yard.limits.total)
        self._prefix = yard.pod_name("")
        self._wants: dict[str, SandboxRequest] = {}
        self._states: dict[str, SandboxState] = {}
        self._emptied: set[str] = set()
        self._knows_all = self._sealed = False
        self._to_make, self._to_tend, self._to_tell = Chores(), Chores(), Chores()
        self._client = links.client()
        self._tasks = [
            asyncio.create_task(each)
            for each in (
                self._poll(),
                self._work(self._to_make, 1, self._make),
                self._work(self._to_tend, 16, self._tend),
                self._work(self._to_tell, MOST_CHANGES, self._tell),
            )
        ]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._client.aclose()

    def note(self, seen: Seen) -> None:
        if seen.owner == self.yard.owner.uid:
            self._set(name := seen.name.removeprefix(self._prefix), seen.state)
            self._to_tend.add(name)

    def _set(self, name: str, state: SandboxState) -> None:
        """The first cause of an end stands: a pod that ran out of memory is deleted too."""
        if name in self._wants and (old := self._states.get(name)) != state and not (old and old.ended):
            self._states[name] = state
            self._to_tell.add(name)

    async def _ask(self, **fields: object) -> SandboxSyncResponse:
        common = {"room": self._commons.room(self), "unisolated": self.yard.limits.allow_unisolated}
        request = SandboxSyncRequest.model_validate(common | fields)
        data = await links.exchange(self._client, self._url, self._key, request, sandboxes.MAX_BYTES)
        return SandboxSyncResponse.model_validate_json(data)

    async def _poll(self) -> None:
        revision = -1
        while True:
            try:
                answer = await self._ask(after=revision)
            except links.SILENCE:
                await asyncio.sleep(RETRY_SECONDS / 4)
                continue
            revision, self.demand = answer.revision, min(answer.demand, self._most)
            self._emptied |= {
                name for name in answer.emptied if name in self._wants and not answer.changes.get(name, True)
            }
            for name, want in answer.changes.items():
                self._change(name, want)
            if not (self._knows_all or answer.more):
                self._knows_all = True
                for seen in self._pods.values():
                    self.note(seen)
            await asyncio.sleep(
                0.005
            )  # A driver that answers at once, and for ever, gets only so much of the operator.

    def _change(self, name: str, want: SandboxRequest | None) -> None:
        self._to_tend.add(name)
        if want is None:
            self._wants.pop(name, None)
            self._states.pop(name, None)
        elif name in self._wants:
            self._wants[name] = want
        elif len(self._wants) < 2 * self._most:  # A page of changes may bring a new one before the old one's end.
            self._wants[name] = want
            self._to_make.add(name)

    async def _work(self, chores: Chores, most: int, do: Callable[[list[str]], Awaitable[None]]) -> None:
        while True:
            names = await chores.take(most)
            try:
                await do(names)
            except (*API_TROUBLE, *links.SILENCE) as error:
                log.debug("%s: the sandboxes must wait: %s", self.yard.owner.name, error)
                chores.add(*names)
                await asyncio.sleep(RETRY_SECONDS)

    async def _make(self, names: list[str]) -> None:
        (name,) = names
        if name not in self._wants or self.yard.pod_name(name) in self._pods:
            return
        try:
            want = self._wants[name]
            await self._seal()
            body = pod(self.yard, name, want)
            await self._commons.turn()
            if name in self._wants:
                await self._kube.ensure(body)
        except Refusal as refusal:
            self._set(name, SandboxState(ended="failed", reason=refusal.reason, message=refusal.message))
        except ApiError as error:
            passing = "exceeded quota" in error.message or error.status not in (400, 403, 422)
            state = SandboxState(crowded=passing, reason=Reason.SANDBOX_REFUSED, message=plain(error.message, 400))
            self._set(name, state if passing else state.but(ended="failed"))
            if passing:
                raise

    async def _seal(self) -> None:
        """Makes the sandboxes' NetworkPolicies, unless they exist."""
        if self._sealed:
            return
        present = await self._kube.list("NetworkPolicy", self.yard.job.namespace)
        names = {policy["metadata"]["name"] for policy in present}
        for policy in policies.policies(self.yard):
            if policy["metadata"]["name"] not in names:
                await self._kube.ensure(policy)
        self.yard = replace(self.yard, selected_labels=network.selected_labels(present))
        self._sealed = True

    async def _tend(self, names: list[str]) -> None:
        await asyncio.gather(*map(self._tend_one, names))

    async def _tend_one(self, name: str) -> None:
        emptied = name in self._emptied
        self._emptied.discard(name)
        if (seen := self._pods.get(self.yard.pod_name(name))) is None or seen.deleted or not self._knows_all:
            return
        if (want := self._wants.get(name)) is None:
            await self._kube.delete("Pod", self.yard.job.namespace, seen.name, seen.uid, grace=0 if emptied else None)
            self._pods.pop(seen.name, None)  # The watch may never tell of it.
        elif seen.egress != (label := self.yard.egress_label(want.shape.environment, want.shape.egress)):
            await self._seal()
            await self._kube.label_pod(self.yard.job.namespace, seen.name, seen.uid, {EGRESS_LABEL: label})

    async def _tell(self, names: list[str]) -> None:
        await self._ask(wait_seconds=0, states={name: self._states[name] for name in names if name in self._states})
