"""Checks a `config` against what a function or class takes. It runs in the user's process."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

from rljob.usercode.process import Misuse


def keywords(target: Callable[..., Any], config: dict[str, Any], offered: Collection[str] = ()) -> dict[str, Any]:
    """`config` under the target's own spellings: maxSteps serves for max_steps. `offered` are given at each call."""
    parameters = inspect.signature(target).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    found = {spelling(key, named): value for key, value in config.items()}
    for name, each in named.items():
        if each.default is each.empty and (each.kind == each.POSITIONAL_ONLY or name not in {*found, *offered}):
            given = f"It is given these, by name: {', '.join(offered)}; and" if offered else "It is given, by name,"
            hint = " For TRL's signature, set batch: true" if name in ("completions", "prompts") else ""
            raise Misuse(f"takes {name}, which nothing provides. {given} what is in its config.{hint}".rstrip("."))
    if not takes_anything(target) and (unknown := [key for key in found if key not in named]):
        known = ", ".join(name for name in named if name not in offered) or "nothing"
        raise Misuse(f"has no setting {unknown[0]}; its config takes {known}")
    return found


def takes_anything(target: Callable[..., Any]) -> bool:
    return any(each.kind == each.VAR_KEYWORD for each in inspect.signature(target).parameters.values())


def spelling(key: str, names: Collection[str]) -> str:
    snake = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key)
    return snake if key not in names and snake in names else key
