"""Creates and deletes the sandbox pods that one preflight or driver requests, and reports their states back to it."""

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
from rljob_api.sandboxes import MAX_CHANGES, SandboxRequest, SandboxState, SandboxSyncRequest, SandboxSyncResponse
from rljob_api.spec import SandboxesSpec
from rljob_api.status import sanitize_text
from rljob_operator.kube import API_ERRORS, ApiError, KubeApi
from rljob_operator.resources import network, sandbox_network
from rljob_operator.resources.sandboxes import EGRESS_LABEL, SandboxPodContext, build_sandbox_pod
from rljob_operator.sandboxes.observed import ObservedSandbox
from rljob_operator.watch import driver_sync

log = logging.getLogger(__name__)
RETRY_SECONDS = 1.0
# Without a pause between polls, a driver that always answers at once could monopolize the operator.
POLL_PAUSE_SECONDS = 0.005
UPDATE_BATCH_SIZE = 16


class SandboxCapacity(Protocol):
    """The limits that all jobs share. `SandboxManager` implements this."""

    def share_for(self, reconciler: "SandboxReconciler") -> int:
        """Returns how many sandboxes the reconciler's job may have."""

    async def wait_for_capacity(self) -> None:
        """Waits until another pod may be created."""


class SandboxWorkQueue:
    """A first-in, first-out queue of sandbox names, without duplicates."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._not_empty = asyncio.Event()

    def add(self, *names: str) -> None:
        self._names.update(dict.fromkeys(names))
        self._not_empty.set()

    async def next_batch(self, max_size: int) -> list[str]:
        """Waits until the queue has a name, and then removes and returns up to `max_size` names."""
        while not self._names:
            self._not_empty.clear()
            await self._not_empty.wait()
        batch = list(itertools.islice(self._names, max_size))
        for name in batch:
            del self._names[name]
        return batch


class SandboxReconciler:
    """Keeps the sandbox pods of one preflight or driver, their owner, in line with the owner's requests.

    One task polls the owner for changed requests. Three more each drain a queue: one creates pods, one deletes or
    relabels pods, and one reports changed states. Sandboxes go by the owner's names for them, without the pods' prefix.
    """

    def __init__(
        self,
        context: SandboxPodContext,
        sync_key: str,
        pods: dict[str, ObservedSandbox],
        kube: KubeApi,
        capacity: SandboxCapacity,
    ) -> None:
        """`pods` holds the job's sandbox pods by pod name. The manager keeps it up to date from the watch."""
        self.context = context
        self.demand = 0
        """How many sandboxes the owner would use if no other job competed for them."""
        self._sync_key = sync_key
        self._pods = pods
        self._kube = kube
        self._capacity = capacity
        self._url = httpx.URL(scheme="http", host=context.owner.address, port=sandboxes.PORT, path=sandboxes.PATH)
        self._max_sandboxes = min((context.spec.sandboxes or SandboxesSpec()).max, context.limits.total)
        self._pod_prefix = context.pod_name("")
        self._requests: dict[str, SandboxRequest] = {}
        self._states: dict[str, SandboxState] = {}
        self._emptied: set[str] = set()
        """Released sandboxes in which nothing runs any more. Their pods are deleted without a grace period."""
        self._has_all_requests = False
        """Whether the initial sync is complete. Until then, a pod that has no request may still be needed."""
        self._policies_exist = False
        self._create_queue = SandboxWorkQueue()
        self._update_queue = SandboxWorkQueue()
        self._report_queue = SandboxWorkQueue()
        self._client = driver_sync.new_client()
        self._tasks = [
            asyncio.create_task(self._poll_requests()),
            asyncio.create_task(self._run_worker(self._create_queue, 1, self._create_pod)),
            asyncio.create_task(self._run_worker(self._update_queue, UPDATE_BATCH_SIZE, self._update_pods)),
            asyncio.create_task(self._run_worker(self._report_queue, MAX_CHANGES, self._report_states)),
        ]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._client.aclose()

    def on_pod_changed(self, sandbox: ObservedSandbox) -> None:
        """Takes in the new state of a sandbox pod, if it belongs to this reconciler's owner."""
        if sandbox.owner == self.context.owner.uid:
            name = sandbox.name.removeprefix(self._pod_prefix)
            self._set_state(name, sandbox.state)
            self._update_queue.add(name)

    def _set_state(self, name: str, state: SandboxState) -> None:
        """Stores a requested sandbox's new state, and queues it for reporting.

        An ended state is never overwritten. A pod that ran out of memory is later deleted, which would hide the cause.
        """
        old_state = self._states.get(name)
        if name in self._requests and old_state != state and not (old_state and old_state.ended):
            self._states[name] = state
            self._report_queue.add(name)

    async def _sync(self, **fields: object) -> SandboxSyncResponse:
        """Sends one sync request with these fields to the owner, and returns the response."""
        common = {"room": self._capacity.share_for(self), "unisolated": self.context.limits.allow_unisolated}
        request = SandboxSyncRequest.model_validate(common | fields)
        data = await driver_sync.exchange(self._client, self._url, self._sync_key, request, sandboxes.MAX_BYTES)
        return SandboxSyncResponse.model_validate_json(data)

    async def _poll_requests(self) -> None:
        revision = -1
        while True:
            try:
                response = await self._sync(after=revision)
            except driver_sync.SYNC_ERRORS:
                await asyncio.sleep(RETRY_SECONDS / 4)
                continue
            revision = response.revision
            self.demand = min(response.demand, self._max_sandboxes)
            released = {name for name, request in response.changes.items() if request is None}
            self._emptied |= {name for name in response.emptied if name in self._requests and name in released}
            for name, request in response.changes.items():
                self._apply_request(name, request)
            if not (self._has_all_requests or response.more):
                self._has_all_requests = True
                for sandbox in self._pods.values():
                    self.on_pod_changed(sandbox)
            await asyncio.sleep(POLL_PAUSE_SECONDS)

    def _apply_request(self, name: str, request: SandboxRequest | None) -> None:
        """Records a new or changed request. None means that the owner has released the sandbox."""
        self._update_queue.add(name)
        if request is None:
            self._requests.pop(name, None)
            self._states.pop(name, None)
        elif name in self._requests:
            self._requests[name] = request
        # The factor of two is because a page of changes may list a new sandbox before the release of an old one.
        elif len(self._requests) < 2 * self._max_sandboxes:
            self._requests[name] = request
            self._create_queue.add(name)

    async def _run_worker(
        self, queue: SandboxWorkQueue, batch_size: int, handle: Callable[[list[str]], Awaitable[None]]
    ) -> None:
        """Passes batches from the queue to `handle` until it is cancelled. A batch that fails is queued again."""
        while True:
            names = await queue.next_batch(batch_size)
            try:
                await handle(names)
            except (*API_ERRORS, *driver_sync.SYNC_ERRORS) as error:
                log.debug("%s: the sandboxes must wait: %s", self.context.owner.name, error)
                queue.add(*names)
                await asyncio.sleep(RETRY_SECONDS)

    async def _create_pod(self, names: list[str]) -> None:
        """Creates the pod for a batch of one sandbox. Raises if the error is temporary, so that it is retried."""
        (name,) = names
        if name not in self._requests or self.context.pod_name(name) in self._pods:
            return
        try:
            request = self._requests[name]
            await self._ensure_policies()
            body = build_sandbox_pod(self.context, name, request)
            await self._capacity.wait_for_capacity()
            if name in self._requests:
                await self._kube.ensure(body)
        except Refusal as refusal:
            self._set_state(name, SandboxState(ended="failed", reason=refusal.reason, message=refusal.message))
        except ApiError as error:
            is_temporary = "exceeded quota" in error.message or error.status not in (400, 403, 422)
            state = SandboxState(
                crowded=is_temporary, reason=Reason.SANDBOX_REFUSED, message=sanitize_text(error.message, 400)
            )
            self._set_state(name, state if is_temporary else state.updated(ended="failed"))
            if is_temporary:
                raise

    async def _ensure_policies(self) -> None:
        """Creates the sandboxes' NetworkPolicies, unless they exist."""
        if self._policies_exist:
            return
        existing = await self._kube.list("NetworkPolicy", self.context.job.namespace)
        existing_names = {policy["metadata"]["name"] for policy in existing}
        for policy in sandbox_network.sandbox_policies(self.context):
            if policy["metadata"]["name"] not in existing_names:
                await self._kube.ensure(policy)
        self.context = replace(self.context, selected_labels=network.selected_labels(existing))
        self._policies_exist = True

    async def _update_pods(self, names: list[str]) -> None:
        await asyncio.gather(*map(self._update_pod, names))

    async def _update_pod(self, name: str) -> None:
        """Deletes the sandbox's pod if it was released, or relabels it if its requested egress has changed."""
        is_empty = name in self._emptied
        self._emptied.discard(name)
        sandbox = self._pods.get(self.context.pod_name(name))
        if sandbox is None or sandbox.deleted or not self._has_all_requests:
            return
        namespace = self.context.job.namespace
        if (request := self._requests.get(name)) is None:
            await self._kube.delete("Pod", namespace, sandbox.name, sandbox.uid, grace=0 if is_empty else None)
            self._pods.pop(sandbox.name, None)  # The watch may never report the deletion.
            return
        label = self.context.egress_label(request.shape.environment, request.shape.egress)
        if sandbox.egress != label:
            await self._ensure_policies()
            await self._kube.label_pod(namespace, sandbox.name, sandbox.uid, {EGRESS_LABEL: label})

    async def _report_states(self, names: list[str]) -> None:
        await self._sync(wait_seconds=0, states={name: self._states[name] for name in names if name in self._states})
