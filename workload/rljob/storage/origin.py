"""The checkpoint that a run starts from. The run keeps a copy, since the original may be pruned or deleted."""

import io
import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rljob.storage import sweeps
from rljob.storage.backend import Checksum, File, StorageBackend
from rljob.storage.checkpoints import CODE, MANIFEST, ROOT, Checkpoint, CheckpointStore
from rljob.storage.folder import EVALUATIONS, METRICS, RunFolder, as_text
from rljob.storage.saving import Saving
from rljob_api import archive
from rljob_api.credentials import is_credential
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import OriginFolder
from rljob_api.reasons import Reason
from rljob_api.spec import From
from rljob_api.spec_secrets import without_secrets

PATH = "origin"
LOGS = (METRICS, EVALUATIONS)
# The keys of a checkpoint's state that say which tasks its weights have seen.
TRAINING_TASKS, TASK_HISTORY = "trainingTasks", "taskHistory"


def find(wanted: From, source: OriginFolder) -> Checkpoint:
    """The checkpoint, without secrets and knowing where it came from. Only from.resume gets the optimizer's state."""
    named = re.search(rf"/({ROOT}/step-[^/]+)/*$", source.folder)
    location, uri = (
        each.rstrip("/").removesuffix(f"/{named[1]}" if named else "") for each in (source.folder, source.uri)
    )
    folder = RunFolder(location, uri)
    if named and wanted.checkpoint:
        raise Refusal(Reason.INVALID_SPEC, "spec.from.path names one checkpoint already: remove spec.from.checkpoint.")
    try:
        if (sweep := sweeps.read(folder)) and (best := sweep.status.best):
            folder = RunFolder(f"{location}/{best.job}", f"{uri}/{best.job}")
        found = Checkpoint.open(folder, named[1]) if named else _choose(folder, wanted.checkpoint or "latest")
    except PermissionError:
        raise Refusal(Reason.ORIGIN_NOT_FOUND, f"spec.from: you may not read {source.uri}.") from None
    if found is None:
        raise Refusal(Reason.ORIGIN_NOT_FOUND, f"spec.from: there is no checkpoint in {source.uri}.")
    if found.manifest.spec.get("mode") == "rollout":
        raise Refusal(
            Reason.ORIGIN_NOT_FOUND, f"spec.from: {source.uri} is a run in mode rollout, which saves no weights."
        )
    if "entrypoint" in found.manifest.spec:
        raise Refusal(
            Reason.ORIGIN_NOT_FOUND, f"spec.from: {source.uri} is the run of an entrypoint, whose files are its own."
        )
    manifest = found.manifest.but(spec=without_secrets(found.manifest.spec))
    if not wanted.resume:
        files = {name: each for name, each in manifest.files.items() if "exp_avg" not in name}
        tasks = {key: value for key, value in manifest.state.items() if key in (TRAINING_TASKS, TASK_HISTORY)}
        manifest = manifest.but(files=files, state=tasks)
    state = manifest.state | {"from": wanted.to_json(), "uri": found.saved.uri}
    return Checkpoint(folder, found.path, manifest.but(state=state))


def kept(folder: RunFolder) -> Checkpoint | None:
    return Checkpoint.open(folder, PATH)


def keep(origin: Checkpoint, folder: RunFolder) -> None:
    def copy(name: str, place: StorageBackend, path: str) -> Checksum:
        try:
            found = None if "/" in name else place.write(path, origin.read(name))
        except FileNotFoundError:
            raise _lacking(origin, name) from None
        if found is None or found != origin.manifest.files[name]:
            raise Refusal(
                Reason.CHECKPOINT_DAMAGED, f"spec.from: in {origin.saved.uri}, {name} does not match its checksum."
            )
        return found

    if origin.folder is folder:
        return
    if folder.place.renames and PATH in folder.names() and not kept(folder):
        raise Refusal(
            Reason.NOT_A_RUN_FOLDER, f"{folder.uri} has something else that is called {PATH}. Choose another folder."
        )
    code = code_of(origin)
    saving = Saving(folder, PATH)
    copied = {name: each for name, each in origin.manifest.files.items() if name != CODE}
    saving.take(File(name, each.bytes, partial(copy, name)) for name, each in copied.items())
    if code is not None:
        saving.take([File.of(CODE, code)])
    if origin.manifest.state["from"].get("resume"):
        saving.take(File.of(name, _log_up_to(origin, name)) for name in LOGS)
    saving.finish(lambda files: File.of(MANIFEST, as_text(origin.manifest.but(files=dict(files)))))


def code_of(origin: Checkpoint) -> bytes | None:
    """The archive of its code, without the credential files that an earlier release stored in it."""
    if CODE not in origin.manifest.files:
        return None
    try:
        content = origin.folder.content(f"{origin.path}/{CODE}")
    except FileNotFoundError:
        raise _lacking(origin, CODE) from None
    if Checksum.of([content]) != origin.manifest.files[CODE]:
        raise Refusal(
            Reason.CHECKPOINT_DAMAGED, f"spec.from: in {origin.saved.uri}, {CODE} does not match its checksum."
        )
    with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
        archive.unpack(io.BytesIO(content), folder := Path(scratch))
        files = [file for file in archive.everything_in(folder) if not is_credential(file)]
        archive.pack({str(file.relative_to(folder)): file for file in files}, packed := io.BytesIO())
    return packed.getvalue()


def take_up(folder: RunFolder, progressed: Callable[[], None]) -> Checkpoint:
    """For a run with from.resume that has saved nothing yet: returns its copy, and starts its logs as the origin's."""
    if (origin := kept(folder)) is None:
        raise Failure(
            Reason.ORIGIN_NOT_FOUND, f"{folder.uri}/{PATH}, the copy of spec.from, is gone. Start the job again."
        )
    if damage := origin.damage(progressed):
        raise Failure(
            Reason.CHECKPOINT_DAMAGED, f"In {origin.saved.uri}, {damage}. Remove it, and start the job again."
        )
    for name in LOGS:
        folder.patiently(folder.place.write, name, [folder.content(f"{PATH}/{name}")])
    return origin


def _lacking(origin: Checkpoint, name: str) -> Failure:
    message = f"{origin.saved.uri} lacks {name}. If its job still runs, it has just been pruned."
    return Failure(Reason.ORIGIN_NOT_FOUND, f"spec.from: {message}", final=False)


def _log_up_to(origin: Checkpoint, name: str) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in origin.folder.lines(name, origin.step)).encode()


def _choose(folder: RunFolder, choice: int | str) -> Checkpoint | None:
    store = CheckpointStore(folder)
    if not (found := store.all()):
        return None
    by_choice: dict[int | str, Checkpoint | None] = {each.step: each for each in found}
    if chosen := (by_choice | {"latest": found[-1], "best": store.best()}).get(choice):
        return chosen
    lacks = "has evaluated none of its checkpoints" if choice == "best" else f"has no checkpoint of step {choice}"
    steps = ", ".join(map(str, by_choice))
    raise Refusal(
        Reason.ORIGIN_NOT_FOUND, f"spec.from.checkpoint: {folder.uri} {lacks}. It has those of steps {steps}."
    )
