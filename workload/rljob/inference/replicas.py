"""Spreads requests over the replicas of a frozen model that the job hosts."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rljob.episodes import Reply
from rljob.inference.classifier_engine import ClassifierInput, Logits
from rljob.inference.engine import EngineLost, SampleRequest, ScoreRequest
from rljob.models.frozen import FrozenPlan

RETRY_SECONDS = 1
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Replica:
    """The calls to one copy of a hosted model, of which it answers one. They raise `EngineLost` if it has failed."""

    generate: Callable[[SampleRequest], Awaitable[Reply]]
    classify: Callable[[Sequence[ClassifierInput]], Awaitable[list[Logits]]]
    score: Callable[[ScoreRequest], Awaitable[list[float]]]


class HostedModel:
    """A client of a hosted model. A request whose replica is lost goes to another, or waits for the replacement."""

    def __init__(self, plan: FrozenPlan, replicas: Sequence[Replica] = (), is_loaded: bool = True) -> None:
        self.plan = plan
        self.is_loaded = is_loaded
        """False where the model will never have a replica, as in a preflight, and so must not be called."""
        self._replicas = replicas
        self._loads: Counter[Replica] = Counter()
        self._failing: set[Replica] = set()
        self._replaced = asyncio.Event()

    def replace(self, replicas: Sequence[Replica]) -> None:
        """Replaces the list of replicas, and wakes the requests that wait for one."""
        self._replicas = replicas
        self._failing.clear()
        self._replaced.set()
        self._replaced = asyncio.Event()

    async def generate(self, request: SampleRequest) -> Reply:
        """Samples a reply from a causal language model."""
        return await self._call(lambda replica: replica.generate(request))

    async def classify(self, inputs: Sequence[ClassifierInput]) -> list[Logits]:
        """Returns a sequence classifier's logits for each input."""
        return await self._call(lambda replica: replica.classify(inputs))

    async def score(self, request: ScoreRequest) -> list[float]:
        """Returns a causal language model's log-probabilities of given tokens."""
        return await self._call(lambda replica: replica.score(request))

    async def _call(self, call: Callable[[Replica], Awaitable[Result]]) -> Result:
        while True:
            healthy = [replica for replica in self._replicas if replica not in self._failing]
            if not healthy:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._replaced.wait(), RETRY_SECONDS)
                self._failing.clear()  # A replica that was only unreachable may be back.
                continue
            # Without the shuffle, every rollout worker would break ties in favour of the same replica.
            replica = min(random.sample(healthy, len(healthy)), key=self._loads.__getitem__)
            self._loads += Counter([replica])
            try:
                return await call(replica)
            except EngineLost:
                self._failing.add(replica)
            finally:
                self._loads -= Counter([replica])
