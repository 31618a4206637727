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

from rljob.envs.dataset import builtin, splits, tables
from rljob.envs.dataset.options import RULES, ReadOptions
from rljob_api import paths
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


@dataclass(frozen=True)
class DataFile:
    name: str
    """For people: with no password or signature that its address may have."""
    field: str
    location: str
    store: Any = None

    def rows(self, expected: Collection[str], notice: Callable[[str], None], options: ReadOptions) -> Iterator[Json]:
        if self.location.startswith(builtin.SCHEME):
            yield from builtin.DATASETS[self.location.removeprefix(builtin.SCHEME)]()
            return
        with contextlib.ExitStack() as stack:
            with _explained(self.name, self.field, remote=self.store is not None):
                file = self._open(stack)
            yield from tables.read(file, self.name, expected, notice, options)

    def _open(self, stack: contextlib.ExitStack) -> IO[bytes]:
        if self.store is None:
            return stack.enter_context(open(self.location, "rb"))
        # It is read more than once, and Parquet is read from its end.
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rljob-data-")), "file")
        self.store.get_file(self.location, str(copy))
        return stack.enter_context(copy.open("rb"))


@dataclass(frozen=True)
class DataFiles:
    main: Sequence[DataFile]
    held_out: Sequence[DataFile] = ()
    """The validation split, or else the test split."""
    everything: Sequence[DataFile] = ()
    is_folder: bool = False

    def require_trainable(self, path: str, field: str) -> None:
        if not self.main:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{field}: all files of {shown(path)} are named as held-out data, such as {self.held_out[0].name}. "
                "To train on one, name that file in path. To only evaluate, give the environment weight 0.",
            )


def find(
    path: str, subset: str | None, field: str, resolve: Callable[[str, str], Path], rules: int = RULES
) -> DataFiles:
    """A file whose name says test or validation is among the main ones only if `path` itself says so."""
    sources, is_folder = _remote(path, field) if "://" in path else _local(path, field, resolve(path, field))
    everything = list(sources.values())
    if is_folder:
        by_split = splits.choose(list(sources), subset, shown(path), field, rules)
        main = by_split.get("train") or by_split.get("", [])
        naming = os.path.basename(path.rstrip("/"))
    elif (wildcard := re.search(r"[^/]*[*?\[]", path)) and rules > 1 and not path.startswith("http"):
        naming = path[wildcard.start() :]
        # The folders above the first wildcard say nothing about one file against another.
        above = os.path.normpath(os.path.expanduser(path[: wildcard.start()].rpartition("://")[2]) or ".").strip("./")
        sources = {
            source.name.partition(f"{above}/" if above else "\0")[2] or source.name: source for source in everything
        }
        by_split = splits.by_split(list(sources), shown(path), field)
        main = [name for name in sources if name not in (*by_split.get("validation", ()), *by_split.get("test", ()))]
    else:
        return DataFiles(everything, everything=everything)
    held_out = by_split.get("validation") or by_split.get("test", [])
    is_named = rules == 1 or set(splits.splits_in(naming)) & set(splits.HELD_OUT)
    if not main and is_named:
        main, held_out = held_out if is_folder else list(sources), []
    return DataFiles([sources[name] for name in main], [sources[name] for name in held_out], everything, is_folder)


def shown(path: str) -> str:
    """The address without its password, token or query. In abfs://CONTAINER@ACCOUNT, a lone name is no token."""
    if "://" not in path:
        return path
    path = re.sub(r"(?<=://)[^/@]*:[^/]*@|\?\w[^/]*=.*", "", path)
    return re.sub(r"(?i)(https?://)[^/?#]*@", r"\1", path)


def _local(path: str, field: str, resolved: Path) -> tuple[dict[str, DataFile], bool]:
    expanded = os.path.expanduser(path)
    base = Path(*resolved.parts[: len(resolved.parts) - len(Path(expanded).parts)])
    with _explained(os.path.normpath(resolved), field, remote=False):
        files, is_folder = paths.expand(base, expanded), resolved.is_dir()
        if not files and not is_folder:
            raise FileNotFoundError
    if is_folder:
        names = {str(file.relative_to(resolved)): file for file in files}
        return {name: DataFile(os.path.join(path, name), field, str(file)) for name, file in names.items()}, True
    return {
        str(file): DataFile(str(file.relative_to(base)) if base.parts else str(file), field, str(file))
        for file in files
    }, False


def _remote(path: str, field: str) -> tuple[dict[str, DataFile], bool]:
    if path.startswith(builtin.SCHEME):
        if path.removeprefix(builtin.SCHEME) not in builtin.DATASETS:
            known = ", ".join(builtin.SCHEME + name for name in builtin.DATASETS)
            raise Refusal(Reason.DATA_NOT_FOUND, f"{field}: there is no {path}. The built-in data sets are: {known}.")
        return {path: DataFile(path, field, path)}, False
    try:
        store, root = fsspec.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise Refusal(Reason.DATA_NOT_FOUND, f"{field}: {shown(path)} cannot be opened: {error}") from None
    if path.startswith(("http://", "https://")):
        return {path: DataFile(shown(path), field, root, store)}, False
    with _explained(shown(path), field, remote=True):
        is_glob = any(mark in root for mark in "*?[")
        is_folder = not is_glob and store.info(root)["type"] == "directory"
        # From the listing alone: asked about one file, a store takes a failed request for an absent file.
        listed = store.find(root, detail=True) if is_folder else store.glob(root, detail=True)
        files = [name for name, info in listed.items() if info["type"] == "file"]
        if not files:
            raise FileNotFoundError
    scheme = path.partition("://")[0]
    return {
        name.removeprefix(root).lstrip("/"): DataFile(f"{scheme}://{name}", field, name, store)
        for name in sorted(files)
    }, is_folder


@contextlib.contextmanager
def _explained(name: str, field: str, remote: bool) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        private = ", or it is private, or its store cannot be reached" * remote
        raise Refusal(Reason.DATA_NOT_FOUND, f"{field}: there is nothing at {name}{private}.") from None
    except PermissionError:
        raise Refusal(
            Reason.DATA_NOT_FOUND, f"{field}: you may not read {name}. Check the permissions or credentials."
        ) from None
    except Exception as error:  # Each store's client has errors of its own.
        if not remote and not isinstance(error, OSError):
            raise
        cause = " ".join(map(shown, str(error).split()))
        raise Refusal(Reason.DATA_UNREACHABLE, f"{field}: {name} cannot be read: {cause}", final=False) from None


def hide_credentials_in_paths(settings: Json) -> None:
    """Replaces `path` and `evalPath` in stored settings by the form that may be shown."""
    for key in ("path", "evalPath"):
        if key in settings:
            settings[key] = shown(settings[key])
