"""From a data set's `path` to its files, here or in any store that fsspec knows."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec

from rljob.envs.datasets import builtin, splits, tables
from rljob_api import paths
from rljob_api.base import Json
from rljob_api.errors import Refusal


@dataclass(frozen=True)
class Source:
    name: str
    """For people: with no password or signature that its address may have."""
    field: str
    location: str
    store: Any = None

    def rows(self, expected: Collection[str], notice: Callable[[str], None]) -> Iterator[Json]:
        if self.location.startswith(builtin.SCHEME):
            yield from builtin.DATASETS[self.location.removeprefix(builtin.SCHEME)]()
            return
        with contextlib.ExitStack() as stack:
            with _explained(self.name, self.field, remote=self.store is not None):
                file = self._open(stack)
            yield from tables.read(file, self.name, expected, notice)

    def _open(self, stack: contextlib.ExitStack) -> IO[bytes]:
        if self.store is None:
            return stack.enter_context(open(self.location, "rb"))
        # It is read more than once, and Parquet is read from its end.
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rljob-data-")), "file")
        self.store.get_file(self.location, str(copy))
        return stack.enter_context(copy.open("rb"))


@dataclass(frozen=True)
class Found:
    main: Sequence[Source]
    held_out: Sequence[Source] = ()
    """A folder's validation split, or else its test split."""


def find(path: str, subset: str | None, field: str, resolve: Callable[[str, str], Path]) -> Found:
    sources, is_folder = _remote(path, field) if "://" in path else _local(path, field, resolve(path, field))
    if not is_folder:
        if subset:
            raise Refusal(
                "InvalidSpec", f"{field}: subset applies only to a folder or a hub data set, and not to {shown(path)}."
            )
        return Found(list(sources.values()))
    by_split = splits.choose(list(sources), subset, shown(path), field)
    held_out = [sources[name] for name in by_split.get("validation") or by_split.get("test", [])]
    main = [sources[name] for name in by_split.get("train") or by_split.get("", [])]
    return Found(main, held_out) if main else Found(held_out)


def shown(path: str) -> str:
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@|\?\w[^/]*=.*", "", path) if "://" in path else path


def _local(path: str, field: str, resolved: Path) -> tuple[dict[str, Source], bool]:
    expanded = os.path.expanduser(path)
    base = Path(*resolved.parts[: len(resolved.parts) - len(Path(expanded).parts)])
    with _explained(os.path.normpath(resolved), field, remote=False):
        files, is_folder = paths.expand(base, expanded), resolved.is_dir()
        if not files and not is_folder:
            raise FileNotFoundError
    if is_folder:
        names = {str(file.relative_to(resolved)): file for file in files}
        return {name: Source(os.path.join(path, name), field, str(file)) for name, file in names.items()}, True
    return {
        str(file): Source(str(file.relative_to(base)) if base.parts else str(file), field, str(file)) for file in files
    }, False


def _remote(path: str, field: str) -> tuple[dict[str, Source], bool]:
    if path.startswith(builtin.SCHEME):
        if path.removeprefix(builtin.SCHEME) not in builtin.DATASETS:
            known = ", ".join(builtin.SCHEME + name for name in builtin.DATASETS)
            raise Refusal("DataNotFound", f"{field}: there is no {path}. The built-in data sets are: {known}.")
        return {path: Source(path, field, path)}, False
    try:
        store, root = fsspec.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise Refusal("DataNotFound", f"{field}: {shown(path)} cannot be opened: {error}") from None
    if path.startswith(("http://", "https://")):
        return {path: Source(shown(path), field, root, store)}, False
    with _explained(shown(path), field, remote=True):
        is_glob = any(mark in root for mark in "*?[")
        is_folder = not is_glob and store.info(root)["type"] == "directory"
        files = store.find(root) if is_folder else [name for name in store.glob(root) if store.isfile(name)]
        if not files:
            raise FileNotFoundError
    scheme = path.partition("://")[0]
    return {
        name.removeprefix(root).lstrip("/"): Source(f"{scheme}://{name}", field, name, store) for name in sorted(files)
    }, is_folder


@contextlib.contextmanager
def _explained(name: str, field: str, remote: bool) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        private = ", or it is private, or its store cannot be reached" * remote
        raise Refusal("DataNotFound", f"{field}: there is nothing at {name}{private}.") from None
    except PermissionError:
        raise Refusal(
            "DataNotFound", f"{field}: you may not read {name}. Check the permissions or credentials."
        ) from None
    except Exception as error:  # Each store's client has errors of its own.
        if not remote and not isinstance(error, OSError):
            raise
        cause = " ".join(map(shown, str(error).split()))
        raise Refusal("DataUnreachable", f"{field}: {name} cannot be read: {cause}", final=False) from None
