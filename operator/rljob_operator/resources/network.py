"""The NetworkPolicies of a job's own pods: others stay out, and a namespace that denies all lets the job work."""

from collections.abc import Iterator, Sequence

from rljob_api import sandboxes
from rljob_api.base import Json
from rljob_api.groups import DRIVER_SIZE, ROLES, worker_groups
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.ports import Ports
from rljob_operator.reconcile.observed import OWN_ROLES
from rljob_operator.resources.names import EDITION_LABEL, JobRef
from rljob_operator.resources.sandboxes import ROLE
from rljob_operator.resources.template import BuildContext, template

EVERY_ROLE = (*OWN_ROLES, "head", *ROLES)


def policies(
    plan: BuildContext, operator_namespace: str, others: Sequence[Json], nameservers: Sequence[str] = ()
) -> Iterator[Json]:
    """`others` are the namespace's own policies. The operator edits none, so each edition of the spec has its own."""
    roles = dict.fromkeys((*OWN_ROLES, "head"), plan.spec.driver)
    roles |= {group.role: group.settings for group in worker_groups(plan.spec, plan.resolved)}
    if any(map(plan.on_host, roles.values())):
        return  # Such a pod's packets come from its node, and no policy could tell them from others'.
    labels = {role: template(plan, role, own, DRIVER_SIZE, {}, [])["metadata"]["labels"] for role, own in roles.items()}

    def confined(way: str) -> list[str]:
        selectors = [each["spec"].get("podSelector", {}) for each in others if way in each["spec"]["policyTypes"]]
        return [role for role in roles if any(_selects(each, labels[role]) for each in selectors)]

    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "rljob-operator"}},
    }
    ingress = [
        {"from": [pods_of(plan.job, *EVERY_ROLE)]},
        {"from": [operator], "ports": _ports(Ports.sync, sandboxes.PORT)},
        {"from": [pods_of(plan.job, ROLE)], "ports": _ports(*sandboxes.CANARIES.values())},
    ]
    if not confined("Ingress"):  # Else who may scrape is for the administrator to say.
        ingress.append({"ports": _ports(Ports.metrics, Ports.ray_metrics)})
    edition = {"matchLabels": {JOB_UID_LABEL: plan.job.uid, EDITION_LABEL: plan.spec.edition}}
    yield policy(plan.job.metadata(f"in-{plan.spec.edition}"), edition, ingress=ingress)
    # For a pod that no policy confines, this one would be the first, and cut it off from everything else.
    for role in confined("Egress"):
        selector = {"matchLabels": edition["matchLabels"] | {ROLE_LABEL: role}}
        egress = [dns(nameservers), {"to": [pods_of(plan.job, *EVERY_ROLE, ROLE)]}]
        yield policy(plan.job.metadata(f"out-{plan.spec.edition}-{role}"), selector, egress=egress)


def dns(nameservers: Sequence[str]) -> Json:
    """The way to the cluster's DNS, and to no other. `nameservers` are a pod's own, such as a cache on its node."""

    def namespace(name: str) -> Json:
        return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}

    usual = {"key": "k8s-app", "operator": "In", "values": ["kube-dns", "coredns", "node-local-dns"]}
    servers = [namespace("kube-system") | {"podSelector": {"matchExpressions": [usual]}}, namespace("openshift-dns")]
    servers += [{"ipBlock": {"cidr": f"{address}/{128 if ':' in address else 32}"}} for address in nameservers]
    # OpenShift's pods listen on 5353.
    return {
        "to": servers,
        "ports": [{"protocol": name, "port": port} for port in (53, 5353) for name in ("UDP", "TCP")],
    }


def selected_labels(policies: Sequence[Json]) -> set[str]:
    """The names of the labels by which these policies choose pods."""
    specs = [policy["spec"] for policy in policies]
    rules = [rule for spec in specs for way in ("ingress", "egress") for rule in spec.get(way) or ()]
    peers = [peer for rule in rules for side in ("from", "to") for peer in rule.get(side) or ()]
    selectors = [part.get("podSelector") or {} for part in (*specs, *peers)]
    by_value = {name for selector in selectors for name in selector.get("matchLabels", {})}
    return by_value | {term["key"] for selector in selectors for term in selector.get("matchExpressions", [])}


def pods_of(job: JobRef, *roles: str) -> Json:
    among = {"key": ROLE_LABEL, "operator": "In", "values": list(roles)}
    return {"podSelector": {"matchLabels": {JOB_UID_LABEL: job.uid}, "matchExpressions": [among]}}


def policy(metadata: Json, selector: Json, **ways: list[Json]) -> Json:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata,
        "spec": {"podSelector": selector, "policyTypes": [each.title() for each in ways], **ways},
    }


def _ports(*numbers: int) -> list[Json]:
    return [{"port": each} for each in numbers]


def _selects(selector: Json, labels: Json) -> bool:
    def holds(term: Json) -> bool:
        found = labels.get(term["key"]) in term["values"] if "values" in term else term["key"] in labels
        return found == (term["operator"] in ("In", "Exists"))

    named = all(labels.get(name) == value for name, value in selector.get("matchLabels", {}).items())
    return named and all(map(holds, selector.get("matchExpressions", [])))
