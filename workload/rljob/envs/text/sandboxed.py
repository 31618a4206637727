"""A text environment in an image of its own. It has the interface of one that runs beside the worker."""

import contextlib
import io
import json
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rljob.envs.dataset.scoring import LEAST_IMPORT_SECONDS
from rljob.envs.text import adapter
from rljob.envs.text.client import TextStep
from rljob.sandboxes import guest_scripts
from rljob.sandboxes.client import Sandbox, SandboxClient
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.process import Misuse
from rljob_api import archive, paths, redaction
from rljob_api.credentials import is_credential
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import TextEnvSpec
from rljob_sandbox.wire import Declined

T = TypeVar("T")


class SandboxedInstance:
    def __init__(self, box: Sandbox, timeout: float) -> None:
        self._box, self._timeout = box, timeout
        self._command = ["python3", "-c", guest_scripts.source("rljob.envs.text.guest")]

    async def create(self, **arguments: Any) -> None:
        await self._call("create", lambda _: None, max(self._timeout, LEAST_IMPORT_SECONDS), arguments)

    async def reset(self, seed: int, split: str) -> str:
        return await self._call("reset", adapter.read_reset, self._timeout, {"seed": seed, "split": split})

    async def step(self, action: str) -> TextStep:
        return TextStep(**await self._call("step", adapter.read_step, self._timeout, {"action": action}))

    async def _call(self, method: str, read: Callable[[Any], T], timeout: float, arguments: dict[str, Any]) -> T:
        phase = "its import or __init__" if method == "create" else method
        try:
            ran = await self._box.ask(self._command, json.dumps([method, arguments]), timeout)
            if ran.answer is None:
                raise UserCodeError(
                    f"{phase} {ran.failure or 'ended its process'}", "Timeout" if ran.ended else "Crash"
                )
            if "error" in (answer := json.loads(ran.answer)):
                raise UserCodeError(f"{phase} {answer['error']}", answer["kind"])
            return read(answer["value"])
        except (Misuse, Declined, ValueError, KeyError) as error:
            raise UserCodeError(f"{phase} {error}", "Misuse") from None


class SandboxedTextEnv:
    def __init__(
        self,
        text: TextEnvSpec,
        lender: SandboxClient,
        shape: SandboxTemplate,
        home: CodeLocation,
        assets: Sequence[paths.Named],
        timeout: float,
    ) -> None:
        self._text, self._lender, self._shape, self._timeout = text, lender, shape, timeout
        self._config = redaction.revealed(text.config)
        code = archive.code_files(home.folder) if home.folder else []
        by_name = {str(file.relative_to(home.folder or "")): file for file in code}
        archive.pack(by_name, packed := io.BytesIO())
        self._credentials = [name for name, file in by_name.items() if is_credential(file)]
        self._base = paths.pack(assets, home.base or Path.cwd(), files := io.BytesIO())
        self._archives = {"code": packed.getvalue(), "files": files.getvalue()}

    @contextlib.asynccontextmanager
    async def instance(self) -> AsyncIterator[SandboxedInstance]:
        async with self._lender.lease(self._shape) as box:
            for name, data in self._archives.items():
                await box.call("put", folder=f"{box.folder}/{name}", data=data)
            places = {"code": f"{box.folder}/code", "base": f"{box.folder}/files/{self._base}"}
            instance = SandboxedInstance(box, self._timeout)
            await instance.create(name=self._text.class_, config=self._config, credentials=self._credentials, **places)
            yield instance

    async def close(self) -> None:
        """Each instance has ended with its sandbox."""
