"""A text environment as the rollout worker sees it. Every error names the phase in which it came."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from rljob.envs.dataset.scoring import BUILT_IN_IMPORT_SECONDS, LEAST_IMPORT_SECONDS
from rljob.usercode.base import CodeLocation, Process, UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api.spec import TextEnvSpec

ADAPTER = "rljob.envs.text.adapter:TextAdapter"
BUILT_IN = {
    "frozenlake": "rljob.envs.text.frozenlake:FrozenLake",
    "sokoban": "rljob.envs.text.sokoban:Sokoban",
    "webshop": "rljob.envs.text.webshop:WebShop",
}
CLOSE_SECONDS = 10.0


@dataclass(frozen=True)
class TextStep:
    observation: str
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None


class TextInstance:
    def __init__(self, process: Process, timeout: float) -> None:
        self._process, self._timeout = process, timeout

    async def reset(self, seed: int, split: str) -> str:
        await self._call("create", "__init__")
        return str(await self._call("reset", "reset", seed=seed, split=split))

    async def step(self, action: str) -> TextStep:
        return TextStep(**await self._call("step", "step", action=action))

    async def _call(self, method: str, phase: str, **arguments: Any) -> Any:
        try:
            return await self._process.call(method, self._timeout, **arguments)
        except UserCodeError as error:
            # An instance that has raised may be in any state, so none plays again.
            if self._process.alive:
                with contextlib.suppress(UserCodeError):
                    await self._process.call("close", CLOSE_SECONDS)
            self._process.kill()
            raise UserCodeError(f"{phase} {error}", error.kind) from None


class ProcessTextEnv:
    def __init__(self, text: TextEnvSpec, home: CodeLocation, timeout: float) -> None:
        self.name, self._timeout = text.class_ or text.id or "", timeout
        if text.id:
            target, home, least = BUILT_IN[text.id], CodeLocation(base=home.base), BUILT_IN_IMPORT_SECONDS
        else:
            target, least = self.name, LEAST_IMPORT_SECONDS
        self._pool = UserCodePool(target, ADAPTER, {"config": text.config}, home, text.concurrency, max(timeout, least))

    @contextlib.asynccontextmanager
    async def instance(self) -> AsyncIterator[TextInstance]:
        """For one episode. The same instance may play the next, after a reset."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                process = await stack.enter_async_context(self._pool.process())
            except UserCodeError as error:
                raise UserCodeError(f"{self.name} {error}", error.kind) from None
            yield TextInstance(process, self._timeout)

    async def close(self) -> None:
        await self._pool.tell_idle("close", CLOSE_SECONDS)
        self._pool.close()
