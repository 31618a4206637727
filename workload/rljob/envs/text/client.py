"""Runs instances of a text environment's class in child processes of the rollout worker."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from rljob.envs.timeouts import BUILT_IN_IMPORT_SECONDS, MIN_IMPORT_SECONDS
from rljob.images import Content
from rljob.usercode import content
from rljob.usercode.base import CodeLocation, UserCodeError, UserCodeProcess
from rljob.usercode.pool import UserCodePool
from rljob_api.spec import TextEnvSpec

ADAPTER = "rljob.envs.text.adapter:TextAdapter"
BUILT_IN_CLASSES = {
    "frozenlake": "rljob.envs.text.frozenlake:FrozenLake",
    "sokoban": "rljob.envs.text.sokoban:Sokoban",
    "webshop": "rljob.envs.text.webshop:WebShop",
}
CLOSE_SECONDS = 10.0


@dataclass(frozen=True)
class TextStep:
    """The validated result of a text environment's `step`."""

    observation: Content
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    """The value of `info["success"]`, or None if the environment does not report it."""


class TextInstance:
    """A handle to one instance in a child process. The message of an error starts with the method that failed."""

    def __init__(self, process: UserCodeProcess, timeout: float) -> None:
        self._process = process
        self._timeout = timeout

    async def reset(self, seed: int, split: str) -> Content:
        """Starts an episode and returns its first observation. The instance is created on the first call."""
        await self._call("create", "__init__")
        observation: Content = content.unpack(await self._call("reset", "reset", seed=seed, split=split))
        return observation

    async def step(self, action: str) -> TextStep:
        return TextStep(**content.unpack(await self._call("step", "step", action=action)))

    async def _call(self, adapter_method: str, user_method: str, **arguments: Any) -> Any:
        try:
            return await self._process.call(adapter_method, self._timeout, **arguments)
        except UserCodeError as error:
            # An instance that has raised may be in any state, so it is never used again.
            if self._process.alive:
                with contextlib.suppress(UserCodeError):
                    await self._process.call("close", CLOSE_SECONDS)
            self._process.kill()
            raise UserCodeError(f"{user_method} {error}", error.kind) from None


class ProcessTextEnv:
    """A pool of child processes, each of which holds one instance of the environment's class."""

    def __init__(self, text: TextEnvSpec, code: CodeLocation, timeout: float) -> None:
        self.name = text.class_ or text.id or ""
        self._timeout = timeout
        if text.id:
            target = BUILT_IN_CLASSES[text.id]
            code = CodeLocation(base=code.base)
            import_timeout = max(timeout, BUILT_IN_IMPORT_SECONDS)
        else:
            target = self.name
            import_timeout = max(timeout, MIN_IMPORT_SECONDS)
        self._pool = UserCodePool(target, ADAPTER, {"config": text.config}, code, text.concurrency, import_timeout)

    @contextlib.asynccontextmanager
    async def instance(self) -> AsyncIterator[TextInstance]:
        """Yields an instance for one episode. A later episode may reuse it, after another `reset`."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                process = await stack.enter_async_context(self._pool.acquire())
            except UserCodeError as error:
                raise UserCodeError(f"{self.name} {error}", error.kind) from None
            yield TextInstance(process, self._timeout)

    async def close(self) -> None:
        await self._pool.call_idle("close", CLOSE_SECONDS)
        self._pool.close()
