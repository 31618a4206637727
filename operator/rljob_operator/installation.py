"""What the chart tells the operator, in variables."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rljob_api.errors import validate
from rljob_operator.resources.launch import Defaults
from rljob_operator.sandboxes.limits import Limits

RESOLVER = Path("/etc/resolv.conf")


@dataclass(frozen=True)
class Installation:
    name: str
    """Of the Deployment, and of its Lease."""
    namespace: str
    served: tuple[str, ...]
    """Empty for every namespace."""
    defaults: Defaults
    limits: Limits
    network_policies: bool = True
    nameservers: tuple[str, ...] = ()
    """Those of the operator's own pod, and so of any."""

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> Self:
        return cls(
            name=variables["RLJOB_NAME"],
            namespace=variables["RLJOB_NAMESPACE"],
            served=tuple(variables["RLJOB_SERVED_NAMESPACES"].split()),
            defaults=validate(Defaults, json.loads(variables["RLJOB_DEFAULTS"]), "defaults"),
            limits=validate(Limits, json.loads(variables["RLJOB_SANDBOX_POLICY"]), "sandboxPolicy"),
            network_policies=variables["RLJOB_NETWORK_POLICIES"] == "true",
            nameservers=tuple(re.findall(r"^nameserver\s+([0-9a-fA-F.:]+)\s*$", RESOLVER.read_text(), re.MULTILINE)),
        )
