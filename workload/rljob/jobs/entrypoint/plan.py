"""The plan of a job with spec.entrypoint, and where its command runs."""

import io
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rljob.jobs.inputs.workspace import Workspace
from rljob.runs import input_files
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.usercode.base import CodeLocation
from rljob.usercode.bundle import CodeBundle
from rljob_api import archive, field_paths
from rljob_api.spec import EntrypointSpec, RLJobSpec
from rljob_api.spec.entrypoint import BUILTIN_TRAINER_FIELDS
from rljob_api.status import Resolved, ResourceEstimate
from rljob_api.worker_groups import COMMON_ROLES, ENTRYPOINT_MEMORY_MIB, worker_groups


@dataclass(frozen=True)
class EntrypointPlan:
    """The `Plan` of a job with spec.entrypoint. It knows the job's code, but nothing of its model or data."""

    spec: RLJobSpec
    entrypoint: EntrypointSpec
    bundle: CodeBundle

    @property
    def origin(self) -> None:
        """Always None, because an entrypoint cannot start from a checkpoint of another run."""

    @property
    def resolved(self) -> Resolved:
        return Resolved(
            parameters=0,
            trained_parameters=0,
            needs={
                group.role: ResourceEstimate(memory_mib=ENTRYPOINT_MEMORY_MIB) for group in worker_groups(self.spec)
            },
            model_digest="",
            code_digest=self.bundle.digest,
            requirements=list(self.bundle.pins),
            data_digests=[],
        )

    def record(self, name: str) -> FullRecord:
        """Returns the run's record, whose spec omits pod templates and the fields that an entrypoint does not use."""
        spec = self.spec.to_json()
        unused_roles = set(COMMON_ROLES) - self.resolved.needs.keys()
        pod_fields = ["pod", *(f"{role}.pod" for role in ("driver", *COMMON_ROLES))]
        for path in (*BUILTIN_TRAINER_FIELDS, *pod_fields, *unused_roles):
            field_paths.set_field(spec, path, None)
        return FullRecord.of(name, spec, self.resolved, self.input_files)

    @cached_property
    def input_files(self) -> InputFiles:
        """The fingerprints of the code's files. They have no `paths`, since an entrypoint writes only to a copy."""
        if self.bundle.code is None:
            return InputFiles()
        with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
            code_folder = Path(scratch)
            archive.unpack(io.BytesIO(self.bundle.code), code_folder)
            return input_files.fingerprint(self.spec, code_folder, code_folder).updated(paths={})


def search_path(code: CodeLocation) -> str:
    """Returns the entrypoint's PATH, on which `python` is this interpreter even if its venv was not activated."""
    folders = [str(code.packages / "bin")] if code.packages else []
    folders += [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    return os.pathsep.join(folders)


def working_folder(code: CodeLocation, workspace: Workspace) -> Path:
    return code.folder or workspace.base
