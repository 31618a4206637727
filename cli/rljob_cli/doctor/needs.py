"""Checks of what one job needs. Without a manifest, they are of what any job would get."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rljob_api import API_VERSION, KIND, PLURAL
from rljob_api.base import Json
from rljob_api.errors import Failure, validate
from rljob_api.groups import DRIVER_SIZE, worker_groups
from rljob_api.launch import ROLE_LABEL
from rljob_api.quantities import GPU, amount
from rljob_api.spec import RLJobSpec
from rljob_cli.cluster import Denied
from rljob_cli.doctor.finding import DoctorContext, Finding, Severity
from rljob_operator.resources import launch
from rljob_operator.resources.names import JobRef
from rljob_operator.resources.template import BuildContext, template

STORAGE_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
NOBODY = "00000000-0000-0000-0000-000000000000"


def manifest(patient: DoctorContext) -> Iterator[Finding]:
    if job := patient.job:
        metadata = {"generateName": "doctor-"}
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": job.spec.as_written()}
        patient.cluster.create(patient.cluster.path(PLURAL), body, dry_run=True)
        yield Severity.OK, "The API server takes it. To check its model, data and code: rljob check"


def storage(patient: DoctorContext) -> Iterator[Finding]:
    own = patient.job.spec.storage.as_written() if patient.job and patient.job.spec.storage else {}
    wanted = launch.storage_of(own, patient.defaults or launch.Defaults())
    if wanted.get("ephemeral"):
        yield Severity.WARNING, "Nothing is stored, not even the trained model, as storage.ephemeral asks."
    elif uri := wanted.get("uri"):
        yield Severity.UNKNOWN, f"Runs go to {uri}. A job's preflight tests its keys."
    elif claim := wanted.get("claimName"):
        yield _present(patient, "persistentvolumeclaims", claim) or (Severity.OK, f"Runs go to the claim {claim}.")
    elif name := wanted.get("storageClassName") or launch.default_class(patient.cluster.items(STORAGE_CLASSES)):
        fate = "is deleted with the job" if wanted.get("retain") is False else "outlives the job"
        yield Severity.OK, f"A job gets a claim of the StorageClass {name}, which {fate}."
    else:
        yield Severity.PROBLEM, launch.NO_STORAGE


def pods(patient: DoctorContext) -> Iterator[Finding]:
    if not patient.job:
        return
    planned = _planned(patient)
    references = {each for pod, _ in planned for each in _references(pod["spec"])}
    code = patient.job.spec.code
    references |= {("configmaps", code.config_map)} if code and code.config_map else set()
    troubles = [_present(patient, *each) for each in sorted(references)]
    troubles += map(partial(_admission, patient), (pod for pod, _ in planned))
    yield from dict.fromkeys(filter(None, troubles)) or [
        (Severity.OK, "They would be admitted, and all that they name exists.")
    ]


def gpus(patient: DoctorContext) -> Iterator[Finding]:
    nodes = [node for node in patient.cluster.items("/api/v1/nodes") if not node["spec"].get("unschedulable")]
    total, wanted = sum(map(_gpus_of, nodes)), patient.job.spec.gpus if patient.job else 0
    lacking = []
    for pod, count in _planned(patient) if patient.job else []:
        each, role = _limits(pod).get(GPU, 0), pod["metadata"]["labels"][ROLE_LABEL]
        selected = [
            node
            for node in nodes
            if pod["spec"].get("nodeSelector", {}).items() <= node["metadata"].get("labels", {}).items()
        ]
        if not selected or (each and sum(_gpus_of(node) // each for node in selected) < count):
            lacking.append(
                f"{count} {role} pods with {each} GPUs each" + " and that nodeSelector" * (selected != nodes)
            )
    if lacking or wanted > total:
        what = "; ".join(lacking) or f"{wanted} GPUs"
        yield Severity.WARNING, f"The nodes have {total} GPUs, and no room for {what}. The job waits until there is."
    elif not total and not patient.job:
        yield Severity.WARNING, f"No node offers {GPU}. If some have GPUs, install NVIDIA's device plugin."
    else:
        yield Severity.OK, f"The nodes have {total}" + f", and the job asks for {wanted}" * bool(patient.job) + "."


def quota(patient: DoctorContext) -> Iterator[Finding]:
    wanted = {"pods": sum(count for _, count in _planned(patient)) if patient.job else 5}
    wanted[f"requests.{GPU}"] = patient.job.spec.gpus if patient.job else 0
    short = []
    for each in patient.cluster.items(patient.cluster.path("resourcequotas")):
        for name, hard in each["spec"].get("hard", {}).items():
            need, used = wanted.get(name.removeprefix("count/"), 0), each["status"].get("used", {}).get(name, 0)
            if need and need > (left := amount(hard) - amount(used)):
                verdict = Severity.PROBLEM if need > amount(hard) else Severity.WARNING
                short.append(
                    (verdict, f"{each['metadata']['name']} leaves {left:g} of {name}, and a job needs {need}.")
                )
    yield from short or [(Severity.OK, "None is short of pods or GPUs.")]


def _planned(patient: DoctorContext) -> list[tuple[Json, int]]:
    """Each kind of pod, and how many of it. What the preflight would estimate is left at its least."""
    assert patient.job
    metadata = {"namespace": patient.cluster.namespace, "name": patient.job.metadata.name, "uid": NOBODY}
    job = {"metadata": metadata, "spec": patient.job.spec.as_written()}
    settings = launch.launch_of(job, patient.defaults or launch.Defaults())
    plan = BuildContext(JobRef.of(job), spec := validate(RLJobSpec, settings.spec, "spec"), settings, 1)
    roles = [("driver", spec.driver, DRIVER_SIZE, 2)]
    roles += [
        (each.role, each.settings, replace(DRIVER_SIZE, gpus=each.gpus), each.settings.replicas)
        for each in worker_groups(spec)
    ]
    return [(template(plan, role, own, size, {"image": "unknown"}, []), count) for role, own, size, count in roles]


def _references(pod: Json) -> Iterator[tuple[str, str]]:
    named = [("secrets", each) for each in pod.get("imagePullSecrets", [])]
    for container in pod["containers"] + pod.get("initContainers", []):
        for source in container.get("envFrom", []) + [each.get("valueFrom", {}) for each in container.get("env", [])]:
            named += [("secrets", source.get(key)) for key in ("secretRef", "secretKeyRef")]
            named += [("configmaps", source.get(key)) for key in ("configMapRef", "configMapKeyRef")]
    for volume in pod["volumes"]:
        named += [("secrets", volume.get("secret")), ("configmaps", volume.get("configMap"))]
        named += [("persistentvolumeclaims", volume.get("persistentVolumeClaim"))]
    for plural, each in named:
        if (
            each
            and not each.get("optional")
            and (name := each.get("name") or each.get("secretName") or each.get("claimName"))
        ):
            yield plural, name


def _present(patient: DoctorContext, plural: str, name: str) -> Finding | None:
    try:
        found = patient.cluster.get(patient.cluster.path(plural, name))
    except Denied:
        return Severity.UNKNOWN, f"You may not look for {plural}/{name}."
    return None if found else (Severity.PROBLEM, f"{plural}/{name} does not exist in {patient.cluster.namespace}.")


def _admission(patient: DoctorContext, pod: Json) -> Finding | None:
    body = pod | {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": "rljob-doctor"}}
    try:
        patient.cluster.create(patient.cluster.path("pods"), body, dry_run=True)
    except Failure as failure:
        if "cannot create resource" in failure.message:
            return Severity.UNKNOWN, "You may not create pods, so whether they would be admitted is open."
        return Severity.WARNING if "exceeded quota" in failure.message else Severity.PROBLEM, failure.message
    return None


def _limits(pod: Json) -> Json:
    return dict(pod["spec"]["containers"][0]["resources"]["limits"])


def _gpus_of(node: Json) -> int:
    return int(amount(node["status"].get("allocatable", {}).get(GPU, 0)))
