"""The input and output types of the checks. A check is a function that takes a `DoctorContext` and yields findings."""

import contextlib
import enum
import json
from dataclasses import dataclass
from functools import cached_property

from rljob_api.base import Json
from rljob_api.errors import validate
from rljob_api.manifest import RLJob
from rljob_cli.cluster import Forbidden, KubeClient
from rljob_operator.resources.launch import ChartDefaults


class Severity(enum.StrEnum):
    """The verdict of a finding."""

    OK = "ok"
    WARNING = "warning"
    """A job may have to wait, or may lack something."""
    PROBLEM = "problem"
    """A job cannot start."""
    UNKNOWN = "unknown"
    """The user lacks permission to check, or only a running job can tell."""


Finding = tuple[Severity, str]
"""A verdict and its message."""


@dataclass
class DoctorContext:
    """The cluster to check, and the job to check it for if the user gave a manifest."""

    cluster: KubeClient
    job: RLJob | None

    def deployments(self, app_name: str) -> list[Json]:
        """Returns the Deployments of an application, from all namespaces."""
        return self.cluster.items("/apis/apps/v1/deployments", f"app.kubernetes.io/name={app_name}")

    def operators(self) -> list[Json]:
        """Returns the Deployments of the RLJob operators that serve the namespace being checked."""
        serving = []
        for deployment in self.deployments("rljob-operator"):
            namespaces = _env_value(deployment, "RLJOB_SERVED_NAMESPACES").split()
            if not namespaces or self.cluster.namespace in namespaces:
                serving.append(deployment)
        return serving

    @cached_property
    def defaults(self) -> ChartDefaults | None:
        """The job defaults that the Helm chart gave the operator, or None if there are none that the user may read."""
        with contextlib.suppress(Forbidden):
            for deployment in self.operators():
                if text := _env_value(deployment, "RLJOB_DEFAULTS"):
                    # In a container's `env`, $$ is the escape for $.
                    return validate(ChartDefaults, json.loads(text.replace("$$", "$")), "defaults")
        return None


def _env_value(deployment: Json, name: str) -> str:
    """Returns an environment variable of a Deployment's first container, or "" if it is not set."""
    variables = deployment["spec"]["template"]["spec"]["containers"][0].get("env", [])
    return next((variable.get("value", "") for variable in variables if variable["name"] == name), "")
