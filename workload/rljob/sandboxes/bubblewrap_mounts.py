"""Builds the bubblewrap arguments that give a local sandbox its file system."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

# The top-level folders of the host that a sandbox sees. Home folders, and the tasks in them, stay out of its reach.
HOST_FOLDERS = ("bin", "lib", "lib32", "lib64", "opt", "sbin", "usr")
# The parts of /etc that programs need. The rest may hold credentials, as pip.conf, npmrc and ssl/private do.
ETC_PATTERNS = (
    # The system and its users.
    *("alternatives", "ld.so.*", "ld-musl-*", "passwd", "group", "nsswitch.conf", "shells"),
    *("*-release", "debian_version"),
    # Networking.
    *("hosts", "host.conf", "resolv.conf", "gai.conf", "services", "protocols"),
    # Certificates.
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/java", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
    # Locale, file types, fonts and terminals.
    *("localtime", "timezone", "locale.alias", "mime.types", "magic", "fonts", "terminfo"),
    # Languages and tools.
    *("python3*", "perl", "java*", "maven/m2.conf", "maven/logging", "R", "texmf", "ImageMagick-*", "matplotlibrc"),
)
# A folder that contains one of these cannot be hidden, or no program would run.
ESSENTIAL_FOLDERS = ("/usr/bin", "/usr/lib", "/usr/local/bin", "/usr/local/lib")
# The top-level folders that a sandbox provides itself, and never takes from an image.
RESERVED_FOLDERS = ("dev", "proc", "sys", "tmp", "rljob", "agent", "tests", "solution", "logs")


def mount_arguments(root: Path, workdir: str | None, scratch: Path, private: Sequence[Path]) -> Iterator[str]:
    """Yields the arguments that mount an image's files read-only, except for a writable working directory.

    Args:
        root: The folder with the unpacked image, or / to use the host's files.
        workdir: The working directory inside the sandbox. If an unpacked image has it, the sandbox gets a copy.
        scratch: The sandbox's temporary folder on the host, which receives that copy.
        private: Folders of the host to hide from the sandbox. The running Python installation stays visible, and so
            does a folder that contains one of `ESSENTIAL_FOLDERS`.
    """
    is_host = root == Path("/")
    names = HOST_FOLDERS if is_host else sorted(set(os.listdir(root)) - set(RESERVED_FOLDERS))
    for name in names:
        if (root / name).is_symlink():
            yield from ("--symlink", os.readlink(root / name), f"/{name}")
        elif (root / name).exists():
            yield from ("--ro-bind", str(root / name), f"/{name}")
    hidden = []
    if is_host:
        etc_paths = [path for pattern in ETC_PATTERNS for path in sorted(Path("/etc").glob(pattern)) if path.exists()]
        for path in etc_paths:
            yield from ("--ro-bind", str(path), str(path))
        mounted = [root / name for name in HOST_FOLDERS] + etc_paths
        hidden = _folders_to_hide(private, mounted)
        yield from _hide_arguments(hidden)
    if workdir and workdir != "/":
        source = (root / workdir.lstrip("/")).resolve()
        if not is_host and source.is_dir() and source.is_relative_to(root):
            copy = shutil.copytree(source, scratch / "work", symlinks=True)
            yield from ("--bind", str(copy), workdir)
        else:
            yield from ("--dir", workdir)
    for path in hidden:
        yield from ("--remount-ro", str(path))


def _python_prefixes() -> set[Path]:
    """Returns the folders of the running Python installation and of its virtual environment."""
    return {Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}


def _folders_to_hide(private: Sequence[Path], mounted: Sequence[Path]) -> list[Path]:
    """Returns the private folders that lie inside a mounted path, except those that programs need."""
    return [
        folder
        for folder in sorted({path.resolve() for path in private} - _python_prefixes())
        if folder.is_dir()
        and any(folder.is_relative_to(path) for path in mounted)
        and not any(Path(path).is_relative_to(folder) for path in ESSENTIAL_FOLDERS)
    ]


def _hide_arguments(hidden: Sequence[Path]) -> Iterator[str]:
    """Yields the arguments that cover each folder with an empty tmpfs, and mount any Python installation in it again.

    The paths are sorted so that outer folders are mounted first.
    """
    pythons = [python for python in _python_prefixes() if any(python.is_relative_to(folder) for folder in hidden)]
    for path in sorted([*hidden, *pythons]):
        if path in pythons:
            yield from ("--ro-bind", str(path), str(path))
        else:
            yield from ("--tmpfs", str(path))
