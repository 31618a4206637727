"""Ray's shells around the learner, the runners and the evaluator. Users' code runs in them, so each can be killed."""

from __future__ import annotations

import asyncio
import copy
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from rljob import machine
from rljob.driver.actors import Spot, settle_down
from rljob.usercode.process import make_importable

if TYPE_CHECKING:
    from rljob.control.fragments import Fragment
    from rljob.control.spaces import Array
    from rljob.rollout.episodes import Episode
    from rljob.usercode.bundle import Bundle
    from rljob_api.base import Json
    from rljob_api.spec import ControlSpec

T = TypeVar("T")


class Shell:
    """One thread does the work, in the order of the calls. Meanwhile the actor can say how far it is."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._scratch = tempfile.TemporaryDirectory(prefix="rljob-code-")
        self._core: Any = None

    async def start(self, spec: ControlSpec, roster: Json, bundle: Bundle) -> Spot:
        def start() -> None:
            import torch

            home = bundle.install(Path(self._scratch.name))
            folder, packages = (str(each) if each else None for each in (home.folder, home.packages))
            make_importable(folder, packages)
            os.chdir(home.base or ".")
            from rljob.control.roster import Roster

            torch.set_num_threads(1)
            self._core = self._make(spec, Roster.model_validate(roster), folder)

        spot = settle_down()
        await self._run(start)
        return spot

    async def pulse(self) -> int:
        return int(self._core.calls) if self._core else 0

    async def answer(self) -> None:
        """Only one that lives can."""

    async def live(self) -> None:
        await asyncio.Event().wait()

    async def close(self) -> None:
        await self._run(lambda: self._core.close())

    def _make(self, spec: ControlSpec, roster: Any, folder: str | None) -> object:
        raise NotImplementedError

    async def _run(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(function))


class LearnerActor(Shell):
    role = "trainer"

    def _make(self, spec: ControlSpec, roster: Any, folder: str | None) -> object:
        import torch

        from rljob.control.learner import Learner

        self._roster, self._network = roster, spec.network
        self._played: dict[str, dict[str, Fragment]] = {}
        found = machine.describe(has_gpu := spec.trainer.gpus > 0)
        learner = Learner(spec, roster, "cuda" if has_gpu else "cpu")
        # A small network's operations end before a second thread has woken up.
        if (
            roster.has_images
            or sum(each.numel() for policy in learner.policies.values() for each in policy.parameters()) > 10**6
        ):
            torch.set_num_threads(machine.share_cores([found])[0])
        return learner

    async def receive(self, ticket: str, policy: str, chunk: list[Array]) -> None:
        self._core.receive(ticket, policy, chunk)

    async def complete(self, ticket: str, fragments: dict[str, Fragment]) -> None:
        self._played[ticket] = copy.deepcopy(fragments)

    async def forget(self, ticket: str) -> None:
        self._core.forget(ticket)

    async def learn(self, tickets: list[str], step: int) -> Json:
        played, self._played = {ticket: self._played[ticket] for ticket in tickets}, {}
        return await self._run(lambda: dict(self._core.learn(played, step)))

    async def weights(self) -> bytes:
        return await self._run(lambda: bytes(self._core.policies.dump()))

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._run(lambda: getattr(self._core, method)(*arguments))

    async def export(self) -> dict[str, bytes]:
        from rljob.control import export

        return await self._run(lambda: export.files(self._core.policies, self._roster, self._network))


class RunnerActor(Shell):
    role = "rollout"

    def _make(self, spec: ControlSpec, roster: Any, folder: str | None) -> object:
        from rljob.control.runner import Runner

        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # `play` waits on a thread, and not on the event loop.
        return Runner(spec, roster, folder)

    async def play(self, weights: bytes, learner: Any, ticket: str, transitions: int, seed: int) -> list[Episode]:
        """All else goes straight to the learner. One chunk is under way while the next is played."""
        sending: list[Any] = []

        def send(policy: str, chunk: list[Array]) -> None:
            ray.get(sending)
            sending[:] = [learner.receive.remote(ticket, policy, chunk)]

        def play() -> list[Episode]:
            episodes, fragments = self._core.play(weights, transitions, seed, send)
            ray.get([*sending, learner.complete.remote(ticket, fragments)])
            return list(episodes)

        return await self._run(play)


class EvaluatorActor(Shell):
    role = "rollout"

    def _make(self, spec: ControlSpec, roster: Any, folder: str | None) -> object:
        from rljob.control.evaluator import Evaluator

        return Evaluator(spec, roster, folder)

    async def play(self, weights: bytes) -> Any:
        return await self._run(lambda: self._core.play(weights))
