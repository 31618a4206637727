"""What a job takes over from the checkpoint that spec.from names."""

import io
import os
from collections.abc import Callable
from pathlib import Path

from rljob.jobs.inputs import inherited_recipe
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs import input_changes, input_files, spec_diff
from rljob.storage import origin
from rljob.storage.checkpoints import Checkpoint, CheckpointStore
from rljob.storage.folder import RunFolder
from rljob.storage.full_record import InputFiles
from rljob_api import archive
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.launch import OriginFolder
from rljob_api.reasons import Reason
from rljob_api.spec import From, Lora, RLJobSpec
from rljob_api.spec_secrets import hidden_in


def origin_of(spec: RLJobSpec, workspace: Workspace, folder: RunFolder | None) -> Checkpoint | None:
    """Once a run has a copy, that counts, whatever has become of the original."""
    if not spec.from_:
        return None
    if folder and (kept := origin.kept(folder)):
        if (before := kept.manifest.state["from"]) == spec.from_.to_json():
            return kept
        if CheckpointStore(folder).exist():
            message = f"{folder.uri} holds a run in which spec.from is {before}. {input_changes.FORK_ADVICE}"
            raise Refusal(Reason.INPUT_CHANGED, message)
    return origin.find(spec.from_, workspace.source or _local_source(spec.from_, workspace.base))


def inherit(
    spec: RLJobSpec, origin: Checkpoint | None, scratch: Path, inherit_policy: Callable[[Json, Checkpoint], Json]
) -> Json:
    """Returns the spec as written, with what it inherits from `origin`. Inherited code is unpacked into `scratch`.

    `inherit_policy` returns the fields that define the policy, which depend on the kind of job.
    """
    written = spec.as_written()
    if origin is None:
        return written
    of_origin = origin.manifest.spec
    environments = (*of_origin["environments"], *written.get("environments", []))
    written["environments"] = list({environment["name"]: environment for environment in environments}.values())
    written |= inherit_policy(written, origin)
    if "code" not in written and "code" in of_origin:
        written["code"] = _code(origin, scratch)
    if spec.from_ and spec.from_.resume:
        _require_resumable(spec, origin)
        written |= inherited_recipe.complete(spec, of_origin)
    _require_nothing_hidden(written)
    return written


def _require_resumable(spec: RLJobSpec, start: Checkpoint) -> None:
    if spec.mode != "train":
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.from.resume goes on with training, and spec.mode is {spec.mode}. Remove it."
        )
    if spec.steps <= start.step:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.steps is {spec.steps}, but spec.from is already at step {start.step}. "
            "With from.resume, steps counts the earlier ones too: raise it.",
        )
    theirs = start.manifest.spec["algorithm"]["name"]
    ours = spec.as_written().get("algorithm", {}).get("name", theirs)
    if (ours == "ppo") != (theirs == "ppo"):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.algorithm.name is {ours}, and spec.from was trained with {theirs}. Only ppo has a critic, so the "
            "optimizer cannot go on. Keep the algorithm, or remove from.resume to start from the weights alone.",
        )


def _require_nothing_hidden(written: Json) -> None:
    """A checkpoint holds no secret, so a setting that had one cannot be inherited."""
    parts = {f"spec.{part}": {part: written.get(part)} for part in ("model", "network", "algorithm")}
    for environment in written["environments"]:
        parts[spec_diff.field_of(environment["name"])] = {"environment": environment}
    for field, part in parts.items():
        for path in hidden_in(part):
            inner = path.split(".", 2)[2]
            raise Refusal(
                Reason.INVALID_SPEC,
                f"spec.from: {field}.{inner} held a secret, which no checkpoint stores. Give {field} in this manifest, "
                "with {fromEnv: NAME} for that value.",
            )


def require_same_model(start: Checkpoint, digest: str, lora: Lora | None) -> None:
    theirs = start.manifest.spec["model"]
    instead = "Leave spec.model out, or remove spec.from and name that run's export as the model."
    if digest != start.manifest.resolved.model_digest:
        raise Refusal(Reason.INVALID_SPEC, f"spec.from was trained from another model, {theirs['name']}. {instead}")
    ours, their_lora = lora.to_json() if lora else {}, theirs.get("lora", {})
    if ours | {"merge": None} != their_lora | {"merge": None}:
        has = f"model.lora: {their_lora}" if their_lora else "no model.lora"
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.from was trained with {has}, and its weights fit nothing else. {instead}"
        )


def require_same_weights(start: Checkpoint, files: InputFiles) -> None:
    """The model's digest reads only the ends of its files."""
    if names := input_files.changed_weights(start.manifest.input_files, files):
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.from was trained from another model: {names[0]} of spec.model differs."
        )


def _local_source(wanted: From, base: Path) -> OriginFolder:
    if wanted.path is None or wanted.path.startswith("pvc://"):
        raise Refusal(
            Reason.ORIGIN_NOT_FOUND,
            "That spec.from exists only in a cluster. Name a folder: --set 'spec.from={path: FOLDER}'",
        )
    in_bucket = wanted.path.startswith("s3://")
    folder = wanted.path if in_bucket else os.path.normpath(base / os.path.expanduser(wanted.path))
    return OriginFolder(folder=folder, uri=folder)


def _code(start: Checkpoint, scratch: Path) -> Json:
    theirs: Json = start.manifest.spec["code"]
    if (content := origin.code_of(start)) is None:
        return theirs
    archive.unpack(io.BytesIO(content), scratch)
    return {"path": str(scratch), "requirements": theirs.get("requirements", [])}
