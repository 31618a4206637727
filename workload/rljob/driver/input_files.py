"""Fingerprints the files that a run reads beside its data: its code, what a `config` names, and the tokenizer."""

import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from rljob.driver.differences import field_of
from rljob.storage.full_record import FileKey, InputFiles
from rljob_api import archive, paths
from rljob_api.credentials import is_credential
from rljob_api.spec import Environment, RLJobSpec
from rljob_api.spec_secrets import without_secrets

CODE, MODEL = "spec.code", "spec.model"
# Of a larger file only the size and the ends are read.
WHOLE_BYTES, END_BYTES = 64 * 2**20, 2**20
# A folder with more is a store or a scratch space, and its listing would swell every checkpoint.
MOST_IN_NAMED_FOLDER = 1000
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/run", "/var/run")
_TOKENIZER = re.compile(
    r"(tokenizer.*|special_tokens_map|added_tokens|vocab|chat_template|generation_config)\.json"
    r"|(vocab|merges)\.txt|.*\.(model|tiktoken|jinja|py)"
)
_LOG = re.compile(r"(^|/)(logs?|wandb|mlruns)/|\.(log(\.\d+)?|out|err|pid|tmp|bak|orig|swp|pyc)$|~$|\.tfevents\.")
_DOCUMENT = re.compile(r"\.(md|rst|ipynb|html|pdf|docx|sh)$")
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
        digests[MODEL] = _of_tokenizer(model, own_template=bool(spec.model and spec.model.chat_template))
    return InputFiles(digests=digests, exempt=exempt, paths=located)


def changed(before: InputFiles, now: InputFiles) -> list[ChangedFile]:
    """Only a new module or tokenizer file counts as a change. Other new files are usually the run's own output."""
    found = []
    for part in before.digests.keys() & now.digests.keys():
        old, new = before.digests[part], now.digests[part]
        added = [name for name in new if part == MODEL or (part == CODE and _is_module(name))]
        for name in {*old, *added}:
            if old.get(name) != new.get(name) and (part, name) not in now.exempt:
                found.append(ChangedFile(part, name, old.get(name), new.get(name)))
    return sorted(found, key=str)


def not_compared(before: InputFiles, now: InputFiles) -> list[str]:
    """The files that have appeared since the run started, or that it writes to."""
    return [
        name
        for part, digests in now.digests.items()
        for name in digests
        if part in before.digests and name not in before.digests[part]
    ]


def carried_on(before: InputFiles, now: InputFiles) -> InputFiles:
    """The fingerprints that the run started with. A part that had none gets those of now."""
    digests = {part: before.digests.get(part, found) for part, found in now.digests.items()}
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


def _is_module(name: str) -> bool:
    return name.endswith((".py", ".whl"))


def _is_rljobs_own(file: Path) -> bool:
    """Whether the file is a manifest, or the status that a refused run has left."""
    if file.suffix not in (".yaml", ".yml", ".json"):
        return False
    content = file.read_bytes()
    return bool(_MANIFEST.search(content)) or (file.name == "status.json" and b'"phase"' in content)


def _data_files(environment: Environment, base: Path) -> Iterator[Path]:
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
        return {}
    listed = {file.relative_to(path).as_posix(): file for file in files}
    runs = tuple(mark[1] for name in listed if (mark := _RUN_MARK.fullmatch(name)))
    kept = [name for name in listed if not (name.startswith(runs) or _LOG.search(name))]
    return {os.path.join(text, name): listed[name] for name in kept}


def _of_tokenizer(folder: Path, own_template: bool) -> dict[str, str]:
    files = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    used = [
        file for file in files if _TOKENIZER.fullmatch(file.name) and not (own_template and file.suffix == ".jinja")
    ]
    return {file.relative_to(folder).as_posix(): digest for file in sorted(used) if (digest := _digest(file))}


def _digest(file: Path) -> str | None:
    """None for a file that is gone or may not be read."""
    try:
        with file.open("rb") as opened:
            if (size := os.fstat(opened.fileno()).st_size) <= WHOLE_BYTES:
                return hashlib.file_digest(opened, "sha256").hexdigest()[:16]
            start = opened.read(END_BYTES)
            opened.seek(size - END_BYTES)
            return hashlib.sha256(start + opened.read() + str(size).encode()).hexdigest()[:16]
    except OSError:
        return None
