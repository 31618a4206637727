"""`code.requirements`. They go into a folder of their own, so the trainer and the engines never see them."""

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

# The pins travel in a termination message, beside the rest of what the preflight resolved.
MAX_PIN_BYTES = 2000


def resolve(wanted: Sequence[str], home: CodeLocation) -> list[str]:
    """What must be added to the installed packages: each as name==version, or as a shipped wheel's file name."""
    wheels = _wheels(wanted, home)
    names = Counter(name.partition("-")[0] for name in wheels)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        # A shipped wheel must win over whatever the index has under its name.
        for name, path in wheels.items():
            if names[project := name.partition("-")[0]] == 1:
                print(f"{project} @ {path.resolve().as_uri()}", file=constraints, flush=True)
        links = [f"--find-links={folder}" for folder in {path.parent for path in wheels.values()}]
        asked = [str(wheels.get(Path(each).name, each)) for each in wanted]
        done = _pip("--dry-run", "--report=-", f"--constraint={constraints.name}", *links, *asked)
    if done.returncode:
        offline = "connection broken" in done.stderr
        raise Refusal(
            Reason.INVALID_REQUIREMENTS, f"spec.code.requirements cannot be met: {_cause(done)}", final=not offline
        )

    pins = []
    for package in json.loads(done.stdout)["install"]:
        url, about = package["download_info"]["url"], package["metadata"]
        file = unquote(url.rpartition("/")[2])
        pins.append(file if url.startswith("file:") and file in wheels else f"{about['name']}=={about['version']}")
    if len(json.dumps(pins)) > MAX_PIN_BYTES:
        raise Refusal(
            Reason.INVALID_REQUIREMENTS,
            f"spec.code.requirements come to {len(pins)} new packages. Put them in an image.",
        )
    return sorted(pins)


def install(pins: Sequence[str], wanted: Sequence[str], home: CodeLocation, target: Path) -> None:
    wheels = _wheels(wanted, home)
    done = _pip("--no-deps", f"--target={target}", *(str(wheels.get(pin, pin)) for pin in pins))
    if done.returncode:
        raise Failure(
            Reason.INSTALL_FAILED, f"spec.code.requirements could not be installed: {_cause(done)}", final=False
        )


@functools.cache
def install_in_this_process(pins: tuple[str, ...], wanted: tuple[str, ...], home: CodeLocation) -> Path:
    """Installs them once, and for the life of the process, since an extension module cannot be imported again."""
    for pin in pins:
        name = pin.partition("-")[0] if pin.endswith(".whl") else pin.partition("==")[0]
        if other := next(iter(metadata.distributions(name=name)), None):
            raise Refusal(
                Reason.NOT_IN_PROCESS,
                f"spec.code.requirements need {pin}, and one process cannot have that beside {name} {other.version}. "
                "Install it, or run without --in-process.",
            )
    target = tempfile.mkdtemp(prefix="rljob-packages-")
    atexit.register(shutil.rmtree, target, ignore_errors=True)
    install(pins, wanted, home, Path(target))
    return Path(target)


def _wheels(wanted: Sequence[str], home: CodeLocation) -> dict[str, Path]:
    """Those in the code's folder, and those named by a path from there or from the manifest."""
    wheels = {path.name: path for path in home.folder.rglob("*.whl")} if home.folder else {}
    for each in wanted:
        if each.endswith(".whl"):
            if home.base and (home.base / each).is_file():
                wheels[Path(each).name] = home.base / each
            elif Path(each).name not in wheels:
                raise Refusal(
                    Reason.INVALID_REQUIREMENTS,
                    f"spec.code.requirements: {each} is neither beside the manifest nor in the code.",
                )
        elif "/" in each or each.startswith(".") or each.endswith(".txt"):
            raise Refusal(
                Reason.INVALID_REQUIREMENTS, f"spec.code.requirements: {each} is neither a package's name nor a wheel."
            )
    return wheels


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    return subprocess.run([*command, "--retries=2", *arguments], capture_output=True, text=True, check=False)


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    if "connection broken" in done.stderr:
        return "pip cannot reach its index. Ship wheels with the code, or set PIP_INDEX_URL."
    lines = done.stderr.strip().splitlines()
    errors = [line[6:].strip() for line in lines if line.upper().startswith("ERROR:") and "Ignored the" not in line]
    return " ".join(line.partition(" (from versions")[0].rstrip(".") + "." for line in errors[:2] or lines[-1:])
