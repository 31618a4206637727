"""Finds and fingerprints the files that a run reads besides its datasets.

These are its code, any file or folder whose path appears in a `config` field, and the model's files.
`input_changes` compares the fingerprints when the run resumes.
"""

import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from rljob.runs.spec_diff import environment_field
from rljob.storage.full_record import FileKey, InputFiles
from rljob_api import archive, paths
from rljob_api.credentials import is_credential
from rljob_api.spec import EnvironmentSpec, RLJobSpec
from rljob_api.spec_secrets import without_secrets

CODE_PART = "spec.code"
MODEL_PART = "spec.model"
ADAPTER_PART = "spec.model.lora.adapter"
# A file up to this size is hashed whole. Of a larger one, only the size, both ends and evenly spaced blocks are hashed.
MAX_WHOLE_FILE_BYTES = 64 * 2**20
END_BYTES = 2**20
SAMPLED_BLOCKS = 256
BLOCK_BYTES = 16 * 2**10
# A folder with more files gets a single digest of their names and sizes, as listing them would bloat every checkpoint.
MAX_LISTED_FILES = 1000
# A folder with more files takes too long to walk, and gets TOO_MANY_FILES in place of a digest.
MAX_WALKED_FILES = 100_000
TOO_MANY_FILES = "too many files"

_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/run", "/var/run")
_TOKENIZER_FILE = re.compile(
    r"(tokenizer.*|special_tokens_map|added_tokens|vocab|chat_template|generation_config)\.json"
    r"|(vocab|merges)\.txt|.*\.(model|tiktoken|jinja|py)"
)
_WEIGHTS_FILE = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_LOG_OR_TEMPORARY_FILE = re.compile(
    r"(^|/)(logs?|wandb|mlruns)/|\.(log(\.\d+)?|pid|tmp|bak|orig|swp|pyc)$|~$|\.tfevents\."
    r"|(^|/)(nohup|slurm-[^/]*)\.(out|err)$"
)
# At the top of the code folder, train.out is more often redirected shell output than a test's expected output.
_DOCUMENT_FILE = re.compile(r"\.(md|rst|ipynb|html|pdf|docx|sh)$|^[^/]*\.(out|err)$")
_PROJECT_FILE = re.compile(r"(readme|notes?|todo|changelog|license|makefile|dockerfile)\b", re.IGNORECASE)
_MANIFEST_CONTENT = re.compile(rb"""apiVersion["']?\s*:\s*["']?rljob\.dev/""")
# Matches a file that marks the folder of a run or a sweep. The first group is that folder.
_RUN_MARKER_FILE = re.compile(r"(.*/)(attempts/\d+|sweep\.json)")


def fingerprint(
    spec: RLJobSpec, base: Path, code: Path | None, model: Path | None = None, paused: Collection[str] = ()
) -> InputFiles:
    """Returns the fingerprints of a job's input files.

    Args:
        base: The folder that the spec's relative paths start from.
        code: The folder of spec.code.
        model: The model's folder, or None if a commit on the hub pins its files.
        paused: The environments that have weight 0 but were trained on earlier. Their files are fingerprinted. Any
            other environment of weight 0 is a benchmark, whose files are left out unless spec.mode is evaluate.
    """
    stored_spec = without_secrets(spec.to_json())
    files_by_part = {f"spec.{part}": _config_files(stored_spec.get(part), base) for part in ("algorithm", "network")}
    benchmark_files: list[Path] = []
    for environment, settings in zip(spec.environments, stored_spec["environments"], strict=True):
        files = _config_files(settings, base)
        if environment.weight or environment.name in paused or spec.mode == "evaluate":
            files_by_part[environment_field(environment.name)] = files
        else:
            benchmark_files += files.values()
    exempt: set[FileKey] = set()
    if code:
        data_files = [file for environment in spec.environments for file in _data_files(environment, base)]
        code_files = {file.relative_to(code).as_posix(): file for file in archive.code_files(code)}
        excluded = {file.resolve() for file in (*data_files, *benchmark_files)}
        files_by_part[CODE_PART] = _select_code_inputs(code_files, excluded)
        exempt = {(CODE_PART, name) for name in code_files.keys() - files_by_part[CODE_PART].keys()}
    path_by_key = {(part, name): file for part, files in files_by_part.items() for name, file in files.items()}
    exempt |= {key for key, file in path_by_key.items() if is_credential(file)}
    digests: dict[str, dict[str, str]] = {part: {} for part in files_by_part}
    for (part, name), file in path_by_key.items():
        if (part, name) in exempt:
            continue
        if digest := digest_path(file):
            digests[part][name] = digest
    if model:
        digests[MODEL_PART] = _model_digests(model, custom_template=bool(spec.model and spec.model.chat_template))
    return InputFiles(digests=digests, exempt=exempt, paths=path_by_key)


def of_model(folder: Path) -> InputFiles:
    """Returns the fingerprints of only a model's files."""
    return InputFiles(digests={MODEL_PART: _model_digests(folder, custom_template=False)})


def with_adapter(files: InputFiles, folder: Path) -> InputFiles:
    """Returns the fingerprints with those of the adapter that the job starts from."""
    digests = {path.name: digest for path in sorted(folder.glob("adapter_*")) if (digest := digest_path(path))}
    return files.updated(digests=files.digests | {ADAPTER_PART: digests})


def oversized_folders(files: InputFiles) -> list[str]:
    """Returns the names of the folders that have too many files to be fingerprinted."""
    return [name for digests in files.digests.values() for name, digest in digests.items() if digest == TOO_MANY_FILES]


def exclude_written(files: InputFiles) -> InputFiles:
    """Returns a copy that treats the files which have changed since they were fingerprinted as the run's output.

    Those lose their digest, and are listed in `written`. Python modules and wheels always remain inputs.
    """
    written = [
        (part, name)
        for (part, name), file in files.paths.items()
        if name in files.digests[part] and not is_module(name) and digest_path(file) != files.digests[part][name]
    ]
    digests = {
        part: {name: digest for name, digest in digest_by_name.items() if (part, name) not in written}
        for part, digest_by_name in files.digests.items()
    }
    return files.updated(digests=digests, written=[*files.written, *written])


def is_weights(part: str, name: str) -> bool:
    return part == MODEL_PART and _WEIGHTS_FILE.fullmatch(name) is not None


def is_module(name: str) -> bool:
    return name.endswith((".py", ".whl"))


def digest_path(path: Path) -> str | None:
    """Returns the digest of a file or of a large folder, or None if it is missing or cannot be read."""
    try:
        if path.is_dir():
            return _digest_large_folder(path)
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= MAX_WHOLE_FILE_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
            start = file.read(END_BYTES)
            file.seek(size - END_BYTES)
            ends = hashlib.sha256(start + file.read() + str(size).encode())
            blocks = hashlib.sha256()
            for index in range(SAMPLED_BLOCKS):
                blocks.update(os.pread(file.fileno(), BLOCK_BYTES, size * index // SAMPLED_BLOCKS))
            return f"{ends.hexdigest()[:16]}+{blocks.hexdigest()[:16]}"
    except OSError:
        return None


def _digest_large_folder(folder: Path) -> str:
    """Returns a digest of the names and sizes of a folder's files, without reading them."""
    files = list(itertools.islice(archive.iter_visible_files(folder), MAX_WALKED_FILES + 1))
    if len(files) > MAX_WALKED_FILES:
        return TOO_MANY_FILES
    sizes = sorted((name, file.stat().st_size) for name, file in _without_outputs(folder, files).items())
    return hashlib.sha256(ascii(sizes).encode()).hexdigest()[:16]


def _model_digests(folder: Path, custom_template: bool) -> dict[str, str]:
    """Returns the digests of a model's tokenizer files and weights.

    `custom_template` means that spec.model.chatTemplate is set, so the model's own .jinja files are left out.
    """
    files = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    used_files = [
        file
        for file in files
        if (_TOKENIZER_FILE.fullmatch(file.name) or _WEIGHTS_FILE.fullmatch(file.name))
        and not (custom_template and file.suffix == ".jinja")
    ]
    digests = {}
    for file in sorted(used_files):
        if digest := digest_path(file):
            digests[file.relative_to(folder).as_posix()] = digest
    return digests


def _select_code_inputs(files: dict[str, Path], excluded: set[Path]) -> dict[str, Path]:
    """Returns those of the code folder's `files` that the code is likely to read.

    It leaves out run folders, logs, manifests, documents that the source does not mention, and the `excluded` files,
    which are compared in another way or not at all.
    """
    run_folders = _run_folders(files)
    source = b"\n".join(file.read_bytes() for name, file in files.items() if name.endswith(".py"))

    def is_input(name: str, file: Path) -> bool:
        if is_module(name):
            return True
        if _is_output(name, run_folders) or file.resolve() in excluded or _is_manifest_or_status(file):
            return False
        if _PROJECT_FILE.match(file.name):
            return os.fsencode(file.name) in source
        if _DOCUMENT_FILE.search(name):  # Code may load prompts/*.md without naming any of them.
            return re.search(re.escape(file.suffix.encode()) + rb"""["']""", source) is not None
        return True

    return {name: file for name, file in files.items() if is_input(name, file)}


def _is_manifest_or_status(file: Path) -> bool:
    """Returns whether the file is an RLJob manifest, or the status that a refused run has left."""
    if file.suffix not in (".yaml", ".yml", ".json"):
        return False
    content = file.read_bytes()
    return bool(_MANIFEST_CONTENT.search(content)) or (file.name == "status.json" and b'"phase"' in content)


def _data_files(environment: EnvironmentSpec, base: Path) -> Iterator[Path]:
    """Yields the local files of an environment's dataset or agent tasks."""
    for data in environment.data_paths:
        if "://" not in data.path:
            yield from paths.expand(base, os.path.expanduser(data.path))


def _config_files(node: Any, base: Path, in_config: bool = False) -> dict[str, Path]:
    """Returns the files that are named by any string under a `config` key in `node`, which is a part of the spec."""
    if isinstance(node, str):
        return _files_named_by(node, base) if in_config else {}
    files: dict[str, Path] = {}
    if isinstance(node, dict | list):
        children = node.items() if isinstance(node, dict) else enumerate(node)
        for key, child in children:
            files |= _config_files(child, base, in_config=in_config or key == "config")
    return files


def _files_named_by(text: str, base: Path) -> dict[str, Path]:
    """Returns the file that `text` is the path of, the files of the folder that it is the path of, or nothing.

    A large folder is returned as a single entry, whose name ends with a slash.
    """
    if not text.strip("./~") or "\0" in text:
        return {}
    path = base / os.path.expanduser(text)
    if any(PurePath(text).is_relative_to(folder) for folder in _SYSTEM_FOLDERS):
        return {}
    if os.path.isfile(path):
        return {} if _LOG_OR_TEMPORARY_FILE.search(path.name) else {text: path}
    # A bare word is a setting, even if a folder happens to have that name.
    if not (os.path.isdir(path) and re.search(r"[./]", text)) or path == Path(tempfile.gettempdir()):
        return {}
    files = list(itertools.islice(archive.iter_visible_files(path), MAX_LISTED_FILES + 1))
    if len(files) > MAX_LISTED_FILES:
        return {os.path.join(text, ""): path}
    return {os.path.join(text, name): file for name, file in _without_outputs(path, files).items()}


def _without_outputs(folder: Path, files: list[Path]) -> dict[str, Path]:
    """Returns the files by their names within `folder`, without logs and the contents of run folders."""
    file_by_name = {file.relative_to(folder).as_posix(): file for file in files}
    run_folders = _run_folders(file_by_name)
    return {name: file for name, file in file_by_name.items() if not _is_output(name, run_folders)}


def _run_folders(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the folders of runs and sweeps that appear among these file names."""
    matches = (_RUN_MARKER_FILE.fullmatch(name) for name in names)
    return tuple(match[1] for match in matches if match)


def _is_output(name: str, run_folders: tuple[str, ...]) -> bool:
    return name.startswith(run_folders) or _LOG_OR_TEMPORARY_FILE.search(name) is not None
