"""The operator's configuration, which the Helm chart passes in environment variables."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rljob_api.errors import validate
from rljob_operator.resources.launch import ChartDefaults
from rljob_operator.resources.sandbox_limits import SandboxLimits

RESOLV_CONF = Path("/etc/resolv.conf")


@dataclass(frozen=True)
class Installation:
    """The settings of one installation of the chart."""

    name: str
    """The name of the operator's Deployment, and of its Lease."""
    namespace: str
    served_namespaces: tuple[str, ...]
    """The namespaces whose jobs the operator reconciles. Empty means all."""
    defaults: ChartDefaults
    sandbox_limits: SandboxLimits
    network_policies: bool = True
    nameservers: tuple[str, ...] = ()
    """The DNS servers of the operator's own pod. Every other pod is assumed to use the same."""

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> Self:
        return cls(
            name=variables["RLJOB_NAME"],
            namespace=variables["RLJOB_NAMESPACE"],
            served_namespaces=tuple(variables["RLJOB_SERVED_NAMESPACES"].split()),
            defaults=validate(ChartDefaults, json.loads(variables["RLJOB_DEFAULTS"]), "defaults"),
            sandbox_limits=validate(SandboxLimits, json.loads(variables["RLJOB_SANDBOX_POLICY"]), "sandboxPolicy"),
            network_policies=variables["RLJOB_NETWORK_POLICIES"] == "true",
            nameservers=tuple(re.findall(r"^nameserver\s+([0-9a-fA-F.:]+)\s*$", RESOLV_CONF.read_text(), re.MULTILINE)),
        )
