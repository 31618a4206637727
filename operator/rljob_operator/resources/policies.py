"""The NetworkPolicies of sandboxes. One bars everything, and each of the others opens one way."""

from collections.abc import Iterator

import rljob_sandbox as helper
from rljob_api.base import Json
from rljob_api.groups import ROLES
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.sandboxes import CANARIES
from rljob_api.spec.agents import Egress, Reach
from rljob_operator.reconcile.observed import OWN_ROLES
from rljob_operator.resources.network import dns, pods_of, policy
from rljob_operator.resources.sandboxes import EGRESS_LABEL, ROLE, SandboxPodContext


def policies(yard: SandboxPodContext) -> Iterator[Json]:
    # It has no owner, since a deleted job's sandboxes may outlast the job's own policies by some seconds.
    yield _policy({"name": "rljob-sandboxes", "namespace": yard.job.namespace}, {}, ingress=[], egress=[])
    own = {JOB_UID_LABEL: yard.job.uid}
    borrowing = ROLES if yard.spec.entrypoint else ("rollout",)
    workers = {"from": [pods_of(yard.job, *borrowing, *OWN_ROLES)], "ports": [{"port": helper.PORT}]}
    yield _policy(yard.job.metadata("ingress"), own, ingress=[workers])
    for each in yard.spec.borrowers:
        for kind in (egress := each.agent.sandbox.egress if each.agent else Egress()).kinds:
            label = yard.egress_label(each.name, kind)
            ways = list(_ways(yard, egress, kind))
            yield _policy(yard.job.metadata(f"egress-{label}"), own | {EGRESS_LABEL: label}, egress=ways)


def _ways(yard: SandboxPodContext, egress: Egress, kind: Reach) -> Iterator[Json]:
    yield dns(yard.nameservers)
    yield {"to": [pods_of(yard.job, *OWN_ROLES)], "ports": [{"port": CANARIES[kind]}]}
    for each in egress.allow:
        yield {"to": [{"ipBlock": {"cidr": each.cidr}}], "ports": [{"port": port} for port in each.ports]}
    for whole in ("0.0.0.0/0", "::/0") if kind == "internet" else ():
        barred = [each for each in yard.limits.barred if (":" in each) == (":" in whole)]
        yield {"to": [{"ipBlock": {"cidr": whole, "except": barred}}]}


def _policy(metadata: Json, labels: dict[str, str], **ways: list[Json]) -> Json:
    return policy(metadata, {"matchLabels": {ROLE_LABEL: ROLE} | labels}, **ways)
