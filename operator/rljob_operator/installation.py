"""What the chart tells the operator, in variables."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from rljob_api.errors import validate
from rljob_operator.resources.launch import Defaults
from rljob_operator.sandboxes.limits import Limits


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

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> Self:
        return cls(
            name=variables["RLJOB_NAME"],
            namespace=variables["RLJOB_NAMESPACE"],
            served=tuple(variables["RLJOB_SERVED_NAMESPACES"].split()),
            defaults=validate(Defaults, json.loads(variables["RLJOB_DEFAULTS"]), "defaults"),
            limits=validate(Limits, json.loads(variables["RLJOB_SANDBOX_POLICY"]), "sandboxPolicy"),
            network_policies=variables["RLJOB_NETWORK_POLICIES"] == "true",
        )
