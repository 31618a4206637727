"""Runs a text environment inside its own process, and holds it to its interface."""

import inspect
from collections.abc import Mapping
from typing import Any

from rljob.envs.dataset.reward_adapter import as_score
from rljob.usercode import config_check
from rljob.usercode.process import Misuse, finish
from rljob.usercode.wire import bounded_text


class TextAdapter:
    def __init__(self, kind: Any, config: dict[str, Any]) -> None:
        if not callable(kind) or (inspect.isclass(kind) and not (hasattr(kind, "reset") and hasattr(kind, "step"))):
            raise Misuse("is not a class with the methods reset and step")
        self._kind, self._config = kind, config_check.keywords(kind, config)
        self._instance: Any = None
        if hasattr(kind, "preload"):
            kind.preload(**self._config)

    def create(self) -> None:
        if self._instance is None:
            self._instance = self._kind(**self._config)

    def reset(self, seed: int, split: str) -> str:
        try:
            inspect.signature(self._instance.reset).bind(seed=seed, options={})
        except TypeError:
            raise Misuse("must be declared as reset(self, *, seed, options)") from None
        return read_reset(finish(self._instance.reset(seed=seed, options={"split": split})))

    def step(self, action: str) -> dict[str, Any]:
        return read_step(finish(self._instance.step(action)))

    def close(self) -> None:
        if hasattr(self._instance, "close"):
            finish(self._instance.close())


def read_reset(result: Any) -> str:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Misuse(f"must return (observation, info), not {result!r:.80}")
    return _observation(result[0])


def read_step(result: Any) -> dict[str, Any]:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise Misuse(f"must return (observation, reward, terminated, truncated, info), not {result!r:.80}")
    observation, reward, terminated, truncated, info = result
    success = info.get("success") if isinstance(info, Mapping) else None
    return {
        "observation": _observation("" if observation is None and (terminated or truncated) else observation),
        "reward": as_score(reward),
        "terminated": bool(terminated),
        "truncated": bool(truncated),
        "success": None if success is None else bool(success),
    }


def _observation(value: Any) -> str:
    if not isinstance(value, str):
        raise Misuse(f"returned {value!r:.80} as an observation, not a string")
    return bounded_text(value)
