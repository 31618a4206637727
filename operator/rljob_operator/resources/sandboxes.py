"""A sandbox's pod. It has nothing of the job's: no token, no Secret and no volume."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import rljob_sandbox as helper
from rljob_api import GROUP
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.launch import CONTAINER
from rljob_api.quantities import amount
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxRequest, SandboxTemplate
from rljob_api.spec import EnvironmentSpec, RLJobSpec, SandboxSpec
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.merge import merge
from rljob_operator.resources.names import JobRef
from rljob_operator.resources.template import NO_MESH, RESTRICTED, STAY, USER
from rljob_operator.sandboxes.limits import Limits

ROLE, EGRESS_LABEL = "sandbox", f"{GROUP}/egress"
USUAL_REQUESTS: dict[str, int | str] = {"cpu": "100m", "memory": "256Mi", "ephemeral-storage": "128Mi"}
# The helper's own copy needs room, however little the task is given.
HELPER_RESOURCES = {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "500m", "memory": "256Mi"}}
# Package managers need root's usual capabilities. This one would let it forge packets.
AS_ROOT = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["NET_RAW"]}}
INCOMING = "/rljob/agent"


@dataclass(frozen=True)
class SandboxPodContext:
    """All that the sandboxes of one preflight or driver are built from."""

    job: JobRef
    spec: RLJobSpec
    owner: ObservedPod
    limits: Limits
    placement: Json = field(default_factory=dict)
    """Where Kueue has admitted them."""
    nameservers: Sequence[str] = ()
    selected_labels: Collection[str] = ()
    """The labels by which the namespace's NetworkPolicies choose pods."""

    @property
    def inherited_labels(self) -> dict[str, str]:
        """The job's, except any that could open a sandbox's network or bring it a cloud's credentials."""
        own = self.job.own_labels.items()
        return {name: value for name, value in own if name not in self.selected_labels and "identity" not in name}

    def pod_name(self, name: str) -> str:
        return f"{self.job.name_of(ROLE, self.owner.attempt)}-{name}"

    def egress_label(self, environment: str, kind: str) -> str:
        """It follows from the environment's name and settings, since an edit may change a benchmark's."""
        found = next((each for each in self.spec.borrowers if each.name == environment), None)
        if found is None:
            return kind
        egress = found.agent.sandbox.egress.model_dump_json() if found.agent else ""
        return f"{hashlib.sha256((environment + egress).encode()).hexdigest()[:8]}-{kind}"


def pod(yard: SandboxPodContext, name: str, want: SandboxRequest) -> Json:
    environment = next((each for each in yard.spec.borrowers if each.name == want.shape.environment), None)
    if not (environment and (settings := environment.sandbox)):
        message = f"Environment {want.shape.environment} has sandboxes, so this job's own manifest must list it."
        raise Refusal(Reason.SANDBOX_REFUSED, message)
    _require_allowed(environment, settings, yard.limits)
    tool, user = yard.limits.helper.to_json(), settings.run_as_user
    volumes = tool.pop("volumes")
    writable, agent = list(helper.WRITABLE), environment.agent.image if environment.agent else None
    given = [helper.HELPER, *([helper.AGENT] if agent else [])]
    common = {
        "resources": _resources(want.shape, settings, yard.limits),
        "securityContext": RESTRICTED if user else AS_ROOT,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    install = {
        "name": "helper",
        "command": ["python", "-m", "rljob_sandbox", "install", helper.HELPER],
        "volumeMounts": [_mount(helper.HELPER)],
        "resources": HELPER_RESOURCES,
    }
    copy = {
        "name": "agent",
        "image": agent,
        "command": helper.command("copy", helper.AGENT, INCOMING),
        "volumeMounts": [_mount(helper.HELPER), _mount(helper.AGENT) | {"mountPath": INCOMING}],
    }
    main = {
        "name": CONTAINER,
        "command": helper.command("serve", name, want.digest),
        "volumeMounts": [*(_mount(path) | {"readOnly": True} for path in given), *map(_mount, writable)],
    }
    image = {"image": want.shape.image} if want.shape.image else tool | {"workingDir": helper.WORKSPACE}
    labels = {EGRESS_LABEL: yard.egress_label(environment.name, want.shape.egress)}
    owner = {"apiVersion": "v1", "kind": "Pod", "name": yard.owner.name, "uid": yard.owner.uid, "controller": True}
    metadata = {
        "name": yard.pod_name(name),
        "namespace": yard.job.namespace,
        "labels": yard.inherited_labels | yard.job.labels(ROLE, yard.owner.attempt) | labels,
        "ownerReferences": [owner],
    }
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": yard.spec.pod.image_pull_secrets,
        "securityContext": {
            "runAsNonRoot": user > 0,
            **({} if yard.limits.assigns_users and user == USER else {"runAsUser": user, "runAsGroup": user}),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "initContainers": [merge(tool, common | install), *([common | copy] if agent else [])],
        "containers": [merge(image, common | main)],
        "volumes": [*volumes, *({"name": _mount(path)["name"], "emptyDir": {}} for path in (*given, *writable))],
        **({"runtimeClassName": settings.runtime_class_name} if settings.runtime_class_name else {}),
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": merge(merge(STAY, metadata), NO_MESH),
        "spec": merge(merge(spec, settings.pod.as_written()), yard.placement),
    }


def largest(spec: RLJobSpec) -> Json:
    """A pod that requests as much as any of the job's sandboxes, for Kueue to count. Few queues list disk."""
    settings = [each.sandbox for each in spec.borrowers if each.sandbox]
    asked = [USUAL_REQUESTS | each.resources.limits | each.resources.requests for each in settings]
    names = {name for each in asked for name in each} - {"ephemeral-storage"}
    most = {name: max((each[name] for each in asked if name in each), key=amount) for name in sorted(names)}
    places = [each.pod.as_written() for each in settings]
    container = {"name": CONTAINER, "image": "never-started", "resources": {"requests": most}}
    return {"spec": {"containers": [container]} | (places[0] if places.count(places[0]) == len(places) else {})}


def _require_allowed(environment: EnvironmentSpec, settings: SandboxSpec, limits: Limits) -> None:
    egress = environment.agent and environment.agent.sandbox.egress.kinds
    for barred, what, value in (
        (settings.run_as_user == 0 and not limits.allow_root, "to run as root", "allowRoot"),
        (egress and not limits.allow_egress, "for egress", "allowEgress"),
    ):
        if barred:
            raise Refusal(
                Reason.SANDBOX_REFUSED,
                f"The sandboxes of environment {environment.name} ask {what}. "
                f"Whoever installed the chart can allow that with sandboxPolicy.{value}=true.",
            )


def _resources(shape: SandboxTemplate, settings: SandboxSpec, limits: Limits) -> Json:
    given, most = settings.resources, shape.limits(settings)
    most |= {name: value for name, value in given.requests.items() if amount(value) > amount(most.get(name, value))}
    for name, allowed in limits.max_resources.items():
        if amount(most.get(name, 0)) > amount(allowed):
            raise Refusal(
                Reason.SANDBOX_REFUSED,
                f"A sandbox of environment {shape.environment} asks for {most[name]} of {name}, "
                f"and the chart's sandboxPolicy.maxResources allows {allowed}. Lower sandbox.resources.limits.",
            )
    # With a limit and no request, Kubernetes requests the limit.
    usual = {name: min(value, most[name], key=amount) for name, value in USUAL_REQUESTS.items()}
    requests = {name: value for name, value in usual.items() if name not in given.limits}
    return {"requests": requests | given.requests, "limits": most}


def _mount(path: str) -> Json:
    return {"name": f"rljob-{path.rpartition('/')[2]}", "mountPath": path}
