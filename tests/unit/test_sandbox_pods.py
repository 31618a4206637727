import json
from dataclasses import replace

import pytest

from rljob_api.errors import Refusal
from rljob_api.sandboxes import SandboxRequest, SandboxTemplate
from rljob_api.worker_groups import worker_groups
from rljob_cli import manifests, yaml_text
from rljob_operator.names import JobRef
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.sandbox_limits import SandboxLimits
from rljob_operator.resources.sandbox_network import sandbox_policies
from rljob_operator.resources.sandboxes import SandboxPodContext, build_sandbox_pod
from rljob_operator.sandboxes.observed import ObservedSandbox
from tests.support import jobs, needs

CHART = yaml_text.load_documents((needs.ROOT / "helm/rljob/values.yaml").read_text())[0]["sandboxPolicy"]
OF_THE_JOB = {
    "imagePullSecrets": [{"name": "ours"}],
    "envFrom": [{"secretRef": {"name": "HUSH"}}],
    "volumes": [{"name": "HUSH"}],
}


def pod_context(sandbox=None, **chart):
    limits = SandboxLimits.model_validate(CHART | {"helper": {"image": "helper"}} | chart)
    spec = jobs.spec(**jobs.agent(sandbox=sandbox), pod=OF_THE_JOB)
    return SandboxPodContext(
        JobRef("team", "j" * 200, "1234abcd-0"), spec, ObservedPod("driver", "d1", "driver", 1), limits
    )


def built(context, **template):
    return build_sandbox_pod(
        context,
        "0123456789",
        SandboxRequest(shape=SandboxTemplate(**{"environment": "a", "image": "task"} | template), digest="0" * 64),
    )


def test_a_sandbox_gets_its_own_settings_and_of_the_jobs_only_the_pull_secrets():
    own = {
        "runtimeClassName": "gvisor",
        "pod": {"imagePullSecrets": [{"name": "theirs"}]},
        "resources": {"limits": {"cpu": 2}},
    }
    made = built(pod_context(own), cpu="4", memory="100Mi")
    spec = made["spec"]
    assert (
        "HUSH" not in json.dumps(made)
        and spec["automountServiceAccountToken"] is False
        and len(made["metadata"]["name"]) < 64
    )
    assert (spec["runtimeClassName"], spec["imagePullSecrets"]) == ("gvisor", [{"name": "ours"}, {"name": "theirs"}])
    assert spec["containers"][0]["resources"] == {
        "requests": {"memory": "100Mi", "ephemeral-storage": "128Mi"},
        "limits": {"cpu": 2, "memory": "100Mi", "ephemeral-storage": "10Gi"},
    }


@pytest.mark.parametrize(
    ("sandbox", "template", "words", "allowing"),
    [
        ({"runAsUser": 0}, {}, "allowRoot", {"allowRoot": True}),
        ({"egress": {"verifier": "internet"}}, {}, "allowEgress", {"allowEgress": True}),
        (None, {"memory": "65Gi"}, "maxResources allows 64Gi", {"maxResources": {}}),
        ({"resources": {"requests": {"cpu": 17}}}, {}, "17 of cpu", {"maxResources": {"cpu": 17}}),
    ],
)
def test_the_installer_must_allow_root_egress_and_large_sandboxes(sandbox, template, words, allowing):
    with pytest.raises(Refusal, match=words):
        built(pod_context(sandbox), **template)
    assert built(pod_context(sandbox, **allowing), **template)["kind"] == "Pod"


def test_only_the_roles_that_never_connect_to_sandboxes_may_be_on_the_hosts_network():
    on_host = {"pod": {"template": {"spec": {"hostNetwork": True}}}}

    def built_with(**changes):
        return built(replace(pod_context(), spec=jobs.spec(**jobs.agent(), **changes)))

    for changes, role in ((on_host, "driver"), ({"driver": on_host}, "driver"), ({"rollout": on_host}, "rollout")):
        with pytest.raises(Refusal, match=f"The {role} pods have hostNetwork"):
            built_with(**changes)
    assert "hostNetwork" not in built_with(trainer=on_host, inference=on_host)["spec"]


def test_a_driver_cannot_open_an_egress_that_the_manifest_has_not():
    context = pod_context({"egress": {"setup": "allowed", "allow": [{"cidr": "10.1.2.3/32"}]}}, allowEgress=True)

    def opening(egress):
        labels = built(context, egress=egress)["metadata"]["labels"].items()
        found = [
            policy["spec"]
            for policy in sandbox_policies(context)
            if policy["spec"]["podSelector"]["matchLabels"].items() <= labels
        ]
        return json.dumps([policy["egress"] for policy in found if policy.get("egress")])

    assert (opening("none"), opening("internet"), "10.1.2.3" in opening("allowed")) == ("[]", "[]", True)


def ended(code, reason="Error"):
    return {"containerStatuses": [{"name": "main", "state": {"terminated": {"exitCode": code, "reason": reason}}}]}


def waiting(reason, message=""):
    return {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": reason, "message": message}}}]}


TAKEN = {"conditions": [{"type": "DisruptionTarget", "status": "True", "message": "Preempted"}]}


@pytest.mark.parametrize(
    ("status", "gone", "blame"),
    [
        (ended(137, "OOMKilled"), False, "own"),
        (ended(137), False, "own"),
        (ended(137) | TAKEN | {"reason": "Evicted", "message": "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi."}, False, "own"),
        (ended(137) | {"reason": "Evicted", "message": "The node was low on resource: memory."}, False, "lost"),
        (ended(137) | TAKEN, False, "lost"),
        (ended(137), True, "lost"),
        (ended(0, "Completed"), False, "lost"),
        (ended(255, "Unknown"), False, "lost"),
        (ended(128, "StartError"), False, "failed"),
        (waiting("ErrImagePull", "not found"), False, "failed"),
        (waiting("ErrImagePull", "pull QPS exceeded"), False, None),
        (waiting("PodInitializing"), False, None),
    ],
)  # fmt: skip
def test_who_is_to_blame_for_a_sandboxs_end(status, gone, blame):
    made = built(pod_context())
    made["metadata"]["uid"], made["spec"]["nodeName"] = "s1", "node"
    assert ObservedSandbox.of(made | {"status": status}, gone).state.ended == blame


def test_a_rollout_has_no_trainer_and_its_engines_get_the_gpus_that_they_would_share():
    spec = jobs.spec(mode="rollout", trainer={"gpus": 2, "replicas": 3, "pod": {"nodeSelector": {"pool": "h100"}}})
    engines, workers = worker_groups(spec)
    assert (engines.role, engines.gpus, engines.settings.replicas, workers.role) == ("inference", 2, 3, "rollout")
    assert engines.settings.pod.as_written() == {"nodeSelector": {"pool": "h100"}}
    assert (spec.gpus, jobs.spec(mode="rollout", trainer={"gpus": 8}, inference={"gpus": 1}).gpus) == (6, 1)


def test_every_shared_manifest_passes_the_schema_and_the_agents_cannot_train_on_a_group_of_one():
    files = sorted(needs.shared("manifests").glob("*.yaml"))
    assert all(manifests.load(file, []) for file in files) and len(files) > 5
    with pytest.raises(Refusal, match="every advantage would be zero"):
        manifests.load(needs.shared("manifests/swe-agent.yaml"), ["spec.mode=train"])
