"""The actor that hosts one rollout worker. Like the other actors, it imports heavy libraries only when it starts."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rljob.actors.base import Actor, ActorContext, ActorDied, Future, Handle, Location, R
from rljob.jobs.language.classifier_actor import ClassifierActor
from rljob.jobs.language.engine_actor import EngineActor
from rljob_api.reasons import Reason

if TYPE_CHECKING:
    from rljob.envs.tasks import Task
    from rljob.episodes import Episode, Reply, Trajectory
    from rljob.inference.classifier_engine import ClassifierInput, Logits
    from rljob.inference.engine import EpisodeRef, SampleRequest, ScoreRequest
    from rljob.rollout.engine_router import EngineClient
    from rljob.rollout.worker import GroupRequest, RolloutConfig, RolloutWorker

RELEASE_RETRY_SECONDS = 1


class RolloutActor(Actor):
    """Exposes a `RolloutWorker` to the driver, and sends the worker's sampling requests to the engines' actors."""

    role = "rollout"

    def __init__(self, context: ActorContext) -> None:
        super().__init__(context)
        self._worker: RolloutWorker | None = None
        self._running_groups: set[asyncio.Task[Any]] = set()
        self._tokenising_thread = context.executor()
        self._replies = 0
        self._engine_ids: set[str] = set()
        self._releases: set[asyncio.Task[None]] = set()

    async def progress(self) -> int:
        """Returns the number of replies received from the engines and hosted models so far."""
        return self._replies

    async def locate(self) -> Location:
        return self._context.locate()

    async def start(self, config: RolloutConfig, engines: Sequence[Handle[EngineActor]]) -> None:
        """Creates the worker and opens its environments."""
        from rljob.rollout.worker import RolloutWorker

        self._worker = RolloutWorker(config, self._clients(engines))
        await self._worker.open()

    async def start_as_replacement(self, config: RolloutConfig) -> Location:
        """Starts the worker without engines. The driver calls `set_engines` once the worker has joined its pool."""
        await self.start(config, [])
        return await self.locate()

    async def set_engines(self, engines: Sequence[Handle[EngineActor]]) -> None:
        """Replaces the engines that the worker samples from."""
        assert self._worker
        self._worker.engines.replace(self._clients(engines))

    async def set_hosted_models(self, actors_by_key: Mapping[str, Sequence[Handle[Any]]]) -> None:
        """Replaces the copies of each hosted model that the worker calls."""
        from rljob.inference.replicas import Replica

        assert self._worker
        for key, actors in actors_by_key.items():
            replicas = [
                Replica(
                    functools.partial(self._generate, actor),
                    functools.partial(self._classify, actor),
                    functools.partial(self._score, actor),
                )
                for actor in actors
            ]
            self._worker.hosted[key].replace(replicas)

    async def run_group(self, group: GroupRequest) -> tuple[list[Episode], list[Trajectory]]:
        """Runs and scores a group, and converts the worker's `Rollout` of each episode for its two readers.

        Returns each `Episode` (messages and reward) for the driver, and each `Trajectory` (token rows) for the trainer.
        A fault has no trajectory, so the second list may be shorter.
        """
        worker = self._worker
        assert worker

        async def run() -> tuple[list[Episode], list[Trajectory]]:
            rollouts = await worker.run_group(group)
            return [rollout.episode for rollout in rollouts], await worker.to_trajectories(group, rollouts)

        task = asyncio.create_task(run())
        self._running_groups.add(task)
        task.add_done_callback(self._running_groups.discard)
        return await task

    async def tokenise(self, tasks: Sequence[Task]) -> list[Trajectory]:
        """Returns the rows of a supervised job's tasks. The event loop stays free for health checks meanwhile."""
        assert self._worker
        return await asyncio.wrap_future(self._tokenising_thread.submit(self._worker.tokenise, tasks))

    async def close(self) -> None:
        """Cancels the running groups, and lets the environments clean up."""
        for task in self._running_groups:
            task.cancel()
        await asyncio.gather(*self._running_groups, return_exceptions=True)
        self._engine_ids = set()
        worker = self._worker
        self._worker = None
        if worker:
            await worker.close()

    async def shut_down(self) -> None:
        await self.close()

    def _clients(self, engines: Sequence[Handle[EngineActor]]) -> list[EngineClient]:
        from rljob.rollout.engine_router import EngineClient

        self._engine_ids = {engine.id for engine in engines}
        return [
            EngineClient(
                generate=functools.partial(self._generate, engine),
                admit=functools.partial(self._admit, engine),
                release=functools.partial(self._release, engine),
            )
            for engine in engines
        ]

    async def _generate(self, engine: Handle[EngineActor], request: SampleRequest) -> Reply:
        reply = await _engine_result(engine.call(EngineActor.generate, request))
        self._replies += 1
        return reply

    async def _classify(self, actor: Handle[ClassifierActor], inputs: Sequence[ClassifierInput]) -> list[Logits]:
        logits = await _engine_result(actor.call(ClassifierActor.classify, inputs))
        self._replies += 1
        return logits

    async def _score(self, engine: Handle[EngineActor], request: ScoreRequest) -> list[float]:
        scores = await _engine_result(engine.call(EngineActor.score, request))
        self._replies += 1
        return scores

    async def _admit(self, engine: Handle[EngineActor], episode: EpisodeRef) -> None:
        await _engine_result(engine.call(EngineActor.admit, episode))

    def _release(self, engine: Handle[EngineActor], episode: EpisodeRef) -> None:
        task = asyncio.create_task(self._release_until_received(engine, episode))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)

    async def _release_until_received(self, engine: Handle[EngineActor], episode: EpisodeRef) -> None:
        """Repeats a release while its engine serves. One that a broken connection lost would keep its room for ever."""
        while engine.id in self._engine_ids:
            try:
                await engine.call(EngineActor.release, episode)
                return
            except ActorDied:
                await asyncio.sleep(RELEASE_RETRY_SECONDS)


async def _engine_result(call: Future[R]) -> R:
    """Awaits a call to an engine. A dead engine raises `EngineLost`, so that the worker retries on another one."""
    from rljob.inference.engine import EngineLost

    try:
        return await call
    except ActorDied as error:
        raise EngineLost(Reason.WORKER_LOST, "An engine is gone.", final=False) from error
