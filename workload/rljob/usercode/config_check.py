"""Validates a `config` against the signature of a user's function or class. Runs in the user's process."""

import inspect
import re
from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any

from rljob.usercode.user_object import Misuse


def to_keyword_arguments(
    target: Callable[..., Any], config: dict[str, Any], offered: Collection[str] = ()
) -> dict[str, Any]:
    """Returns `config` as keyword arguments for `target`, with a key such as maxSteps renamed to match max_steps.

    `offered` names the other arguments that RLJob can pass on each call. Raises `Misuse` if a required parameter would
    get no value, or if `target` does not accept one of the keys.
    """
    parameters = {
        parameter.name: parameter
        for parameter in inspect.signature(target).parameters.values()
        if parameter.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
    }
    arguments = {to_parameter_name(key, parameters): value for key, value in config.items()}
    for name, parameter in parameters.items():
        is_provided = parameter.kind != Parameter.POSITIONAL_ONLY and name in {*arguments, *offered}
        if parameter.default is Parameter.empty and not is_provided:
            raise Misuse(_missing_argument_message(name, offered))
    unknown_keys = [key for key in arguments if key not in parameters]
    if not accepts_any_keyword(target) and unknown_keys:
        valid_keys = ", ".join(name for name in parameters if name not in offered) or "nothing"
        raise Misuse(f"has no setting {unknown_keys[0]}; its config takes {valid_keys}")
    return arguments


def _missing_argument_message(name: str, offered: Collection[str]) -> str:
    available = f"{', '.join(offered)}, and the keys of its config" if offered else "the keys of its config"
    message = f"takes {name}, which nothing provides. The available keyword arguments are {available}"
    if name in ("completions", "prompts"):
        message += ". For TRL's signature, set batch: true"
    return message


def accepts_any_keyword(target: Callable[..., Any]) -> bool:
    """Returns whether `target` has a **kwargs parameter."""
    return any(parameter.kind == Parameter.VAR_KEYWORD for parameter in inspect.signature(target).parameters.values())


def to_parameter_name(key: str, names: Collection[str]) -> str:
    """Returns a config key in snake_case if only that form is among the parameter `names`, and otherwise unchanged."""
    snake_case = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key)
    return snake_case if key not in names and snake_case in names else key
