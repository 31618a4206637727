"""The script that runs a user's text environment inside a sandbox.

It runs on the image's own Python, so it must work on 3.8 with only the standard library. Each line of its standard
input is a JSON list of a method of `GuestAdapter` and its arguments. It answers with one line of JSON on its standard
error. Everything that the user's code prints goes to standard output.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any


class GuestAdapter:
    """Holds the instance of the user's class. `SandboxedInstance` calls these methods by name."""

    def create(self, name: str, config: dict[str, Any], code: str, base: str, credentials: Sequence[str] = ()) -> None:
        """Imports the class `name`, given as module:Class, from the folder `code`, and creates the instance.

        `base` becomes the working directory. `credentials` are the files in `code` to remove before the first step.
        """
        self.credentials = [os.path.join(code, file) for file in credentials]
        sys.path.insert(0, code)
        os.makedirs(base, exist_ok=True)
        os.chdir(base)
        module, _, attribute_path = name.partition(":")
        env_class: Any = functools.reduce(getattr, attribute_path.split("."), importlib.import_module(module))
        parameters = inspect.signature(env_class).parameters
        arguments = {parameter_name(key, parameters): value for key, value in config.items()}
        if hasattr(env_class, "preload"):
            env_class.preload(**arguments)
        self.instance = env_class(**arguments)

    def reset(self, seed: int, split: str) -> Any:
        return self.instance.reset(seed=seed, options={"split": split})

    def step(self, action: str) -> Any:
        self.remove_credentials()
        return self.instance.step(action)

    def remove_credentials(self) -> None:
        """Deletes the credential files, and the bytecode of those that are Python.

        The class may need them to set itself up, but its `step` may run code that the model wrote.
        """
        while self.credentials:
            file = self.credentials.pop()
            paths = [file, importlib.util.cache_from_source(file)] if file.endswith(".py") else [file]
            for path in paths:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)


def parameter_name(key: str, parameters: Any) -> str:
    """Returns a config key in snake_case if only that spelling is among `parameters`, and otherwise unchanged."""
    snake_case = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key)
    return snake_case if key not in parameters and snake_case in parameters else key


def json_fallback(value: Any) -> Any:
    """Converts arrays and tensors to lists, and any other value that JSON cannot hold to None."""
    return value.tolist() if hasattr(value, "tolist") else None


def describe_error(error: Exception) -> dict[str, str]:
    """Returns the response for an exception, with the innermost line of the user's code that it passed through."""
    user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/code/" in frame.filename]
    location = ""
    if user_frames:
        frame = user_frames[-1]
        location = f" at {frame.filename.partition('/code/')[2]}, line {frame.lineno}"
    kind = type(error).__name__
    return {"error": f"raised {kind}: {str(error)[:2000]}{location}", "kind": kind}


def main() -> None:
    # The protocol gets private copies of stdin and stderr, so that the user's code cannot disturb it by accident.
    requests = os.fdopen(os.dup(0))
    responses = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(1, 2)
    adapter = GuestAdapter()
    loop = asyncio.new_event_loop()
    for line in requests:
        method, arguments = json.loads(line)
        try:
            value = getattr(adapter, method)(**arguments)
            if inspect.iscoroutine(value):
                value = loop.run_until_complete(value)
            response = json.dumps({"value": value}, default=json_fallback, skipkeys=True)
        except Exception as error:
            response = json.dumps(describe_error(error))
        print(response, file=responses, flush=True)


if __name__ == "__main__":
    main()
