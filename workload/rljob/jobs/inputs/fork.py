"""Finds a fork's origin, which is the checkpoint that spec.from names, and inherits settings and code from it."""

import copy
import io
import os
from collections.abc import Callable
from pathlib import Path

from rljob.jobs.inputs import inherited_settings
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs import input_changes, spec_diff
from rljob.storage import origin as origin_storage
from rljob.storage.checkpoints import Checkpoint, CheckpointStore
from rljob.storage.folder import RunFolder
from rljob.storage.full_record import InputFiles
from rljob_api import archive
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.launch import OriginFolder
from rljob_api.reasons import Reason
from rljob_api.spec import FromSpec, LoraSpec, ModelSpec, RLJobSpec
from rljob_api.spec_secrets import redacted_paths


def find_origin(spec: RLJobSpec, workspace: Workspace, folder: RunFolder | None) -> Checkpoint | None:
    """Returns the checkpoint that spec.from names, or None if the job is not a fork.

    Once the run's `folder` has a copy in `origin/`, the copy is used, whatever has happened to the original. If
    spec.from has been changed since, the job is refused, unless the run has no checkpoint of its own yet.
    """
    if not spec.from_:
        return None
    stored_copy = origin_storage.open_copy(folder) if folder else None
    if folder and stored_copy:
        stored_from = stored_copy.manifest.state["from"]
        if stored_from == spec.from_.to_json():
            return stored_copy
        if CheckpointStore(folder).exist():
            message = f"{folder.uri} holds a run in which spec.from is {stored_from}. {input_changes.FORK_ADVICE}"
            raise Refusal(Reason.INPUT_CHANGED, message)
    return origin_storage.find(spec.from_, workspace.origin_folder or _local_origin_folder(spec.from_, workspace.base))


def inherit(
    spec: RLJobSpec, origin: Checkpoint | None, scratch: Path, inherit_policy: Callable[[Json, Checkpoint], Json]
) -> Json:
    """Returns the spec as written, with what it inherits from `origin`. Inherited code is unpacked into `scratch`.

    `inherit_policy` returns the job's `model` or `network` field, whichever its kind has.
    """
    written = spec.as_written()
    if origin is None:
        return written
    origin_spec = origin.manifest.spec
    environments = (*_inherited_environments(spec, origin), *written.get("environments", []))
    written["environments"] = list({environment["name"]: environment for environment in environments}.values())
    written |= inherit_policy(written, origin)
    if "code" not in written and "code" in origin_spec:
        written["code"] = _inherit_code(origin, scratch)
    if spec.from_ and spec.from_.resume:
        _require_resumable(spec, origin)
        written |= inherited_settings.resumed_settings(spec, origin_spec, written["environments"])
    _require_no_redacted_values(written)
    return written


def require_same_model(origin: Checkpoint, digest: str, lora: LoraSpec | None) -> None:
    """Refuses a fork whose base model, given by its `digest`, or whose LoRA settings differ from its origin's."""
    origin_model = origin.manifest.spec["model"]
    advice = "Leave spec.model out, or remove spec.from and name that run's export as the model."
    if digest != origin.manifest.resolved.model_digest:
        message = f"spec.from was trained from another model, {origin_model['name']}. {advice}"
        raise Refusal(Reason.INVALID_SPEC, message)
    job_lora = lora.to_json() if lora else {}
    origin_lora = origin_model.get("lora", {})
    if job_lora | {"merge": None} != origin_lora | {"merge": None}:  # `merge` affects only the export.
        setting = f"model.lora: {origin_lora}" if origin_lora else "no model.lora"
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.from was trained with {setting}, and its weights fit only that. {advice}"
        )


def require_same_tower(origin: Checkpoint, model: ModelSpec) -> None:
    """Refuses a fork that differs from its origin in whether the vision tower is trained."""
    was_trained = bool(origin.manifest.spec["model"].get("trainTower"))
    if was_trained != bool(model.train_tower):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.from was trained {'with' if was_trained else 'without'} model.trainTower, and its checkpoint fits "
            "only that. Leave spec.model out, or remove spec.from and name that run's export as the model.",
        )


def require_same_weights(origin: Checkpoint, files: InputFiles) -> None:
    """Refuses a fork whose base weights differ from its origin's.

    This adds to `require_same_model`, because the model's digest covers only the ends of its files.
    """
    if names := input_changes.changed_weights(origin.manifest.input_files, files):
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.from was trained from another model: {names[0]} of spec.model differs."
        )


def _inherited_environments(spec: RLJobSpec, origin: Checkpoint) -> list[Json]:
    """Returns the origin's environments, unless only one of the two jobs is supervised.

    Their data is then seldom meant for both, so it is inherited only by a job that has none and can use it.
    """
    environments: list[Json] = origin.manifest.spec["environments"]
    was_supervised = origin_storage.is_supervised(origin)
    if was_supervised == spec.is_supervised or (spec.from_ and spec.from_.resume):
        return environments
    if spec.environments:
        return []
    usable = [] if spec.is_supervised else copy.deepcopy(list(filter(inherited_settings.has_rewards, environments)))
    if not any(environment["weight"] or spec.mode == "evaluate" for environment in usable):
        lacking = "replies to train on" if spec.is_supervised else "rewards to train or evaluate with"
        raise Refusal(Reason.INVALID_SPEC, f"The environments of spec.from have no {lacking}. Give spec.environments.")
    for environment in usable:
        environment.get("dataset", {}).pop("completionColumn", None)
    return usable


def _require_resumable(spec: RLJobSpec, origin: Checkpoint) -> None:
    """Refuses a job with from.resume that cannot continue its origin's training."""
    if spec.mode != "train":
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.from.resume continues training, and spec.mode is {spec.mode}. Remove it."
        )
    if spec.steps <= origin.step:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.steps is {spec.steps}, but spec.from is already at step {origin.step}. "
            "With from.resume, steps counts the earlier ones too: raise it.",
        )
    origin_algorithm = origin.manifest.spec["algorithm"]["name"]
    algorithm = spec.as_written().get("algorithm", {}).get("name", origin_algorithm)
    if (algorithm == "sft") != (origin_algorithm == "sft"):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.algorithm.name is {algorithm}, and spec.from was trained with {origin_algorithm}, whose steps and "
            "optimizer state do not carry over. Remove from.resume to start from its weights.",
        )
    if (algorithm == "ppo") != (origin_algorithm == "ppo"):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.algorithm.name is {algorithm}, and spec.from was trained with {origin_algorithm}. "
            "Only ppo has a critic, so the optimizer's state cannot be restored. "
            "Keep the algorithm, or remove from.resume to start from the weights alone.",
        )


def _require_no_redacted_values(written: Json) -> None:
    """Refuses a spec that has inherited a setting whose secret was removed before the checkpoint was saved."""
    parts = {f"spec.{part}": {part: written.get(part)} for part in ("model", "network", "algorithm")}
    for environment in written["environments"]:
        parts[spec_diff.environment_field(environment["name"])] = {"environment": environment}
    for field, part in parts.items():
        for path in redacted_paths(part):
            path_in_part = path.split(".", 2)[2]
            raise Refusal(
                Reason.INVALID_SPEC,
                f"spec.from: {field}.{path_in_part} held a secret, which no checkpoint stores. "
                f"Give {field} in this manifest, with {{fromEnv: NAME}} for that value.",
            )


def _local_origin_folder(from_spec: FromSpec, base: Path) -> OriginFolder:
    """Resolves spec.from on the user's machine, where it can name only a folder or a bucket."""
    if from_spec.path is None or from_spec.path.startswith("pvc://"):
        raise Refusal(
            Reason.ORIGIN_NOT_FOUND,
            "That spec.from exists only in a cluster. Name a folder: --set 'spec.from={path: FOLDER}'",
        )
    in_bucket = from_spec.path.startswith("s3://")
    folder = from_spec.path if in_bucket else os.path.normpath(base / os.path.expanduser(from_spec.path))
    return OriginFolder(folder=folder, uri=folder)


def _inherit_code(origin: Checkpoint, scratch: Path) -> Json:
    """Returns a fork's spec.code. If the origin has stored its code, that is unpacked into `scratch`."""
    origin_code: Json = origin.manifest.spec["code"]
    content = origin_storage.read_code_archive(origin)
    if content is None:
        return origin_code
    archive.unpack(io.BytesIO(content), scratch)
    return {"path": str(scratch), "requirements": origin_code.get("requirements", [])}
