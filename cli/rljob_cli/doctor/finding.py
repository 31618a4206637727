"""What a check is given, and what it gives."""

import contextlib
import enum
import json
from dataclasses import dataclass
from functools import cached_property

from rljob_api.base import Json
from rljob_api.errors import validate
from rljob_api.manifest import RLJob
from rljob_cli.cluster import Denied, KubeClient
from rljob_operator.resources.launch import Defaults


class Severity(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"
    UNKNOWN = "unknown"


Finding = tuple[Severity, str]


@dataclass
class DoctorContext:
    cluster: KubeClient
    job: RLJob | None

    def deployments(self, name: str) -> list[Json]:
        return self.cluster.items("/apis/apps/v1/deployments", f"app.kubernetes.io/name={name}")

    def operators(self) -> list[Json]:
        """Those that serve this namespace."""
        found = (
            (each, _variable(each, "RLJOB_SERVED_NAMESPACES").split()) for each in self.deployments("rljob-operator")
        )
        return [each for each, served in found if not served or self.cluster.namespace in served]

    @cached_property
    def defaults(self) -> Defaults | None:
        """The chart's, if the user may read them."""
        with contextlib.suppress(Denied):
            for text in filter(None, (_variable(each, "RLJOB_DEFAULTS") for each in self.operators())):
                return validate(Defaults, json.loads(text.replace("$$", "$")), "defaults")
        return None


def _variable(deployment: Json, name: str) -> str:
    variables = deployment["spec"]["template"]["spec"]["containers"][0].get("env", [])
    return next((each.get("value", "") for each in variables if each["name"] == name), "")
