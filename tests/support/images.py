"""Builds the root file systems of small container images from this machine's binaries. Each function returns `root`."""

import re
import shutil
import subprocess
from pathlib import Path

from tests.support import agents, needs

PYTHON = Path("/usr/bin/python3")
# Shared libraries that binary wheels expect the system to have.
LIBRARIES = ("libdl.so.2", "libgcc_s.so.1", "libpthread.so.0", "librt.so.1", "libstdc++.so.6", "libutil.so.1")


def busybox(root):
    """Builds an image that has only busybox."""
    executable = shutil.which("busybox")
    if not executable:
        needs.missing("there is no busybox")
    (root / "bin").mkdir(parents=True)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    shutil.copy(executable, root / "bin")
    for name in set(subprocess.check_output([executable, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    return root


def python(root, modules):
    """Builds an image with busybox and Python. `modules` maps the file names of extra modules to their source."""
    library = Path("/usr/lib", PYTHON.resolve().name)
    busybox(root)
    shutil.copytree(library, root / library.relative_to("/"), ignore=shutil.ignore_patterns("config-*", "test"))
    ldd_output = subprocess.check_output(["ldd", PYTHON, *library.glob("lib-dynload/*.so")], text=True)
    files = set(map(Path, re.findall(r"(/\S+) \(0x", ldd_output)))
    libc_folder = next(file.parent for file in files if file.name == "libc.so.6")
    for file in {PYTHON, *files, *(libc_folder / name for name in LIBRARIES)}:
        (root / file.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file.relative_to("/"))
    agents.write(root / library.relative_to("/"), modules)
    return root


def agent(root, scripts):
    """Builds an agent image with mini-swe-agent, the OpenAI and Anthropic clients, and the given Python scripts.

    The image has no interpreter, and relies on the task's image for Python.
    """
    packages = subprocess.check_output([needs.ROOT / "tests/rig/tools", "agent"], text=True).strip()
    shutil.copytree(packages, root / "agent/lib", ignore=shutil.ignore_patterns("bin", "_experimental"))
    preamble = "#!/usr/bin/python3\nimport sys\nsys.path.insert(0, '/agent/lib')\n"
    scripts = scripts | {"mini": "from minisweagent.run.mini import app\napp()\n"}
    for name, source in scripts.items():
        agents.write(root / "agent/bin", {name: preamble + source})
        (root / "agent/bin" / name).chmod(0o755)
    return root
