"""Resolves and installs `code.requirements` with pip.

The packages go into a separate folder, which a process adds to `sys.path` only to run the user's code. The installed
packages, on which the trainer and the engines depend, are left unchanged.
"""

import atexit
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote

from rljob.usercode.base import CodeLocation
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason

# The pins must fit in the preflight pod's termination message, together with everything else that it resolved.
MAX_PIN_BYTES = 2000


def resolve(requested: Sequence[str], location: CodeLocation) -> list[str]:
    """Returns the packages to add to the installed ones, as name==version or a shipped wheel's file name."""
    wheels = _shipped_wheels(requested, location)
    wheels_per_project = Counter(file_name.partition("-")[0] for file_name in wheels)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        # A shipped wheel must take precedence over a package of the same name in the index.
        for file_name, path in wheels.items():
            project = file_name.partition("-")[0]
            if wheels_per_project[project] == 1:
                print(f"{project} @ {path.resolve().as_uri()}", file=constraints, flush=True)
        links = [f"--find-links={folder}" for folder in {path.parent for path in wheels.values()}]
        specifiers = [str(wheels.get(Path(requirement).name, requirement)) for requirement in requested]
        result = _pip_install("--dry-run", "--report=-", f"--constraint={constraints.name}", *links, *specifiers)
    if result.returncode:
        is_offline = "connection broken" in result.stderr
        raise Refusal(
            Reason.INVALID_REQUIREMENTS,
            f"spec.code.requirements cannot be met: {_failure_summary(result)}",
            final=not is_offline,
        )

    pins = []
    for package in json.loads(result.stdout)["install"]:
        url = package["download_info"]["url"]
        file_name = unquote(url.rpartition("/")[2])
        if url.startswith("file:") and file_name in wheels:
            pins.append(file_name)
        else:
            pins.append(f"{package['metadata']['name']}=={package['metadata']['version']}")
    if len(json.dumps(pins)) > MAX_PIN_BYTES:
        raise Refusal(
            Reason.INVALID_REQUIREMENTS,
            f"spec.code.requirements resolve to {len(pins)} new packages, which is too many. Put them in an image.",
        )
    return sorted(pins)


def install(pins: Sequence[str], requested: Sequence[str], location: CodeLocation, target: Path) -> None:
    """Installs exactly the packages in `pins` into the folder `target`."""
    wheels = _shipped_wheels(requested, location)
    result = _pip_install("--no-deps", f"--target={target}", *(str(wheels.get(pin, pin)) for pin in pins))
    if result.returncode:
        raise Failure(
            Reason.INSTALL_FAILED,
            f"spec.code.requirements could not be installed: {_failure_summary(result)}",
            final=False,
        )


@functools.cache
def install_in_this_process(pins: tuple[str, ...], requested: tuple[str, ...], location: CodeLocation) -> Path:
    """Installs the packages for an in-process job, and returns their folder.

    They are installed once and kept until the process exits, because an extension module cannot be imported twice.
    """
    for pin in pins:
        name = pin.partition("-")[0] if pin.endswith(".whl") else pin.partition("==")[0]
        if installed := next(iter(metadata.distributions(name=name)), None):
            raise Refusal(
                Reason.NOT_IN_PROCESS,
                f"spec.code.requirements need {pin}, which conflicts with the installed {name} {installed.version}. "
                "Install it, or run without --in-process.",
            )
    target = tempfile.mkdtemp(prefix="rljob-packages-")
    atexit.register(shutil.rmtree, target, ignore_errors=True)
    install(pins, requested, location, Path(target))
    return Path(target)


def _shipped_wheels(requested: Sequence[str], location: CodeLocation) -> dict[str, Path]:
    """Returns the user's wheels by file name: those in the code folder, and those named relative to the manifest.

    Raises `Refusal` if a requirement is a wheel that does not exist, or any other kind of path.
    """
    wheels = {path.name: path for path in location.folder.rglob("*.whl")} if location.folder else {}
    for requirement in requested:
        if requirement.endswith(".whl"):
            if location.base and (location.base / requirement).is_file():
                wheels[Path(requirement).name] = location.base / requirement
            elif Path(requirement).name not in wheels:
                raise Refusal(
                    Reason.INVALID_REQUIREMENTS,
                    f"spec.code.requirements: {requirement} is neither beside the manifest nor in the code.",
                )
        elif "/" in requirement or requirement.startswith(".") or requirement.endswith(".txt"):
            raise Refusal(
                Reason.INVALID_REQUIREMENTS,
                f"spec.code.requirements: {requirement} is neither a package's name nor a wheel.",
            )
    return wheels


def _pip_install(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    return subprocess.run([*command, "--retries=2", *arguments], capture_output=True, text=True, check=False)


def _failure_summary(result: subprocess.CompletedProcess[str]) -> str:
    """Returns why pip failed: its first two errors without their lists of versions, or else its last line."""
    if "connection broken" in result.stderr:
        return "pip cannot reach its index. Ship wheels with the code, or set PIP_INDEX_URL."
    lines = result.stderr.strip().splitlines()
    errors = [
        line[len("ERROR:") :].strip()
        for line in lines
        if line.upper().startswith("ERROR:") and "Ignored the" not in line
    ]
    return " ".join(line.partition(" (from versions")[0].rstrip(".") + "." for line in errors[:2] or lines[-1:])
