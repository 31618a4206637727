"""The checks that do not depend on a job: the installed components, the namespace, and the user's permissions."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rljob_api import GROUP, PLURAL
from rljob_api.base import Json
from rljob_api.crd import definitions, fields_of
from rljob_cli.cluster import API_PREFIXES
from rljob_cli.doctor.context import DoctorContext, Finding, Severity


class RequiredPermission(NamedTuple):
    """An RBAC permission, with the commands that need it."""

    api_group: str
    resource: str
    verb: str
    needed_for: str


MIN_KUBERNETES_VERSION = (1, 29)
REQUIRED_PERMISSIONS = [
    RequiredPermission(GROUP, PLURAL, "create", "submit"),
    RequiredPermission(GROUP, PLURAL, "get", "status"),
    RequiredPermission(GROUP, PLURAL, "patch", "suspend"),
    RequiredPermission("", "configmaps", "create", "submit, with local files"),
    RequiredPermission("", "secrets", "create", "submit, with credential files"),
    RequiredPermission("", "configmaps", "get", "episodes and download"),
    RequiredPermission("", "configmaps", "list", "runs"),
    RequiredPermission("", "persistentvolumeclaims", "list", "runs"),
    RequiredPermission(GROUP, PLURAL, "delete", "delete"),
    RequiredPermission("", "configmaps", "delete", "delete --with-data"),
    RequiredPermission("", "persistentvolumeclaims", "delete", "delete --with-data"),
    RequiredPermission("", "pods", "list", "logs"),
    RequiredPermission("", "pods/log", "get", "logs"),
    RequiredPermission("", "pods", "create", "episodes and download"),
    RequiredPermission("", "pods", "get", "episodes and download"),
    RequiredPermission("", "pods", "delete", "episodes and download"),
    RequiredPermission("", "pods/exec", "create", "episodes and download"),
    RequiredPermission("", "pods/exec", "get", "episodes and download"),
]


def check_kubernetes_version(context: DoctorContext) -> Iterator[Finding]:
    version = (context.cluster.get("/version") or {}).get("gitVersion", "")
    major_and_minor = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if major_and_minor < MIN_KUBERNETES_VERSION:
        minimum = ".".join(map(str, MIN_KUBERNETES_VERSION))
        yield Severity.PROBLEM, f"It is {version}, and RLJob needs {minimum} or later."
    else:
        yield Severity.OK, version


def check_crds(context: DoctorContext) -> Iterator[Finding]:
    """Checks that the CRDs are installed, and have every field of this release."""
    if context.cluster.get(API_PREFIXES[PLURAL]) is None:
        yield Severity.PROBLEM, "It is not installed. Install the chart: helm install rljob helm/rljob"
        return
    missing: list[str] = []
    for expected in definitions():
        name = expected["metadata"]["name"]
        if installed := context.cluster.get(f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}"):
            missing += sorted(fields_of(expected) - fields_of(installed))
        else:
            missing.append(expected["spec"]["names"]["kind"])
    if missing:
        yield Severity.WARNING, f"They are older than this command, and lack {missing[0]}. Upgrade the chart."
    else:
        yield Severity.OK, "They have every field that this command knows."


def check_operator(context: DoctorContext) -> Iterator[Finding]:
    """Checks that exactly one operator serves the namespace, and that it is available."""
    namespace = context.cluster.namespace
    if not context.deployments("rljob-operator"):
        yield Severity.PROBLEM, "It is not installed. Install the chart: helm install rljob helm/rljob"
        return
    operators = context.operators()
    if not operators:
        yield Severity.PROBLEM, f"No release serves {namespace}. Add it to the chart's namespaces."
    if len(operators) > 1:
        yield (
            Severity.PROBLEM,
            f"{len(operators)} releases serve {namespace}. Keep one, or give each its own namespaces.",
        )
    yield from map(_check_available, operators)


def check_kuberay(context: DoctorContext) -> Iterator[Finding]:
    """Checks that KubeRay's CRDs are installed, and that its operator is available."""
    if context.cluster.get("/apis/ray.io/v1") is None:
        yield Severity.PROBLEM, "It is not installed. The README has the command."
    elif deployments := context.deployments("kuberay-operator"):
        yield from map(_check_available, deployments)
    else:
        yield Severity.UNKNOWN, "Its CRDs are installed, but it has no Deployment here. A cloud provider may manage it."


def _check_available(deployment: Json) -> Finding:
    name = deployment["metadata"]["name"]
    namespace = deployment["metadata"]["namespace"]
    if deployment["status"].get("availableReplicas"):
        image = deployment["spec"]["template"]["spec"]["containers"][0]["image"]
        return Severity.OK, f"{namespace}/{name} runs {image}."
    return Severity.PROBLEM, f"It has no pod that is ready. See: kubectl describe deployment {name} -n {namespace}"


def check_namespace(context: DoctorContext) -> Iterator[Finding]:
    """Checks that the namespace exists, and is not being deleted."""
    name = context.cluster.namespace
    namespace = context.cluster.get(f"/api/v1/namespaces/{name}")
    if namespace is None:
        yield Severity.PROBLEM, f"There is no {name}. Choose one with -n, or: kubectl create namespace {name}"
    elif namespace["status"].get("phase") != "Active":
        yield Severity.PROBLEM, f"{name} is being deleted."
    else:
        yield Severity.OK, name


def check_permissions(context: DoctorContext) -> Iterator[Finding]:
    """Reports each permission that the user lacks. Only being unable to submit a job is a problem."""
    missing = [permission for permission in REQUIRED_PERMISSIONS if not _is_allowed(context, permission)]
    for permission in missing:
        severity = Severity.PROBLEM if permission.needed_for == "submit" else Severity.WARNING
        action = f"{permission.verb} {permission.resource}"
        yield severity, f"You may not {action} here. That is needed for {permission.needed_for}."
    if not missing:
        yield Severity.OK, "You may use every command."


def _is_allowed(context: DoctorContext, permission: RequiredPermission) -> bool:
    resource, _, subresource = permission.resource.partition("/")
    attributes = {
        "namespace": context.cluster.namespace,
        "group": permission.api_group,
        "resource": resource,
        "subresource": subresource,
        "verb": permission.verb,
    }
    request = {"spec": {"resourceAttributes": attributes}}
    review = context.cluster.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", request)
    return bool(review["status"]["allowed"])


def check_network_policies(context: DoctorContext) -> Iterator[Finding]:
    """Warns of NetworkPolicies that select every pod, because they may cut a job off from model hubs and buckets."""
    policies = context.cluster.items(context.cluster.path("networkpolicies"))
    names = [policy["metadata"]["name"] for policy in policies if not policy["spec"].get("podSelector")]
    if names:
        advice = "a job allows only its own traffic and DNS, so add a rule for model hubs and buckets"
        yield Severity.WARNING, f"The NetworkPolicy {', '.join(names)} covers every pod: {advice}."
    else:
        yield Severity.OK, "No NetworkPolicy covers every pod."
