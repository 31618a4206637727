"""Resolves a dataset's `path` to its files, on this machine or in any filesystem that fsspec supports."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec

from rljob.envs.dataset import builtin, splits, tables
from rljob.envs.dataset.read_options import ReadOptions
from rljob.envs.rules import CURRENT_RULES
from rljob_api import paths
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


@dataclass(frozen=True)
class DataFile:
    """One local, remote or built-in file of a dataset."""

    name: str
    """The name for messages and task ids, without any password or signature that its URL has."""
    field: str
    """The field of the spec that refers to the file, for messages."""
    location: str
    """The path to open."""
    filesystem: Any = None
    """The fsspec filesystem of a remote file."""

    def rows(self, expected: Collection[str], notice: Callable[[str], None], options: ReadOptions) -> Iterator[Json]:
        """Yields the file's rows. `expected` holds column names that identify a header."""
        if self.location.startswith(builtin.SCHEME):
            yield from builtin.DATASETS[self.location.removeprefix(builtin.SCHEME)]()
            return
        with contextlib.ExitStack() as stack:
            with refusing_io_errors(self.name, self.field, remote=self.filesystem is not None):
                file = self._open(stack)
            yield from tables.read(file, self.name, expected, notice, options)

    def _open(self, stack: contextlib.ExitStack) -> IO[bytes]:
        if self.filesystem is None:
            return stack.enter_context(open(self.location, "rb"))
        # A remote file is downloaded, because it is read more than once, and Parquet is read from its end.
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rljob-data-")), "file")
        self.filesystem.get_file(self.location, str(copy))
        return stack.enter_context(copy.open("rb"))


@dataclass(frozen=True)
class DataFiles:
    """The files that a path refers to, by their use."""

    main: Sequence[DataFile]
    """The files that may be trained on."""
    held_out: Sequence[DataFile] = ()
    """The files of the validation split, or else of the test split."""
    all_files: Sequence[DataFile] = ()
    """Every file that the path matches, including those in neither of the above."""
    is_folder: bool = False

    def require_trainable(self, path: str, field: str) -> None:
        if not self.main:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{field}: all files of {redact_url(path)} are named as held-out data, "
                f"such as {self.held_out[0].name}. "
                "To train on one, name that file in path. To only evaluate, give the environment weight 0.",
            )


class _Listing(NamedTuple):
    """The files that a path matches."""

    files: dict[str, DataFile]
    """For a folder, the keys are paths relative to it."""
    is_folder: bool


def find(
    path: str, subset: str | None, field: str, resolve: Callable[[str, str], Path], rules: int = CURRENT_RULES
) -> DataFiles:
    """Finds the files of `path`, which is a file, a folder or a glob, and sorts them into main and held-out ones.

    A file that is named as test or validation data is among the main ones only if `path` itself is named so too. Under
    edition 1 of the `rules`, so is every match of a glob, and a folder's held-out data if it has nothing else.
    """
    files, is_folder = _list_remote(path, field) if "://" in path else _list_local(path, field, resolve(path, field))
    all_files = list(files.values())
    # The match starts at the first component of the path that contains a wildcard.
    wildcard = re.search(r"[^/]*[*?\[]", path)
    if is_folder:
        by_split = splits.select_files(list(files), subset, redact_url(path), field, rules)
        main = by_split.get("train") or by_split.get("", [])
        path_tail = os.path.basename(path.rstrip("/"))
    elif wildcard and rules > 1 and not path.startswith("http"):
        path_tail = path[wildcard.start() :]
        # All files share the folders above the first wildcard, so those must not decide a file's split.
        files = _by_name_below(path[: wildcard.start()], all_files)
        by_split = splits.group_by_split(list(files), redact_url(path), field)
        main = [name for name in files if name not in (*by_split.get("validation", ()), *by_split.get("test", ()))]
    else:
        return DataFiles(all_files, all_files=all_files)
    held_out = by_split.get("validation") or by_split.get("test", [])
    may_train_on_held_out = rules == 1 or not set(splits.splits_named_in(path_tail)).isdisjoint(splits.HELD_OUT_SPLITS)
    if not main and may_train_on_held_out:
        main = held_out if is_folder else list(files)
        held_out = []
    return DataFiles([files[name] for name in main], [files[name] for name in held_out], all_files, is_folder)


def redact_url(path: str) -> str:
    """Returns a URL without its password, token or query string. A local path is returned unchanged."""
    if "://" not in path:
        return path
    # Remove "user:password@" and "?key=value...".
    path = re.sub(r"(?<=://)[^/@]*:[^/]*@|\?\w[^/]*=.*", "", path)
    # Remove "token@", but only for HTTP: in abfs://CONTAINER@ACCOUNT, the name before the @ is not a token.
    return re.sub(r"(?i)(https?://)[^/?#]*@", r"\1", path)


def hide_credentials_in_paths(settings: Json) -> None:
    """Applies `redact_url` to `path` and `evalPath` in stored settings, in place."""
    for key in ("path", "evalPath"):
        if key in settings:
            settings[key] = redact_url(settings[key])


def _by_name_below(folder: str, files: Sequence[DataFile]) -> dict[str, DataFile]:
    """Returns the files by the part of their names that follows `folder`."""
    without_scheme = folder.rpartition("://")[2]
    prefix = os.path.normpath(os.path.expanduser(without_scheme) or ".").strip("./")
    if not prefix:
        return {file.name: file for file in files}
    return {file.name.partition(f"{prefix}/")[2] or file.name: file for file in files}


def _list_local(path: str, field: str, resolved: Path) -> _Listing:
    expanded = os.path.expanduser(path)
    # The directory that `path` was resolved against. It has no parts if `path` is absolute.
    base = Path(*resolved.parts[: len(resolved.parts) - len(Path(expanded).parts)])
    with refusing_io_errors(os.path.normpath(resolved), field, remote=False):
        matches = paths.expand(base, expanded)
        is_folder = resolved.is_dir()
        if not matches and not is_folder:
            raise FileNotFoundError
    files = {}
    for match in matches:
        if is_folder:
            key = str(match.relative_to(resolved))
            name = os.path.join(path, key)
        else:
            key = str(match)
            name = str(match.relative_to(base)) if base.parts else key
        files[key] = DataFile(name, field, str(match))
    return _Listing(files, is_folder)


def _list_remote(path: str, field: str) -> _Listing:
    if path.startswith(builtin.SCHEME):
        if path.removeprefix(builtin.SCHEME) not in builtin.DATASETS:
            names = ", ".join(builtin.SCHEME + name for name in builtin.DATASETS)
            raise Refusal(Reason.DATA_NOT_FOUND, f"{field}: there is no {path}. The built-in datasets are: {names}.")
        return _Listing({path: DataFile(path, field, path)}, is_folder=False)
    try:
        filesystem, root = fsspec.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise Refusal(Reason.DATA_NOT_FOUND, f"{field}: {redact_url(path)} cannot be opened: {error}") from None
    if path.startswith(("http://", "https://")):
        return _Listing({path: DataFile(redact_url(path), field, root, filesystem)}, is_folder=False)
    with refusing_io_errors(redact_url(path), field, remote=True):
        is_glob = any(wildcard in root for wildcard in "*?[")
        is_folder = not is_glob and filesystem.info(root)["type"] == "directory"
        # Types come from the listing. Asked about a single file, fsspec reports a failed request as an absent file.
        entries = filesystem.find(root, detail=True) if is_folder else filesystem.glob(root, detail=True)
        locations = [location for location, info in entries.items() if info["type"] == "file"]
        if not locations:
            raise FileNotFoundError
    scheme = path.partition("://")[0]
    files = {
        location.removeprefix(root).lstrip("/"): DataFile(f"{scheme}://{location}", field, location, filesystem)
        for location in sorted(locations)
    }
    return _Listing(files, is_folder)


@contextlib.contextmanager
def refusing_io_errors(name: str, field: str, *, remote: bool) -> Iterator[None]:
    """Converts the errors of listing or opening `name` to a `Refusal`."""
    try:
        yield
    except FileNotFoundError:
        other_causes = ", or it is private, or its store cannot be reached" if remote else ""
        raise Refusal(Reason.DATA_NOT_FOUND, f"{field}: there is nothing at {name}{other_causes}.") from None
    except PermissionError:
        raise Refusal(
            Reason.DATA_NOT_FOUND, f"{field}: you may not read {name}. Check the permissions or credentials."
        ) from None
    except Exception as error:  # Each remote filesystem's client has its own exception types.
        if not remote and not isinstance(error, OSError):
            raise
        cause = " ".join(map(redact_url, str(error).split()))
        raise Refusal(Reason.DATA_UNREACHABLE, f"{field}: {name} cannot be read: {cause}", final=False) from None
