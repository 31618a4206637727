"""Calls a text environment's class in the child process that has imported it, and validates what it returns."""

import inspect
from collections.abc import Mapping
from typing import Any

from rljob.envs.dataset.reward_adapter import as_score
from rljob.images import BadImage, Content
from rljob.usercode import config_check, content
from rljob.usercode.user_object import Misuse, await_if_needed


class TextAdapter:
    """Holds one instance of the user's class. `TextInstance` calls the public methods by name, from the parent process.

    `factory` is the class, or a function that returns an instance.
    """

    def __init__(self, factory: Any, config: dict[str, Any]) -> None:
        lacks_methods = inspect.isclass(factory) and not (hasattr(factory, "reset") and hasattr(factory, "step"))
        if not callable(factory) or lacks_methods:
            raise Misuse("is not a class with the methods reset and step")
        self._factory = factory
        self._config = config_check.to_keyword_arguments(factory, config)
        self._instance: Any = None
        if hasattr(factory, "preload"):
            factory.preload(**self._config)

    def create(self) -> None:
        """Creates the instance, unless an earlier episode has done so."""
        if self._instance is None:
            self._instance = self._factory(**self._config)

    def reset(self, seed: int, split: str) -> dict[str, Any]:
        try:
            inspect.signature(self._instance.reset).bind(seed=seed, options={})
        except TypeError:
            raise Misuse("must be declared as reset(self, *, seed, options)") from None
        result = await_if_needed(self._instance.reset(seed=seed, options={"split": split}))
        return content.pack(parse_reset_result(result))

    def step(self, action: str) -> dict[str, Any]:
        return content.pack(parse_step_result(await_if_needed(self._instance.step(action))))

    def close(self) -> None:
        if hasattr(self._instance, "close"):
            await_if_needed(self._instance.close())


def parse_reset_result(result: Any) -> Content:
    """Returns the observation from the result of `reset`. Raises `Misuse` if the result has the wrong form."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Misuse(f"must return (observation, info), not {result!r:.80}")
    return _check_observation(result[0])


def parse_step_result(result: Any) -> dict[str, Any]:
    """Returns the fields of a `TextStep` from the result of `step`. Raises `Misuse` if it has the wrong form."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise Misuse(f"must return (observation, reward, terminated, truncated, info), not {result!r:.80}")
    observation, reward, terminated, truncated, info = result
    success = info.get("success") if isinstance(info, Mapping) else None
    if observation is None and (terminated or truncated):
        observation = ""
    return {
        "observation": _check_observation(observation),
        "reward": as_score(reward),
        "terminated": bool(terminated),
        "truncated": bool(truncated),
        "success": None if success is None else bool(success),
    }


def _check_observation(value: Any) -> Content:
    """Returns an observation as a message's content, with very long text shortened. Raises `Misuse`."""
    try:
        if isinstance(value, str) or content.has_picture(value) or _is_text_parts(value):
            return content.to_content(value)
    except BadImage as error:
        raise Misuse(f"returned an image that {error}") from None
    except content.NotContent:
        pass
    raise Misuse(
        f"returned {value!r:.80} as an observation, not a string, a picture, or a list of strings and pictures. A "
        "picture is a PIL image, an array of uint8 in the shape (height, width, 3), or the bytes of an image file"
    )


def _is_text_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(content.is_piece, value))
