"""Runs a user's text environment. It is told a line of JSON at a time, and answers each on its standard error."""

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


class Subject:
    def create(self, name: str, config: dict[str, Any], code: str, base: str, credentials: Sequence[str] = ()) -> None:
        self.credentials = [os.path.join(code, file) for file in credentials]
        sys.path.insert(0, code)
        os.makedirs(base, exist_ok=True)
        os.chdir(base)
        module, _, path = name.partition(":")
        kind: Any = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        known = inspect.signature(kind).parameters
        snake = {key: re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key) for key in config}
        config = {snake[key] if key not in known and snake[key] in known else key: config[key] for key in config}
        if hasattr(kind, "preload"):
            kind.preload(**config)
        self.instance = kind(**config)

    def reset(self, seed: int, split: str) -> Any:
        return self.instance.reset(seed=seed, options={"split": split})

    def step(self, action: str) -> Any:
        self.remove_credentials()
        return self.instance.step(action)

    def remove_credentials(self) -> None:
        """The class may need credential files to set itself up, and may then run text that the model wrote."""
        while self.credentials:
            file = self.credentials.pop()
            for path in (file, importlib.util.cache_from_source(file)) if file.endswith(".py") else (file,):
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)


def as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else None


def main() -> None:
    orders, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(1, 2)
    subject, loop = Subject(), asyncio.new_event_loop()
    for line in orders:
        method, arguments = json.loads(line)
        try:
            value = getattr(subject, method)(**arguments)
            value = loop.run_until_complete(value) if inspect.iscoroutine(value) else value
            answer = json.dumps({"value": value}, default=as_json, skipkeys=True)
        except Exception as error:
            own = [each for each in traceback.extract_tb(error.__traceback__) if "/code/" in each.filename]
            where = f" at {own[-1].filename.partition('/code/')[2]}, line {own[-1].lineno}" if own else ""
            kind = type(error).__name__
            answer = json.dumps({"error": f"raised {kind}: {str(error)[:2000]}{where}", "kind": kind})
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    main()
