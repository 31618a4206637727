"""Runs instances of a text environment's class in sandboxes. The classes here mirror those of `client`."""

import contextlib
import io
import json
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rljob.envs.text import adapter
from rljob.envs.text.client import TextStep
from rljob.envs.timeouts import MIN_IMPORT_SECONDS
from rljob.images import Content
from rljob.sandboxes import guest_scripts
from rljob.sandboxes.client import Sandbox, SandboxClient
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.user_object import Misuse
from rljob_api import archive, paths, redaction
from rljob_api.credentials import is_credential
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import TextEnvSpec
from rljob_sandbox.wire import CallError

T = TypeVar("T")


class SandboxedInstance:
    """A handle to one instance that guest.py runs in a sandbox."""

    def __init__(self, sandbox: Sandbox, timeout: float) -> None:
        self._sandbox = sandbox
        self._timeout = timeout
        self._command = ["python3", "-c", guest_scripts.source("rljob.envs.text.guest")]

    async def create(self, **arguments: Any) -> None:
        """Imports the class and creates the instance. `arguments` are those of `GuestAdapter.create`."""
        await self._call("create", lambda _: None, max(self._timeout, MIN_IMPORT_SECONDS), arguments)

    async def reset(self, seed: int, split: str) -> Content:
        return await self._call("reset", adapter.parse_reset_result, self._timeout, {"seed": seed, "split": split})

    async def step(self, action: str) -> TextStep:
        return TextStep(**await self._call("step", adapter.parse_step_result, self._timeout, {"action": action}))

    async def _call(self, method: str, parse: Callable[[Any], T], timeout: float, arguments: dict[str, Any]) -> T:
        """Calls a method of the guest, and returns `parse` of its result. Raises `UserCodeError` if either fails."""
        subject = "its import or __init__" if method == "create" else method
        try:
            result = await self._sandbox.send_line(self._command, json.dumps([method, arguments]), timeout)
            if result.answer is None:
                kind = "Timeout" if result.ended else "Crash"
                raise UserCodeError(f"{subject} {result.failure or 'ended its process'}", kind)
            response = json.loads(result.answer)
            if "error" in response:
                raise UserCodeError(f"{subject} {response['error']}", response["kind"])
            return parse(response["value"])
        except (Misuse, CallError, ValueError, KeyError) as error:
            raise UserCodeError(f"{subject} {error}", "Misuse") from None


class SandboxedTextEnv:
    """Gives each episode a fresh sandbox, with the user's code and the files (`assets`) that the config names."""

    def __init__(
        self,
        text: TextEnvSpec,
        sandboxes: SandboxClient,
        template: SandboxTemplate,
        code: CodeLocation,
        assets: Sequence[paths.ReferencedPath],
        timeout: float,
    ) -> None:
        self._text = text
        self._sandboxes = sandboxes
        self._template = template
        self._timeout = timeout
        self._config = redaction.resolve_config(text.config)
        code_files: dict[str, Path] = {}
        if code.folder:
            code_files = {str(file.relative_to(code.folder)): file for file in archive.code_files(code.folder)}
        code_archive = io.BytesIO()
        archive.pack(code_files, code_archive)
        self._credentials = [name for name, file in code_files.items() if is_credential(file)]
        asset_archive = io.BytesIO()
        self._base = paths.pack(assets, code.base or Path.cwd(), asset_archive)
        """The directory in the archive of assets that the config's relative paths start from."""
        self._archives = {"code": code_archive.getvalue(), "files": asset_archive.getvalue()}

    @contextlib.asynccontextmanager
    async def instance(self) -> AsyncIterator[SandboxedInstance]:
        """Yields a new instance for one episode."""
        async with self._sandboxes.lease(self._template) as sandbox:
            for name, data in self._archives.items():
                await sandbox.call("put", folder=f"{sandbox.folder}/{name}", data=data)
            instance = SandboxedInstance(sandbox, self._timeout)
            await instance.create(
                name=self._text.class_,
                config=self._config,
                credentials=self._credentials,
                code=f"{sandbox.folder}/code",
                base=f"{sandbox.folder}/files/{self._base}",
            )
            yield instance

    async def close(self) -> None:
        """Does nothing, because each instance ends with its sandbox."""
