"""The actors of a Gymnasium job: thin wrappers around the learner, the runners and the evaluator of `rljob.gym`.

The user's environments and network run inside these actors.
"""

from __future__ import annotations

import asyncio
import copy
import os
import tempfile
from collections.abc import Callable
from concurrent import futures as concurrent
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rljob import machine
from rljob.actors.base import Actor, ActorContext, Future, Handle, Location, P, R
from rljob.actors.device_actor import DeviceActor
from rljob.usercode.user_object import make_importable

if TYPE_CHECKING:
    from rljob.episodes import Episode
    from rljob.gym.evaluator import GymEvaluator
    from rljob.gym.fragments import Fragment
    from rljob.gym.policy_mapping import PolicyMapping
    from rljob.gym.spaces import Array
    from rljob.usercode.bundle import CodeBundle
    from rljob_api.base import Json
    from rljob_api.spec import GymSpec


class GymActor(Actor):
    """An actor that does its blocking work in order on one executor thread, so that it can answer `progress`."""

    runs_environments = True

    def __init__(self, context: ActorContext) -> None:
        super().__init__(context)
        self._executor = context.executor(runs_user_code=self.runs_environments)
        self._scratch = tempfile.TemporaryDirectory(prefix="rljob-code-")
        self._pending: list[concurrent.Future[Any]] = []
        self._polls_while_queued = 0

    async def start(self, spec: GymSpec, mapping: Json, bundle: CodeBundle) -> Location:
        """Installs the user's code and builds the wrapped object. `mapping` is a `PolicyMapping` as JSON."""

        def set_up() -> None:
            import torch

            code = bundle.install(Path(self._scratch.name))
            code_folder = str(code.folder) if code.folder else None
            packages_folder = str(code.packages) if code.packages else None
            make_importable(code_folder, packages_folder)
            os.chdir(code.base or ".")
            from rljob.gym.policy_mapping import PolicyMapping

            torch.set_num_threads(1)
            self._build(spec, PolicyMapping.model_validate(mapping), code_folder)

        location = self._context.claim_devices()
        await self._run(set_up)
        return location

    async def progress(self) -> int:
        """Returns a counter that rises while the actor makes progress.

        In an in-process run, all actors run their environments on the main thread. The counter also rises while this
        actor waits for that thread, so that the wait does not count as a stall.
        """
        if self._pending and not any(future.running() for future in self._pending):
            self._polls_while_queued += 1
        return self._work_done() + self._polls_while_queued

    async def close(self) -> None:
        """Lets the environments clean up."""

    async def shut_down(self) -> None:
        self._scratch.cleanup()

    def _build(self, spec: GymSpec, mapping: PolicyMapping, code_folder: str | None) -> None:
        """Creates the object that this actor wraps. It runs on the executor thread."""
        raise NotImplementedError

    def _work_done(self) -> int:
        """Returns the wrapped object's progress counter."""
        raise NotImplementedError

    async def _run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls `function` on the executor thread."""
        future = self._executor.submit(function, *args, **kwargs)
        self._pending.append(future)
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._pending.remove(future)


class LearnerActor(GymActor, DeviceActor):
    """Receives the runners' transitions and trains the policies on them.

    A rollout here is the transitions of one call of `RunnerActor.collect`, which may span parts of many episodes.
    """

    role = "trainer"
    runs_environments = False

    async def claim_devices(self) -> Location:
        """Restricts the process to its GPU, and returns where it runs. This must be the first call."""
        return self._context.claim_devices()

    def _build(self, spec: GymSpec, mapping: PolicyMapping, code_folder: str | None) -> None:
        import torch

        from rljob.gym.learner import PpoLearner

        self._policy_mapping = mapping
        self._network = spec.network
        self._fragments_by_rollout: dict[str, dict[str, Fragment]] = {}
        has_gpu = spec.trainer.gpus > 0
        this_machine = machine.describe(has_gpu)
        self._learner = PpoLearner(spec, mapping, "cuda" if has_gpu else "cpu")
        policies = self._learner.policies.values()
        parameters = sum(weight.numel() for policy in policies for weight in policy.parameters())
        # More threads do not help a small network, whose operations end before a second thread has woken up.
        if mapping.has_images or parameters > 10**6:
            torch.set_num_threads(machine.thread_counts([this_machine])[0])

    def _work_done(self) -> int:
        return self._learner.passes

    async def receive(self, rollout_id: str, policy: str, chunk: list[Array]) -> None:
        """Stores a chunk of a rollout's observations for one policy."""
        self._learner.receive(rollout_id, policy, chunk)

    async def complete(self, rollout_id: str, fragments: dict[str, Fragment]) -> None:
        """Stores the rest of a finished rollout, such as its actions and rewards, by policy."""
        self._fragments_by_rollout[rollout_id] = copy.deepcopy(fragments)

    async def discard(self, rollout_id: str) -> None:
        """Drops the observations of a rollout whose runner has failed."""
        self._learner.forget(rollout_id)

    async def learn(self, rollout_ids: list[str], step: int) -> Json:
        """Trains on these rollouts, and drops all others. Returns metrics."""
        rollouts = {rollout_id: self._fragments_by_rollout[rollout_id] for rollout_id in rollout_ids}
        self._fragments_by_rollout = {}
        return await self._run(self._learner.learn, rollouts, step)

    async def weights(self) -> bytes:
        return await self._run(self._learner.policies.dump)

    async def checkpoint(self) -> tuple[dict[str, bytes], Json]:
        """Returns the tensors of a checkpoint, by kind, and each parameter's number of optimizer steps."""
        return await self._run(self._learner.checkpoint)

    async def restore(self, files: dict[str, bytes], updates: Json, learning_rate_scale: float) -> None:
        self._learner.learning_rate_scale = learning_rate_scale
        await self._run(self._learner.restore, files, updates)

    async def export(self) -> dict[str, bytes]:
        from rljob.gym import export

        return await self._run(export.files, self._learner.policies, self._policy_mapping, self._network)


class RunnerActor(GymActor):
    """Steps the training environments with the current policies."""

    role = "rollout"

    def _build(self, spec: GymSpec, mapping: PolicyMapping, code_folder: str | None) -> None:
        from rljob.gym.runner import GymRunner

        self._runner = GymRunner(spec, mapping, code_folder)

    def _work_done(self) -> int:
        return self._runner.calls

    async def collect(
        self, weights: Future[bytes], learner: Handle[LearnerActor], rollout_id: str, transitions: int, seed: int
    ) -> list[Episode]:
        """Collects transitions and sends them straight to the learner. Returns only the episodes that ended.

        One chunk of observations is in transit while the next is being collected.
        """
        in_transit: list[Future[None]] = []

        def send(policy: str, chunk: list[Array]) -> None:
            if in_transit:
                in_transit.pop().result()
            in_transit.append(learner.call(LearnerActor.receive, rollout_id, policy, chunk))

        episodes, fragments = await self._run(self._runner.collect, await weights, transitions, seed, send)
        await asyncio.gather(*in_transit, learner.call(LearnerActor.complete, rollout_id, fragments))
        return episodes

    async def close(self) -> None:
        await self._run(self._runner.close)


class EvaluatorActor(GymActor):
    """Runs the held-out episodes, on environment instances of its own."""

    role = "rollout"
    _evaluator: GymEvaluator | None = None

    def _build(self, spec: GymSpec, mapping: PolicyMapping, code_folder: str | None) -> None:
        from rljob.gym.evaluator import GymEvaluator

        self._evaluator = GymEvaluator(spec, mapping, code_folder)

    def _work_done(self) -> int:
        return self._evaluator.calls if self._evaluator else 0  # A watchdog also polls this actor while it starts.

    async def evaluate(self, weights: Future[bytes]) -> tuple[list[Episode], dict[str, bytes]]:
        """Returns the held-out episodes, and any videos as GIFs by environment name."""
        assert self._evaluator
        return await self._run(self._evaluator.evaluate, await weights)

    async def close(self) -> None:
        if self._evaluator:
            await self._run(self._evaluator.close)
