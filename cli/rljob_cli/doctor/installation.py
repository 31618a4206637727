"""Checks of what every job needs of a cluster."""

import re
from collections.abc import Iterator

from rljob_api import GROUP, PLURAL
from rljob_api.base import Json
from rljob_api.crd import definitions, fields_of
from rljob_cli.cluster import GROUPS
from rljob_cli.doctor.finding import DoctorContext, Finding, Severity

OLDEST_KUBERNETES = (1, 29)
# A group, a resource, a verb, and what needs it.
RIGHTS = [
    (GROUP, PLURAL, "create", "submit"),
    (GROUP, PLURAL, "get", "status"),
    (GROUP, PLURAL, "patch", "suspend"),
    ("", "configmaps", "create", "submit, with local files"),
    ("", "secrets", "create", "submit, with credential files"),
    ("", "configmaps", "get", "episodes and download"),
    *(("", plural, "list", "runs") for plural in ("configmaps", "persistentvolumeclaims")),
    (GROUP, PLURAL, "delete", "delete"),
    *(("", plural, "delete", "delete --with-data") for plural in ("configmaps", "persistentvolumeclaims")),
    ("", "pods", "list", "logs"),
    ("", "pods/log", "get", "logs"),
    *(("", "pods", verb, "episodes and download") for verb in ("create", "get", "delete")),
    *(("", "pods/exec", verb, "episodes and download") for verb in ("create", "get")),
]


def kubernetes(patient: DoctorContext) -> Iterator[Finding]:
    version = (patient.cluster.get("/version") or {}).get("gitVersion", "")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_KUBERNETES:
        yield Severity.PROBLEM, f"It is {version}, and RLJob needs {'.'.join(map(str, OLDEST_KUBERNETES))} or later."
    else:
        yield Severity.OK, version


def crd(patient: DoctorContext) -> Iterator[Finding]:
    if patient.cluster.get(GROUPS[PLURAL]) is None:
        yield Severity.PROBLEM, "It is not installed. Install the chart: helm install rljob helm/rljob"
        return
    lacking: list[str] = []
    for ours in definitions():
        live = patient.cluster.get(
            f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{ours['metadata']['name']}"
        )
        lacking += sorted(fields_of(ours) - fields_of(live)) if live else [ours["spec"]["names"]["kind"]]
    if lacking:
        yield Severity.WARNING, f"They are older than this command, and lack {lacking[0]}. Upgrade the chart."
    else:
        yield Severity.OK, "They have every field that this command knows."


def operator(patient: DoctorContext) -> Iterator[Finding]:
    namespace = patient.cluster.namespace
    if not patient.deployments("rljob-operator"):
        yield Severity.PROBLEM, "It is not installed. Install the chart: helm install rljob helm/rljob"
        return
    if not (found := patient.operators()):
        yield Severity.PROBLEM, f"No release serves {namespace}. Add it to the chart's namespaces."
    if len(found) > 1:
        yield Severity.PROBLEM, f"{len(found)} releases serve {namespace}. Keep one, or give each its own namespaces."
    yield from map(_availability, found)


def kuberay(patient: DoctorContext) -> Iterator[Finding]:
    if patient.cluster.get("/apis/ray.io/v1") is None:
        yield Severity.PROBLEM, "It is not installed. The README has the command."
    elif found := patient.deployments("kuberay-operator"):
        yield from map(_availability, found)
    else:
        yield Severity.UNKNOWN, "Its CRDs are here, but no Deployment has its name. A provider may run it out of sight."


def _availability(deployment: Json) -> Finding:
    name, namespace = deployment["metadata"]["name"], deployment["metadata"]["namespace"]
    if deployment["status"].get("availableReplicas"):
        return (
            Severity.OK,
            f"{namespace}/{name} runs {deployment['spec']['template']['spec']['containers'][0]['image']}.",
        )
    return Severity.PROBLEM, f"It has no pod that is ready. See: kubectl describe deployment {name} -n {namespace}"


def namespace(patient: DoctorContext) -> Iterator[Finding]:
    name = patient.cluster.namespace
    if (found := patient.cluster.get(f"/api/v1/namespaces/{name}")) is None:
        yield Severity.PROBLEM, f"There is no {name}. Choose one with -n, or: kubectl create namespace {name}"
    elif found["status"].get("phase") != "Active":
        yield Severity.PROBLEM, f"{name} is being deleted."
    else:
        yield Severity.OK, name


def rights(patient: DoctorContext) -> Iterator[Finding]:
    lacking = [right for right in RIGHTS if not _may(patient, *right[:3])]
    for _, resource, verb, use in lacking:
        verdict = Severity.PROBLEM if use == "submit" else Severity.WARNING
        yield verdict, f"You may not {verb} {resource} here. That is needed for {use}."
    if not lacking:
        yield Severity.OK, "You may use every command."


def _may(patient: DoctorContext, group: str, resource: str, verb: str) -> bool:
    resource, _, part = resource.partition("/")
    about = {"namespace": patient.cluster.namespace, "group": group, "resource": resource, "subresource": part}
    question = {"spec": {"resourceAttributes": about | {"verb": verb}}}
    answer = patient.cluster.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", question)
    return bool(answer["status"]["allowed"])


def network(patient: DoctorContext) -> Iterator[Finding]:
    policies = patient.cluster.items(patient.cluster.path("networkpolicies"))
    if general := [each["metadata"]["name"] for each in policies if not each["spec"].get("podSelector")]:
        needed = "a job allows its own traffic and DNS, and no more, so hubs and buckets need a rule of yours"
        yield (
            Severity.WARNING,
            f"The NetworkPolicy {', '.join(general)} covers every pod: {needed}.",
        )
    else:
        yield Severity.OK, "No NetworkPolicy covers every pod."
