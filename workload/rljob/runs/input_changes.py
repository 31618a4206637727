"""Compares the fingerprints of a run's input files, and refuses to resume a run whose inputs have changed.

Throughout, `before` is what the run has stored, and `now` is what `input_files.fingerprint` has just found.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rljob.runs import input_files
from rljob.storage.full_record import InputFiles
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

FORK_ADVICE = "Undo that, or continue this run in a new job or folder, with from: {..., resume: true}."
MAX_NAMED_FILES = 3


@dataclass(frozen=True)
class ChangedFile:
    """An input file that was changed, added or removed."""

    part: str
    """The part of the spec that refers to the file, such as spec.code."""
    name: str
    old_digest: str | None
    new_digest: str | None

    def __str__(self) -> str:
        if self.old_digest is None:
            change = "was added"
        elif self.new_digest is None:
            change = "is gone"
        else:
            change = "changed"
        return f"{self.name} of {self.part} {change}"


def require_none(inputs: Sequence[str] = (), files: Sequence[ChangedFile] = ()) -> None:
    """Raises a refusal that names the changed `inputs` and `files`, if there are any."""
    clauses = []
    if inputs:
        clauses.append(f"{' and '.join(inputs)} changed")
    if files:
        descriptions = [str(file) for file in files[:MAX_NAMED_FILES]]
        if len(files) > MAX_NAMED_FILES:
            descriptions.append(f"so did {len(files) - MAX_NAMED_FILES} more files")
        clauses.append(", ".join(descriptions))
    if clauses:
        raise Refusal(Reason.INPUT_CHANGED, f"Since the run started, {': '.join(clauses)}. {FORK_ADVICE}")


def changed_files(before: InputFiles, now: InputFiles) -> list[ChangedFile]:
    """Returns the files that differ.

    A new file counts only if it is a Python module or wheel in spec.code, or a tokenizer file. Other new files are
    usually the run's own output.
    """
    changes = []
    for part in before.digests.keys() & now.digests.keys():
        old_digests = before.digests[part]
        new_digests = now.digests[part]
        counted_if_new = [name for name in new_digests if _counts_if_new(part, name)]
        for name in {*old_digests, *counted_if_new}:
            if input_files.is_weights(part, name) and not (name in old_digests and name in new_digests):
                continue  # Resolved.model_digest covers which files hold the weights.
            old_digest = old_digests.get(name)
            new_digest = new_digests.get(name) or _digest_in_large_folder(now, part, name)
            if not _is_same_digest(old_digest, new_digest) and (part, name) not in now.exempt:
                changes.append(ChangedFile(part, name, old_digest, new_digest))
    return sorted(changes, key=str)


def changed_weights(before: InputFiles, now: InputFiles) -> list[str]:
    """Returns the names of the model's weight files that differ."""
    return [file.name for file in changed_files(before, now) if input_files.is_weights(file.part, file.name)]


def uncompared_files(before: InputFiles, now: InputFiles) -> list[str]:
    """Returns the names of the files that have appeared since the run started, or that the run writes to."""
    return [
        name
        for part, digests in now.digests.items()
        for name in digests
        if part in before.digests and name not in before.digests[part] and not input_files.is_weights(part, name)
    ]


def merge_fingerprints(before: InputFiles, now: InputFiles) -> InputFiles:
    """Returns the fingerprints that a resumed run stores: those that it started with.

    What an earlier release did not store is filled in from `now`: the digests of weights, and the second half of a
    large file's digest.
    """
    digests = {}
    for part, new_digests in now.digests.items():
        old_digests = before.digests.get(part, new_digests)
        merged = dict(old_digests)
        for name, digest in new_digests.items():
            if name in old_digests:
                if _is_same_digest(old_digests[name], digest):
                    merged[name] = digest
            elif input_files.is_weights(part, name):
                merged[name] = digest
        digests[part] = merged
    return now.updated(digests=digests, written=before.written)


def _counts_if_new(part: str, name: str) -> bool:
    return part == input_files.MODEL_PART or (part == input_files.CODE_PART and input_files.is_module(name))


def _is_same_digest(old: str | None, new: str | None) -> bool:
    """Compares two digests, allowing for an earlier release that stored only the first half of a large file's."""
    return old == new or (new is not None and old == new.partition("+")[0])


def _digest_in_large_folder(now: InputFiles, part: str, name: str) -> str | None:
    """Returns the digest of a file whose folder has grown too large to be listed file by file, or else None."""
    for (folder_part, folder_name), path in now.paths.items():
        if folder_part == part and folder_name.endswith("/") and name.startswith(folder_name):
            return input_files.digest_path(path / name.removeprefix(folder_name))
    return None
