"""Combines an environment's rewards. A reward that fails makes a fault, never a score."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob.usercode.pool import Pool, UserCodeError
from rljob_api.base import Json, seconds
from rljob_api.spec import Reward

ADAPTER = "rljob.envs.reward_adapter:RewardAdapter"
IMPORT_SECONDS = 120.0
# Users' rewards often wait for a service. The built-in ones only compute.
USER_PROCESSES = 32


@dataclass(frozen=True)
class Scored:
    reward: float | None
    parts: dict[str, float]
    error: str | None = None


class RewardFunction:
    def __init__(self, reward: Reward, code: Path | None) -> None:
        self.settings = reward
        self._timeout = seconds(reward.timeout)
        if reward.function:
            self._pool = Pool(reward.function, ADAPTER, code, USER_PROCESSES, max(self._timeout, IMPORT_SECONDS))
        else:
            self._pool = Pool(
                f"rljob.rewards:{reward.name}", ADAPTER, None, min(os.cpu_count() or 1, 8), IMPORT_SECONDS
            )

    async def check(self) -> None:
        await self._pool.call("check", IMPORT_SECONDS)

    async def score(self, **offered: Any) -> float | None:
        try:
            value: float | None = await self._pool.call("score", self._timeout, **offered)
        except UserCodeError as error:
            if self.settings.on_error is None or error.kind == "MissingColumn":
                raise
            return self.settings.on_error
        return value

    def close(self) -> None:
        self._pool.close()


class Scorer:
    def __init__(self, rewards: Sequence[Reward], code: Path | None) -> None:
        self.functions = [RewardFunction(reward, code) for reward in rewards]

    async def score(self, completion: str, row: Json, messages: Sequence[Json], stop_reason: str) -> Scored:
        offered = {"completion": completion, "row": row, "messages": messages, "stop_reason": stop_reason}
        results = await asyncio.gather(*(each.score(**offered) for each in self.functions), return_exceptions=True)
        parts, total = {}, 0.0
        for function, result in zip(self.functions, results, strict=True):
            if isinstance(result, UserCodeError):
                return Scored(None, {}, f"reward {function.settings.label} {result}")
            if isinstance(result, BaseException):
                raise result
            if result is not None:
                parts[function.settings.label] = result
                total += function.settings.weight * result
        return Scored(total, parts) if parts else Scored(None, {}, "every reward returned None, so none applies")

    def close(self) -> None:
        for function in self.functions:
            function.close()
