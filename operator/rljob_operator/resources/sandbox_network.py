"""Builds the NetworkPolicies of sandboxes. One denies all traffic, and each of the others allows one kind."""

from collections.abc import Iterator

import rljob_sandbox as helper
from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.sandboxes import CANARY_PORTS
from rljob_api.spec.sandboxes import EgressLevel, EgressSpec
from rljob_api.worker_groups import WORKER_ROLES
from rljob_operator.resources.network import dns_rule, job_pods_peer, network_policy
from rljob_operator.resources.sandboxes import EGRESS_LABEL, SANDBOX_ROLE, SandboxPodContext

# The roles of the pods that hold a pool of sandboxes.
POOL_ROLES = ("preflight", "driver")


def sandbox_policies(context: SandboxPodContext) -> Iterator[Json]:
    """Yields a deny-all policy for the namespace's sandboxes, the job's ingress policy, and its egress policies.

    There is one egress policy for each egress level that an environment uses.
    """
    job = context.job
    # This policy has no owner, because a deleted job's sandboxes may outlast the job's own policies by some seconds.
    yield _sandbox_policy({"name": "rljob-sandboxes", "namespace": job.namespace}, {}, ingress=[], egress=[])
    job_labels = {JOB_UID_LABEL: job.uid}
    client_roles = ("rollout",) if context.spec.traits.has_fixed_roles else WORKER_ROLES
    from_clients = {"from": [job_pods_peer(job, *client_roles, *POOL_ROLES)], "ports": [{"port": helper.PORT}]}
    yield _sandbox_policy(job.metadata("ingress"), job_labels, ingress=[from_clients])
    for environment in context.spec.all_environments:
        egress = environment.sandbox_egress or EgressSpec()
        for kind in egress.open_levels:
            label = context.egress_label(environment.name, kind)
            rules = list(_egress_rules(context, egress, kind))
            yield _sandbox_policy(job.metadata(f"egress-{label}"), job_labels | {EGRESS_LABEL: label}, egress=rules)


def _egress_rules(context: SandboxPodContext, egress: EgressSpec, kind: EgressLevel) -> Iterator[Json]:
    yield dns_rule(context.nameservers)
    # A connection to this port of the driver shows that the policy has taken effect.
    yield {"to": [job_pods_peer(context.job, *POOL_ROLES)], "ports": [{"port": CANARY_PORTS[kind]}]}
    for destination in egress.allow:
        yield {"to": [{"ipBlock": {"cidr": destination.cidr}}], "ports": [{"port": port} for port in destination.ports]}
    if kind == "internet":
        for all_addresses in ("0.0.0.0/0", "::/0"):
            is_ipv6 = ":" in all_addresses
            blocked = [cidr for cidr in context.limits.barred if (":" in cidr) == is_ipv6]
            yield {"to": [{"ipBlock": {"cidr": all_addresses, "except": blocked}}]}


def _sandbox_policy(metadata: Json, labels: dict[str, str], **rules: list[Json]) -> Json:
    """Builds a policy that selects the sandbox pods with these labels."""
    return network_policy(metadata, {"matchLabels": {ROLE_LABEL: SANDBOX_ROLE} | labels}, **rules)
