"""Packs the local files that a manifest refers to into an archive for the cluster, keeping their layout."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from rljob.envs.dataset import named_images
from rljob_api import archive, paths
from rljob_api.credentials import is_credential
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.spec.environments import DataPath

MAX_BYTES = 4 * 2**30
CODE_FIELD = "spec.code.path"


def pack(spec: RLJobSpec, base: Path, into: IO[bytes], credentials_into: IO[bytes] | None = None) -> str | None:
    """Writes an archive of the spec's local files to `into`. Relative paths are resolved from `base`.

    If `credentials_into` is given, any credential files go there instead, as a second archive with the same layout.
    Returns the path of the manifest's folder within the archive, or None if there is nothing to ship. Raises `Refusal`
    if the files are missing or too large, or if a model is a local folder.
    """
    lora = spec.model.lora if spec.model else None
    models = {"spec.model.name": spec.model and spec.model.name, "spec.model.lora.adapter": lora and lora.adapter}
    models |= {f"{model.field}.name": model.settings.name for model in spec.frozen_models}
    for field, name in models.items():
        if (
            isinstance(name, str)
            and paths.is_relative(name)
            and ((base / name).is_dir() or name.startswith((".", "~")))
        ):
            raise Refusal(
                Reason.INVALID_SPEC,
                f"{field}: {name} is a folder on this machine, and models are not shipped. "
                "Use a hub id, or an absolute path on a volume in spec.pod.volumes.",
            )
    assets = list(paths.assets(spec, base))
    sources = [*_code_and_data_files(spec, base), *assets]
    for source in sources:
        if not source.files or not all(os.access(file, os.R_OK) for file in source.files):
            location = os.path.normpath(base / source.path)
            raise Refusal(
                Reason.DATA_NOT_FOUND, f"{source.field}: there is nothing at {location}, or you may not read it."
            )
    if (size := paths.total_size(sources)) > MAX_BYTES:
        raise Refusal(
            Reason.FILES_TOO_LARGE,
            f"The files come to {size / 2**30:.1f} GiB, and at most {MAX_BYTES // 2**30} GiB are shipped. "
            "Put the data on a volume, and give its absolute path.",
        )
    if not sources:
        return None
    if credentials_into is None:
        return paths.pack(sources, base, into)
    credentials = _credential_files(sources, assets)
    if not credentials:
        return paths.pack(sources, base, into)
    paths.pack(sources, base, credentials_into, only=credentials)
    all_files = {file for source in sources for file in source.files}
    return paths.pack(sources, base, into, only=all_files - credentials)


def _credential_files(sources: Sequence[paths.ReferencedPath], assets: Sequence[paths.ReferencedPath]) -> set[Path]:
    """Returns the credential files in the code folder and among `assets`, the files that a `config` refers to.

    Files of datasets and agent tasks never count as credentials, because a task may be about a made-up key.
    """
    candidates: set[Path] = set()
    data_files: set[Path] = set()
    for source in sources:
        if source.field == CODE_FIELD or source in assets:
            candidates.update(source.files)
        else:
            data_files.update(file.resolve() for file in source.files)
    return {file for file in candidates if file.resolve() not in data_files and is_credential(file)}


def _code_and_data_files(spec: RLJobSpec, base: Path) -> Iterator[paths.ReferencedPath]:
    code = spec.code.path if spec.code else None
    if code and _is_shipped(CODE_FIELD, code):
        yield paths.ReferencedPath(CODE_FIELD, code, archive.code_files(base / code))
    for index, environment in enumerate(spec.environments):
        for data in environment.data_paths:
            field = f"spec.environments[{index}].{data.field}"
            if _is_shipped(field, data.path):
                files = _files_of(data, base)
                yield paths.ReferencedPath(field, data.path, files)
                if data.row_format:
                    for image in named_images.find(data.row_format, files):
                        yield paths.ReferencedPath(field, os.path.relpath(image, base), [image])


def _files_of(data: DataPath, base: Path) -> list[Path]:
    """Returns the files to ship for a path. A task's folder is shipped whole, with its hidden files."""
    folders = []
    if data.layout == "folder":
        folders = [base / data.path]
    elif data.layout == "taskFolders":
        folders = paths.task_folders(base, data.path)
    files = [file for folder in folders for file in archive.iter_all_files(folder)]
    return files or paths.expand(base, data.path)


def _is_shipped(field: str, path: str) -> bool:
    """Returns whether a path refers to local files, which only a relative path does. Refuses a path under `~`."""
    if path.startswith("~"):
        raise Refusal(
            Reason.INVALID_SPEC, f"{field}: to have {path} shipped, give it relative to the manifest's folder."
        )
    return paths.is_relative(path)
