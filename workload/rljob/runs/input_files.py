"""Fingerprints the files that a run reads beside its data: its code, what a `config` names, and the model's."""

import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from rljob.runs.spec_diff import field_of
from rljob.storage.full_record import FileKey, InputFiles
from rljob_api import archive, paths
from rljob_api.credentials import is_credential
from rljob_api.spec import EnvironmentSpec, RLJobSpec
from rljob_api.spec_secrets import without_secrets

CODE, MODEL = "spec.code", "spec.model"
# Of a larger file only the size, the ends and evenly spaced blocks are read.
WHOLE_BYTES, END_BYTES = 64 * 2**20, 2**20
BLOCKS, BLOCK_BYTES = 256, 16 * 2**10
# A folder with more gets one digest of names and sizes, as its listing would swell every checkpoint.
MOST_IN_NAMED_FOLDER = 1000
# A folder with more takes too long to walk, and gets TOO_MANY for a digest.
MOST_WALKED, TOO_MANY = 100_000, "too many files"
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/run", "/var/run")
_TOKENIZER = re.compile(
    r"(tokenizer.*|special_tokens_map|added_tokens|vocab|chat_template|generation_config)\.json"
    r"|(vocab|merges)\.txt|.*\.(model|tiktoken|jinja|py)"
)
_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_LOG = re.compile(
    r"(^|/)(logs?|wandb|mlruns)/|\.(log(\.\d+)?|pid|tmp|bak|orig|swp|pyc)$|~$|\.tfevents\."
    r"|(^|/)(nohup|slurm-[^/]*)\.(out|err)$"
)
# At the top of the code folder, train.out is more often a shell's redirection than a test's expected output.
_DOCUMENT = re.compile(r"\.(md|rst|ipynb|html|pdf|docx|sh)$|^[^/]*\.(out|err)$")
_NOTE = re.compile(r"(readme|notes?|todo|changelog|license|makefile|dockerfile)\b", re.IGNORECASE)
_MANIFEST = re.compile(rb"""apiVersion["']?\s*:\s*["']?rljob\.dev/""")
_RUN_MARK = re.compile(r"(.*/)(attempts/\d+|sweep\.json)")


@dataclass(frozen=True)
class ChangedFile:
    part: str
    name: str
    old: str | None
    new: str | None

    def __str__(self) -> str:
        how = "was added" if self.old is None else "is gone" if self.new is None else "changed"
        return f"{self.name} of {self.part} {how}"


def of(
    spec: RLJobSpec, base: Path, code: Path | None, model: Path | None = None, paused: Collection[str] = ()
) -> InputFiles:
    """`model` is the model's folder, unless a commit on the hub pins its files."""
    stored = without_secrets(spec.to_json())
    named = {f"spec.{part}": _named_in_configs(stored.get(part), base) for part in ("algorithm", "network")}
    of_benchmarks: list[Path] = []
    for environment, settings in zip(spec.environments, stored["environments"], strict=True):
        files = _named_in_configs(settings, base)
        if environment.weight or environment.name in paused or spec.mode == "evaluate":
            named[field_of(environment.name)] = files
        else:
            of_benchmarks += files.values()
    exempt: set[FileKey] = set()
    if code:
        data = [file for environment in spec.environments for file in _data_files(environment, base)]
        listed = {file.relative_to(code).as_posix(): file for file in archive.code_files(code)}
        named[CODE] = _read_by_code(listed, {file.resolve() for file in (*data, *of_benchmarks)})
        exempt = {(CODE, name) for name in listed.keys() - named[CODE].keys()}
    located = {(part, name): file for part, files in named.items() for name, file in files.items()}
    exempt |= {key for key, file in located.items() if is_credential(file)}
    digests: dict[str, dict[str, str]] = {part: {} for part in named}
    for (part, name), file in located.items():
        if (part, name) not in exempt and (digest := _digest(file)):
            digests[part][name] = digest
    if model:
        digests[MODEL] = _of_model(model, own_template=bool(spec.model and spec.model.chat_template))
    return InputFiles(digests=digests, exempt=exempt, paths=located)


def changed(before: InputFiles, now: InputFiles) -> list[ChangedFile]:
    """Only a new module or tokenizer file counts as a change. Other new files are usually the run's own output."""
    found = []
    for part in before.digests.keys() & now.digests.keys():
        old, new = before.digests[part], now.digests[part]
        added = [name for name in new if part == MODEL or (part == CODE and _is_module(name))]
        for name in {*old, *added}:
            if _is_weights(part, name) and not (name in old and name in new):
                continue  # Resolved.model_digest covers which files hold the weights.
            digest = new.get(name) or _in_grown_folder(now, part, name)
            if not _is_same(old.get(name), digest) and (part, name) not in now.exempt:
                found.append(ChangedFile(part, name, old.get(name), digest))
    return sorted(found, key=str)


def changed_weights(before: InputFiles, now: InputFiles) -> list[str]:
    return [file.name for file in changed(before, now) if _is_weights(file.part, file.name)]


def too_large(files: InputFiles) -> list[str]:
    """The folders that have too many files to be compared."""
    return [name for digests in files.digests.values() for name, digest in digests.items() if digest == TOO_MANY]


def not_compared(before: InputFiles, now: InputFiles) -> list[str]:
    """The files that have appeared since the run started, or that it writes to."""
    return [
        name
        for part, digests in now.digests.items()
        for name in digests
        if part in before.digests and name not in before.digests[part] and not _is_weights(part, name)
    ]


def carried_on(before: InputFiles, now: InputFiles) -> InputFiles:
    """The fingerprints that the run started with. Those that an earlier release lacked are taken from now."""
    digests = {}
    for part, found in now.digests.items():
        kept = before.digests.get(part, found)
        fuller = {
            name: digest
            for name, digest in found.items()
            if (_is_same(kept[name], digest) if name in kept else _is_weights(part, name))
        }
        digests[part] = kept | fuller
    return now.but(digests=digests, written=before.written)


def without_written(files: InputFiles) -> InputFiles:
    """Moves the files that have changed since they were fingerprinted from `digests` to `written`."""
    written = [
        (part, name)
        for (part, name), file in files.paths.items()
        if name in files.digests[part] and not _is_module(name) and _digest(file) != files.digests[part][name]
    ]
    digests = {
        part: {name: digest for name, digest in found.items() if (part, name) not in written}
        for part, found in files.digests.items()
    }
    return files.but(digests=digests, written=[*files.written, *written])


def _read_by_code(files: dict[str, Path], elsewhere: set[Path]) -> dict[str, Path]:
    """Leaves out runs, logs, manifests and notes, and the files that are compared `elsewhere` or not at all."""
    runs = tuple(mark[1] for name in files if (mark := _RUN_MARK.fullmatch(name)))
    source = b"\n".join(file.read_bytes() for name, file in files.items() if name.endswith(".py"))

    def counts(name: str, file: Path) -> bool:
        if _is_module(name):
            return True
        if name.startswith(runs) or _LOG.search(name) or file.resolve() in elsewhere or _is_rljobs_own(file):
            return False
        if _NOTE.match(file.name):
            return os.fsencode(file.name) in source
        if _DOCUMENT.search(name):  # Code may load prompts/*.md without naming any of them.
            return re.search(re.escape(file.suffix.encode()) + rb"""["']""", source) is not None
        return True

    return {name: file for name, file in files.items() if counts(name, file)}


def _is_same(old: str | None, new: str | None) -> bool:
    """An earlier release stored only the first part of a large file's digest."""
    return old == new or (new is not None and old == new.partition("+")[0])


def _in_grown_folder(now: InputFiles, part: str, name: str) -> str | None:
    """The digest of a file whose folder has since become too large to be listed."""
    for (owner, folder), path in now.paths.items():
        if owner == part and folder.endswith("/") and name.startswith(folder):
            return _digest(path / name.removeprefix(folder))
    return None


def _is_weights(part: str, name: str) -> bool:
    return part == MODEL and _WEIGHTS.fullmatch(name) is not None


def _is_module(name: str) -> bool:
    return name.endswith((".py", ".whl"))


def _is_rljobs_own(file: Path) -> bool:
    """Whether the file is a manifest, or the status that a refused run has left."""
    if file.suffix not in (".yaml", ".yml", ".json"):
        return False
    content = file.read_bytes()
    return bool(_MANIFEST.search(content)) or (file.name == "status.json" and b'"phase"' in content)


def _data_files(environment: EnvironmentSpec, base: Path) -> Iterator[Path]:
    tasks = environment.agent.tasks if environment.agent else None
    given = [tasks.path, tasks.eval_path, tasks.tests] if tasks else []
    if environment.dataset:
        given += [environment.dataset.path, environment.dataset.eval_path]
    for path in filter(None, given):
        if "://" not in path:
            yield from paths.expand(base, os.path.expanduser(path))


def _named_in_configs(node: Any, base: Path, in_config: bool = False) -> dict[str, Path]:
    if isinstance(node, str):
        return _named_by(node, base) if in_config else {}
    found: dict[str, Path] = {}
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            found |= _named_in_configs(value, base, in_config or key == "config")
    return found


def _named_by(text: str, base: Path) -> dict[str, Path]:
    if not text.strip("./~") or "\0" in text:
        return {}
    path = base / os.path.expanduser(text)
    if any(PurePath(text).is_relative_to(folder) for folder in _SYSTEM_FOLDERS):
        return {}
    if os.path.isfile(path):
        return {} if _LOG.search(path.name) else {text: path}
    # A bare word is a setting, even if a folder happens to have that name.
    if not (os.path.isdir(path) and re.search(r"[./]", text)) or path == Path(tempfile.gettempdir()):
        return {}
    files = list(itertools.islice(archive.files_in(path), MOST_IN_NAMED_FOLDER + 1))
    if len(files) > MOST_IN_NAMED_FOLDER:
        return {os.path.join(text, ""): path}
    return {os.path.join(text, name): file for name, file in _without_output(path, files).items()}


def _without_output(folder: Path, files: list[Path]) -> dict[str, Path]:
    """The files by their names within `folder`, apart from runs and logs."""
    listed = {file.relative_to(folder).as_posix(): file for file in files}
    runs = tuple(mark[1] for name in listed if (mark := _RUN_MARK.fullmatch(name)))
    return {name: file for name, file in listed.items() if not (name.startswith(runs) or _LOG.search(name))}


def _of_large_folder(folder: Path) -> str:
    files = list(itertools.islice(archive.files_in(folder), MOST_WALKED + 1))
    if len(files) > MOST_WALKED:
        return TOO_MANY
    sizes = sorted((name, file.stat().st_size) for name, file in _without_output(folder, files).items())
    return hashlib.sha256(ascii(sizes).encode()).hexdigest()[:16]


def _of_model(folder: Path, own_template: bool) -> dict[str, str]:
    files = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    used = [
        file
        for file in files
        if (_TOKENIZER.fullmatch(file.name) or _WEIGHTS.fullmatch(file.name))
        and not (own_template and file.suffix == ".jinja")
    ]
    return {file.relative_to(folder).as_posix(): digest for file in sorted(used) if (digest := _digest(file))}


def _digest(file: Path) -> str | None:
    """None for a file that is gone or may not be read."""
    try:
        if file.is_dir():
            return _of_large_folder(file)
        with file.open("rb") as opened:
            if (size := os.fstat(opened.fileno()).st_size) <= WHOLE_BYTES:
                return hashlib.file_digest(opened, "sha256").hexdigest()[:16]
            start = opened.read(END_BYTES)
            opened.seek(size - END_BYTES)
            ends = hashlib.sha256(start + opened.read() + str(size).encode())
            blocks = hashlib.sha256()
            for index in range(BLOCKS):
                blocks.update(os.pread(opened.fileno(), BLOCK_BYTES, size * index // BLOCKS))
            return f"{ends.hexdigest()[:16]}+{blocks.hexdigest()[:16]}"
    except OSError:
        return None
