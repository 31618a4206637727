"""Builds the NetworkPolicies of a job's own pods.

They keep other pods out, except for the operator, for scrapes of metrics and for the sandboxes' isolation check. They
also let the job's pods reach each other and DNS in a namespace that denies all traffic by default.
"""

from collections.abc import Iterator, Sequence

from rljob_api import sandboxes
from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.ports import Ports
from rljob_api.worker_groups import DRIVER_SIZE, WORKER_ROLES, worker_groups
from rljob_operator.names import EDITION_LABEL, JobRef
from rljob_operator.reconcile.observed import JOB_OWNED_ROLES
from rljob_operator.resources.sandboxes import SANDBOX_ROLE
from rljob_operator.resources.template import BuildContext, build_pod_template, uses_host_network

NON_SANDBOX_ROLES = (*JOB_OWNED_ROLES, "head", *WORKER_ROLES)


def job_policies(
    context: BuildContext, operator_namespace: str, foreign_policies: Sequence[Json], nameservers: Sequence[str] = ()
) -> Iterator[Json]:
    """Yields the job's ingress policy, and an egress policy for each role whose egress is already restricted.

    A job with any pod on the host network gets no policy. `foreign_policies` are the namespace's policies that belong
    to no job. The operator never edits a policy's rules, so each edition of the spec has its own policies.
    """
    job = context.job
    edition = context.spec.edition
    settings_by_role = dict.fromkeys((*JOB_OWNED_ROLES, "head"), context.spec.driver)
    if not context.model_cache_claim:
        del settings_by_role["download"]
    roles = list(settings_by_role.items())
    roles += [(group.role, group.settings) for group in worker_groups(context.spec, context.resolved)]
    if any(uses_host_network(context.spec, settings) for _, settings in roles):
        return  # Such a pod's packets come from its node's address, so no policy could tell them from other traffic.
    pod_labels = [
        (role, build_pod_template(context, role, settings, DRIVER_SIZE, {}, [])["metadata"]["labels"])
        for role, settings in roles
    ]

    def restricted_roles(policy_type: str) -> list[str]:
        """Returns the roles whose pods a foreign policy of this type selects."""
        specs = [policy["spec"] for policy in foreign_policies]
        selectors = [spec.get("podSelector", {}) for spec in specs if policy_type in spec["policyTypes"]]
        selected = (role for role, labels in pod_labels if any(_selects(selector, labels) for selector in selectors))
        return list(dict.fromkeys(selected))

    operator = _namespace_peer(operator_namespace)
    operator["podSelector"] = {"matchLabels": {"app.kubernetes.io/name": "rljob-operator"}}
    ingress = [
        {"from": [job_pods_peer(job, *NON_SANDBOX_ROLES)]},
        {"from": [operator], "ports": _ports(Ports.sync, sandboxes.PORT)},
    ]
    if context.spec.has_sandboxes:
        # A rule that selects the sandboxes would refuse a new one at first, which would then take itself for isolated.
        ingress.append({"ports": _ports(*sandboxes.CANARY_PORTS.values())})
    if not restricted_roles("Ingress"):  # Otherwise the administrator's policies decide who may scrape metrics.
        ingress.append({"ports": _ports(Ports.metrics, Ports.ray_metrics)})
    edition_labels = {JOB_UID_LABEL: job.uid, EDITION_LABEL: edition}
    yield network_policy(job.metadata(f"in-{edition}"), {"matchLabels": edition_labels}, ingress=ingress)
    # An unrestricted pod gets no egress policy, because its first one would cut it off from everything else.
    for role in restricted_roles("Egress"):
        selector = {"matchLabels": edition_labels | {ROLE_LABEL: role}}
        egress = [dns_rule(nameservers), {"to": [job_pods_peer(job, *NON_SANDBOX_ROLES, SANDBOX_ROLE)]}]
        yield network_policy(job.metadata(f"out-{edition}-{role}"), selector, egress=egress)


def dns_rule(nameservers: Sequence[str]) -> Json:
    """Returns an egress rule that allows the cluster's DNS servers, and no others.

    `nameservers` are the addresses in a pod's resolv.conf, such as that of a node-local cache.
    """
    dns_pods = {"key": "k8s-app", "operator": "In", "values": ["kube-dns", "coredns", "node-local-dns"]}
    servers = [
        _namespace_peer("kube-system") | {"podSelector": {"matchExpressions": [dns_pods]}},
        _namespace_peer("openshift-dns"),
    ]
    servers += [{"ipBlock": {"cidr": f"{address}/{128 if ':' in address else 32}"}} for address in nameservers]
    # OpenShift's DNS pods listen on 5353.
    return {
        "to": servers,
        "ports": [{"protocol": protocol, "port": port} for port in (53, 5353) for protocol in ("UDP", "TCP")],
    }


def selected_labels(policies: Sequence[Json]) -> set[str]:
    """Returns the names of the labels by which these policies select pods."""
    specs = [policy["spec"] for policy in policies]
    rules = [rule for spec in specs for direction in ("ingress", "egress") for rule in spec.get(direction) or ()]
    peers = [peer for rule in rules for side in ("from", "to") for peer in rule.get(side) or ()]
    selectors = [part.get("podSelector") or {} for part in (*specs, *peers)]
    by_value = {name for selector in selectors for name in selector.get("matchLabels", {})}
    return by_value | {term["key"] for selector in selectors for term in selector.get("matchExpressions", [])}


def job_pods_peer(job: JobRef, *roles: str) -> Json:
    """Returns a NetworkPolicy peer that matches the job's pods with these roles."""
    role_term = {"key": ROLE_LABEL, "operator": "In", "values": list(roles)}
    return {"podSelector": {"matchLabels": {JOB_UID_LABEL: job.uid}, "matchExpressions": [role_term]}}


def network_policy(metadata: Json, selector: Json, **rules: list[Json]) -> Json:
    """Builds a NetworkPolicy. The keywords `ingress` and `egress` give its rules, and so its policyTypes."""
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata,
        "spec": {"podSelector": selector, "policyTypes": [direction.title() for direction in rules], **rules},
    }


def _namespace_peer(name: str) -> Json:
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}


def _ports(*numbers: int) -> list[Json]:
    return [{"port": number} for number in numbers]


def _selects(selector: Json, labels: Json) -> bool:
    """Returns whether a label selector matches these labels."""

    def term_matches(term: Json) -> bool:
        is_present = labels.get(term["key"]) in term["values"] if "values" in term else term["key"] in labels
        return is_present == (term["operator"] in ("In", "Exists"))

    labels_match = all(labels.get(name) == value for name, value in selector.get("matchLabels", {}).items())
    return labels_match and all(map(term_matches, selector.get("matchExpressions", [])))
