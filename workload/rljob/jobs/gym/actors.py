"""The actors of a Gymnasium job: shells around the learner, the runners and the evaluator. Users' code runs here."""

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
from rljob.actors.base import Actor, Future, Handle, Host, Location, P, R
from rljob.usercode.process import make_importable

if TYPE_CHECKING:
    from rljob.episodes import Episode
    from rljob.gym.evaluator import Evaluator
    from rljob.gym.fragments import Fragment
    from rljob.gym.policy_mapping import PolicyMapping
    from rljob.gym.spaces import Array
    from rljob.usercode.bundle import Bundle
    from rljob_api.base import Json
    from rljob_api.spec import GymSpec


class GymActor(Actor):
    """One thread does the work, in the order of the calls. Meanwhile the actor can say how far it is."""

    runs_environments = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._thread = host.executor(runs_user_code=self.runs_environments)
        self._scratch = tempfile.TemporaryDirectory(prefix="rljob-code-")
        self._work: list[concurrent.Future[Any]] = []
        self._polls_while_queued = 0

    async def start(self, spec: GymSpec, roster: Json, bundle: Bundle) -> Location:
        def start() -> None:
            import torch

            home = bundle.install(Path(self._scratch.name))
            folder, packages = (str(path) if path else None for path in (home.folder, home.packages))
            make_importable(folder, packages)
            os.chdir(home.base or ".")
            from rljob.gym.policy_mapping import PolicyMapping

            torch.set_num_threads(1)
            self._build(spec, PolicyMapping.model_validate(roster), folder)

        location = self._host.claim_devices()
        await self._run(start)
        return location

    async def progress(self) -> int:
        """In one process the environments take turns on a thread, and waiting for a turn is no stall."""
        if self._work and not any(work.running() for work in self._work):
            self._polls_while_queued += 1
        return self._work_done() + self._polls_while_queued

    async def close(self) -> None:
        """Lets the environments tidy up."""

    async def shut_down(self) -> None:
        self._scratch.cleanup()

    def _build(self, spec: GymSpec, roster: PolicyMapping, folder: str | None) -> None:
        raise NotImplementedError

    def _work_done(self) -> int:
        raise NotImplementedError

    async def _run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        work = self._thread.submit(function, *args, **kwargs)
        self._work.append(work)
        try:
            return await asyncio.wrap_future(work)
        finally:
            self._work.remove(work)


class LearnerActor(GymActor):
    role = "trainer"
    runs_environments = False

    def _build(self, spec: GymSpec, roster: PolicyMapping, folder: str | None) -> None:
        import torch

        from rljob.gym.learner import PpoLearner

        self._roster = roster
        self._network = spec.network
        self._played: dict[str, dict[str, Fragment]] = {}
        has_gpu = spec.trainer.gpus > 0
        described = machine.describe(has_gpu)
        self._learner = PpoLearner(spec, roster, "cuda" if has_gpu else "cpu")
        size = sum(weight.numel() for policy in self._learner.policies.values() for weight in policy.parameters())
        # A small network's operations end before a second thread has woken up.
        if roster.has_images or size > 10**6:
            torch.set_num_threads(machine.share_cores([described])[0])

    def _work_done(self) -> int:
        return self._learner.passes

    async def receive(self, ticket: str, policy: str, chunk: list[Array]) -> None:
        self._learner.receive(ticket, policy, chunk)

    async def complete(self, ticket: str, fragments: dict[str, Fragment]) -> None:
        self._played[ticket] = copy.deepcopy(fragments)

    async def forget(self, ticket: str) -> None:
        self._learner.forget(ticket)

    async def learn(self, tickets: list[str], step: int) -> Json:
        played, self._played = {ticket: self._played[ticket] for ticket in tickets}, {}
        return await self._run(self._learner.learn, played, step)

    async def weights(self) -> bytes:
        return await self._run(self._learner.policies.dump)

    async def checkpoint(self) -> tuple[dict[str, bytes], Json]:
        return await self._run(self._learner.checkpoint)

    async def restore(self, files: dict[str, bytes], updates: Json, rate_scale: float) -> None:
        self._learner.rate_scale = rate_scale
        await self._run(self._learner.restore, files, updates)

    async def export(self) -> dict[str, bytes]:
        from rljob.gym import export

        return await self._run(export.files, self._learner.policies, self._roster, self._network)


class RunnerActor(GymActor):
    role = "rollout"

    def _build(self, spec: GymSpec, roster: PolicyMapping, folder: str | None) -> None:
        from rljob.gym.runner import Runner

        self._runner = Runner(spec, roster, folder)

    def _work_done(self) -> int:
        return self._runner.calls

    async def play(
        self, weights: Future[bytes], learner: Handle[LearnerActor], ticket: str, transitions: int, seed: int
    ) -> list[Episode]:
        """All else goes straight to the learner. One chunk is under way while the next is played."""
        sending: list[Future[None]] = []

        def send(policy: str, chunk: list[Array]) -> None:
            if sending:
                sending.pop().result()
            sending.append(learner.call(LearnerActor.receive, ticket, policy, chunk))

        episodes, fragments = await self._run(self._runner.play, await weights, transitions, seed, send)
        await asyncio.gather(*sending, learner.call(LearnerActor.complete, ticket, fragments))
        return episodes

    async def close(self) -> None:
        await self._run(self._runner.close)


class EvaluatorActor(GymActor):
    role = "rollout"
    _evaluator: Evaluator | None = None

    def _build(self, spec: GymSpec, roster: PolicyMapping, folder: str | None) -> None:
        from rljob.gym.evaluator import Evaluator

        self._evaluator = Evaluator(spec, roster, folder)

    def _work_done(self) -> int:
        return self._evaluator.calls if self._evaluator else 0  # Its start is watched too.

    async def play(self, weights: Future[bytes]) -> tuple[list[Episode], dict[str, bytes]]:
        assert self._evaluator
        return await self._run(self._evaluator.play, await weights)

    async def close(self) -> None:
        if self._evaluator:
            await self._run(self._evaluator.close)
