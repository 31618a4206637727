"""The schema of the chart's values. The operator checks its part again, with the rules that no schema can hold."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Json, Matching, Settings
from rljob_operator.resources.launch import Defaults
from rljob_operator.sandboxes.limits import Limits

Namespace = Annotated[str, Matching(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", "a namespace", 63)]


class Operator(Settings):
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


class Monitoring(Settings):
    pod_monitors: bool
    service_monitor: bool
    alerts: bool
    dashboard: bool
    labels: dict[str, str]


class Values(Settings):
    registry: str
    namespaces: list[Namespace]
    upgrade_crds: bool
    aggregate_roles: bool
    network_policies: bool
    assigns_users: bool | Literal["auto"]
    operator: Operator
    defaults: Defaults
    sandbox_policy: Limits
    log_format: Literal["text", "json"]
    monitoring: Monitoring
    # Helm gives these to a chart that is part of another.
    global_: Json = Field(alias="global")
    enabled: bool


def schema():
    """Nothing is required: the templates fill in images, and --reuse-values leaves newer values out."""
    whole = Values.model_json_schema()
    for part in (whole, *whole["$defs"].values()):
        part.pop("required", None)
    return whole
