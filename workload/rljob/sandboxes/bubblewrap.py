"""Sandboxes for a local run: the same helper, in bubblewrap."""

import asyncio
import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

import rljob_sandbox as helper
from rljob.sandboxes.errors import Fault
from rljob.sandboxes.pool import PooledSandbox, PoolSettings
from rljob_api.errors import Refusal
from rljob_api.quantities import amount
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxState, SandboxTemplate
from rljob_api.spec import EnvironmentSpec, RLJobSpec, Sandboxes
from rljob_api.spec.agents import Reach
from rljob_sandbox import wire

# Of this machine's files a sandbox sees only these, and so no home and no task.
SYSTEM = ("bin", "lib", "lib32", "lib64", "opt", "sbin", "usr")
# What programs need of /etc. The rest may hold credentials, as pip.conf, npmrc and ssl/private do.
ETC = (
    *(
        "alternatives",
        "ld.so.*",
        "ld-musl-*",
        "passwd",
        "group",
        "nsswitch.conf",
        "shells",
        "*-release",
        "debian_version",
    ),
    *("hosts", "host.conf", "resolv.conf", "gai.conf", "services", "protocols"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/java", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
    *("localtime", "timezone", "locale.alias", "mime.types", "magic", "fonts", "terminfo"),
    *("python3*", "perl", "java*", "maven/m2.conf", "maven/logging", "R", "texmf", "ImageMagick-*", "matplotlibrc"),
)
# A folder that holds one of these cannot be hidden, or no program would run.
PROGRAMS = ("/usr/bin", "/usr/lib", "/usr/local/bin", "/usr/local/lib")
NOT_FROM_IMAGE = ("dev", "proc", "sys", "tmp", "rljob", "agent", "tests", "solution", "logs")
DOOR = "/rljob/door"
SEALED = ("--unshare-all", "--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
OPT_IN = "set spec.sandboxes.allowUnisolated"


@functools.cache
def why_not_bubblewrap() -> str | None:
    """With the fix."""
    if not shutil.which("bwrap"):
        return "bubblewrap (bwrap) is not installed. Install it"
    tried = subprocess.run(["bwrap", *SEALED, "--ro-bind", "/", "/", "--proc", "/proc", "true"], capture_output=True)
    said = tried.stderr.decode().strip()
    return f"bubblewrap does not work here ({said}). Run where it may make namespaces" if tried.returncode else None


class BubblewrapProvider:
    def __init__(self, spec: RLJobSpec, base: Path, run_folder: Path | None = None) -> None:
        self._settings, self._base = spec.sandboxes or Sandboxes(), base
        self._private = [base, run_folder] if run_folder else [base]
        self._environments = {each.name: each for each in spec.borrowers}
        self.room, self.demand = self._settings.max, 0
        self.on_change: Callable[[], None] = lambda: None
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._ending: set[asyncio.Task[None]] = set()

    def require_possible(self, shape: SandboxTemplate) -> None:
        environment, lenient = self._environments[shape.environment], self._settings.allow_unisolated
        what, problem = f"Environment {environment.name}", why_not_bubblewrap()
        if problem and environment.agent:
            message = f"{what} needs folders such as {helper.TESTS} of its own, and {problem}."
            raise Refusal(Reason.NO_SANDBOX, message)
        if problem and not lenient:
            message = f"{what} runs the model's code, and {problem}, or for no isolation at all {OPT_IN}."
            raise Refusal(Reason.NO_SANDBOX, message)
        if _online(environment) and not lenient:
            message = f"{what} has egress. Locally that is this machine's whole network, in every phase. For that, "
            raise Refusal(Reason.NOT_ISOLATED, f"{message}{OPT_IN}.")
        if self._files_of(shape.image) != Path("/") and problem:
            raise Refusal(Reason.NO_SANDBOX, f"{what} needs the image {shape.image}, and {problem}.")
        if environment.agent and (image := environment.agent.image) and not (self._files_of(image) / "agent").is_dir():
            raise Refusal(
                Reason.NO_SANDBOX, f"There is no folder agent in {self._files_of(image)}, which stands for {image}."
            )

    async def open(self) -> None:
        parent = tempfile.gettempdir()  # A socket's path may have only 107 bytes.
        self._scratch = Path(tempfile.mkdtemp(prefix="rljob-box-", dir=parent if len(parent) < 60 else "/tmp"))
        install = [sys.executable, "-P", "-m", helper.__name__, "install", str(self._scratch / "helper")]
        await asyncio.to_thread(subprocess.run, install, check=True)
        self._starting = asyncio.Semaphore(os.cpu_count() or 1)

    async def close(self) -> None:
        for name in list(self._processes):
            self._end(name)
        await asyncio.gather(*self._ending)
        await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)

    async def start(self, box: PooledSandbox) -> wire.Address:
        async with self._starting:
            (door := (home := self._scratch / box.name) / "door").mkdir(parents=True)
            try:
                command = await asyncio.to_thread(self._command, box, home)
                with open(home / "log", "wb") as log:  # noqa: ASYNC230 (it is only handed on)
                    self._processes[box.name] = process = await asyncio.create_subprocess_exec(
                        *command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={}, start_new_session=True
                    )
            except OSError as error:
                raise Fault(Reason.SANDBOX_CANNOT_START, str(error)) from None
            while process.returncode is None:
                with contextlib.suppress(OSError):
                    (await wire.dial(str(door / "socket"), box.name, box.token)).close()
                    return str(door / "socket")
                await asyncio.sleep(0.01)
        raise Fault(Reason.SANDBOX_CANNOT_START, (home / "log").read_text(errors="replace")[-400:].strip())

    async def confine(self, box: PooledSandbox, egress: Reach) -> None:
        """Here a sandbox has the network in every phase, or in none."""

    async def ending(self, box: PooledSandbox) -> SandboxState:
        code = await self._processes[box.name].wait()
        return SandboxState(ended="own" if code else "lost", message=f"ended with code {code}")

    def end(self, box: PooledSandbox) -> None:
        self._end(box.name)

    def obstacle(self) -> SandboxState | None:
        return None

    def _end(self, name: str) -> None:
        async def tidy() -> None:
            if process:
                await process.wait()
            await asyncio.to_thread(shutil.rmtree, self._scratch / name, ignore_errors=True)

        if (process := self._processes.pop(name, None)) and process.returncode is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                first = psutil.Process(process.pid)
                for each in (*(first.children(recursive=True) if why_not_bubblewrap() else ()), first):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
        self._ending.add(task := asyncio.create_task(tidy()))
        task.add_done_callback(self._ending.discard)

    def _files_of(self, image: str | None) -> Path:
        named = self._settings.local_images
        if image is None:
            return Path("/")
        if (folder := named.get(image, named.get("*"))) is None:
            raise Refusal(
                Reason.NO_SANDBOX,
                f"A local run cannot pull the image {image}. In spec.sandboxes.localImages, name a folder with its "
                "unpacked files, or / to use this machine's in their place.",
            )
        if not (path := self._base / os.path.expanduser(folder)).is_dir():
            raise Refusal(Reason.NO_SANDBOX, f"spec.sandboxes.localImages: there is no folder {path}.")
        return path.resolve()

    def _command(self, box: PooledSandbox, home: Path) -> list[str]:
        environment = self._environments[box.shape.environment]
        settings = environment.sandbox
        assert settings
        memory, serve = (
            int(amount(box.shape.limits(settings)["memory"])),
            ("serve", box.name, wire.digest_of(box.token)),
        )
        if why_not_bubblewrap():
            (home / "work").mkdir()
            box.terms = PoolSettings(memory=memory, any_port=True, folder=str(home / "work"))
            return helper.command(*serve, str(home / "door/socket"), home=str(self._scratch / "helper"))
        box.terms = PoolSettings(memory=memory, any_port=_online(environment))
        user = str(settings.run_as_user)
        options = [*SEALED, *["--share-net"] * _online(environment), "--unshare-user", "--uid", user, "--gid", user]
        options += ["--size", str(memory), "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
        options += [part for path in ("/tmp", *helper.WRITABLE) for part in ("--dir", path)]
        options += ["--ro-bind", str(self._scratch / "helper"), helper.HELPER, "--bind", str(home / "door"), DOOR]
        options += _image(self._files_of(box.shape.image), box.shape.folder, home, self._private)
        if environment.agent and environment.agent.image:
            options += ["--ro-bind", str(self._files_of(environment.agent.image) / "agent"), helper.AGENT]
        return [shutil.which("bwrap") or "bwrap", *options, *helper.command(*serve, f"{DOOR}/socket")]


def _online(environment: EnvironmentSpec) -> bool:
    return bool(environment.agent and environment.agent.sandbox.egress.kinds)


def _image(root: Path, folder: str | None, home: Path, private: Sequence[Path]) -> Iterator[str]:
    """Read-only, but for a copy of the working folder."""
    is_host = root == Path("/")
    for name in SYSTEM if is_host else sorted(set(os.listdir(root)) - set(NOT_FROM_IMAGE)):
        if (root / name).is_symlink():
            yield from ("--symlink", os.readlink(root / name), f"/{name}")
        elif (root / name).exists():
            yield from ("--ro-bind", str(root / name), f"/{name}")
    hidden = []
    if is_host:
        settings = [path for pattern in ETC for path in sorted(Path("/etc").glob(pattern)) if path.exists()]
        yield from (part for path in settings for part in ("--ro-bind", str(path), str(path)))
        hidden = _to_hide(private, [*(root / name for name in SYSTEM), *settings])
        yield from _hiding(hidden)
    if folder and folder != "/":
        source = (root / folder.lstrip("/")).resolve()
        if not is_host and source.is_dir() and source.is_relative_to(root):
            yield from ("--bind", str(shutil.copytree(source, home / "work", symlinks=True)), folder)
        else:
            yield from ("--dir", folder)
    yield from (part for path in hidden for part in ("--remount-ro", str(path)))


def _pythons() -> set[Path]:
    """The Python installation in use, and its virtual environment."""
    return {Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}


def _to_hide(private: Sequence[Path], bound: Sequence[Path]) -> list[Path]:
    """The private folders that a sandbox would see through a bound path."""
    return [
        folder
        for folder in sorted({path.resolve() for path in private} - _pythons())
        if folder.is_dir()
        and any(folder.is_relative_to(path) for path in bound)
        and not any(Path(path).is_relative_to(folder) for path in PROGRAMS)
    ]


def _hiding(hidden: Sequence[Path]) -> Iterator[str]:
    """Covers each folder with an empty one, in which only a Python installation shows. Outer folders come first."""
    shown = [python for python in _pythons() if any(python.is_relative_to(folder) for folder in hidden)]
    for path in sorted([*hidden, *shown]):
        yield from ("--ro-bind", str(path), str(path)) if path in shown else ("--tmpfs", str(path))
