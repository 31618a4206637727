"""The schema of the Helm chart's values.

The operator validates its own values again at startup, with the rules that a JSON Schema cannot express.
"""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Json, StrictModel, StringPattern
from rljob_operator.resources.launch import ChartDefaults
from rljob_operator.resources.sandbox_limits import SandboxLimits

Namespace = Annotated[str, StringPattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", "a namespace", 63)]


class Operator(StrictModel):
    """Settings of the operator's Deployment."""

    replicas: int = Field(ge=0)
    priority_class_name: str
    image: str
    image_pull_secrets: list[Json]
    resources: Json
    node_selector: dict[str, str]
    tolerations: list[Json]
    env: list[Json]
    volumes: list[Json]
    volume_mounts: list[Json]


class Monitoring(StrictModel):
    """Switches and labels for the chart's Prometheus and Grafana resources."""

    pod_monitors: bool
    service_monitor: bool
    alerts: bool
    dashboard: bool
    labels: dict[str, str]


class Values(StrictModel):
    """The values of the RLJob Helm chart."""

    registry: str
    namespaces: list[Namespace]
    upgrade_crds: bool
    aggregate_roles: bool
    network_policies: bool
    assigns_users: bool | Literal["auto"]
    operator: Operator
    defaults: ChartDefaults
    sandbox_policy: SandboxLimits
    log_format: Literal["text", "json"]
    monitoring: Monitoring
    # Helm passes these values to a chart that is installed as a subchart.
    global_: Json = Field(alias="global")
    enabled: bool


def schema():
    """Returns the JSON Schema of the values.

    No field is required, because the templates fill in the images, and `helm upgrade --reuse-values` omits newer
    values.
    """
    root = Values.model_json_schema()
    for part in (root, *root["$defs"].values()):
        part.pop("required", None)
    return root
