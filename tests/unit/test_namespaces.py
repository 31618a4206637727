"""What a job's pods take on from the job, the chart and the namespace."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml

from rljob_api.launch import Launch
from rljob_api.quantities import parse_quantity
from rljob_api.status import RLJobStatus
from rljob_operator.names import JobRef
from rljob_operator.resources import cluster, network, storage
from rljob_operator.resources.limits import NamespaceLimits
from tests.support import needs
from tests.support.build_contexts import all_pods, build_context, job, main_container

GIB = 2**30
USUAL = {"default": {"cpu": "500m", "memory": "512Mi"}}


def limits_of(entry=None, quota=()):
    ranges = [{"metadata": {"name": "usual"}, "spec": {"limits": [{"type": "Container", **entry}]}}] if entry else []
    return NamespaceLimits.of(ranges, [{"spec": {"hard": dict.fromkeys(quota, "99")}}])


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (limits_of(), {}),
        (limits_of(quota=["requests.cpu"]), {}),
        (limits_of(USUAL), {"cpu": 4, "memory": 12 * GIB}),
        (limits_of(USUAL | {"max": {"cpu": "2", "memory": "8Gi"}}), {"cpu": 2, "memory": 8 * GIB}),
        (limits_of(USUAL | {"maxLimitRequestRatio": {"cpu": "2"}}), {"cpu": 0.5, "memory": 12 * GIB}),
        (limits_of(quota=["limits.cpu", "limits.memory"]), {"cpu": 1, "memory": 6 * GIB}),
    ],
)
def test_a_limit_is_set_only_where_the_namespace_demands_one(limits, expected):
    fitted = limits.fit({"requests": {"cpu": "250m", "memory": "3Gi"}, "limits": {}})
    assert {name: parse_quantity(value) for name, value in fitted["limits"].items()} == expected


def test_the_jobs_own_resources_go_before_the_charts_and_the_namespaces():
    charts = {"requests": {"cpu": 2, "memory": "1Mi"}, "limits": {"memory": "9Gi"}}
    context = build_context(
        {"resources": {"trainer": charts, "driver": charts}}, trainer={"resources": {"limits": {"cpu": 1}}}
    )
    found = {
        role: main_container(pod)["resources"]
        for role, pod in all_pods(replace(context, limits=limits_of(USUAL))).items()
    }
    assert (found["trainer"]["limits"], "cpu" in found["trainer"]["requests"]) == ({"cpu": 1, "memory": "9Gi"}, False)
    assert found["head"]["requests"] == found["preflight"]["requests"] == {"cpu": 2, "memory": "1024Mi"}
    assert found["rollout"]["requests"]["cpu"] == "250m"


def test_a_jobs_labels_reach_its_children_except_those_by_which_tools_own_things():
    labels = {"team": "a", "volcano.sh/queue-name": "a", "app.kubernetes.io/instance": "app"}
    marks = ["kueue.x-k8s.io/queue-name", "argocd.argoproj.io/tracking-id", "meta.helm.sh/release-name"]
    marks += ["kustomize.toolkit.fluxcd.io/name", "kubectl.kubernetes.io/last-applied-configuration", "rljob.dev/files"]
    body = job(dict.fromkeys(marks, "theirs") | {"owner": "a"})
    body["metadata"]["labels"] = labels | dict.fromkeys(marks, "theirs")
    context = replace(build_context(), job=JobRef.of(body))
    claim = storage.claim(context.job, context.launch, body, RLJobStatus())
    for child in (*all_pods(context).values(), cluster.ray_cluster(context), claim):
        metadata = child["metadata"]
        assert metadata["annotations"]["owner"] == "a" and "theirs" not in json.dumps(metadata)
        assert labels.keys() - metadata["labels"].keys() == (
            {"app.kubernetes.io/instance"} if child is claim else set()
        )


def test_autoscalers_and_meshes_are_asked_to_leave_the_pods_alone():
    for pod in all_pods(build_context()).values():
        assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
        assert pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
        assert pod["metadata"]["labels"]["istio.io/dataplane-mode"] == "none"


def test_only_pods_that_a_save_needs_are_held_and_a_users_own_hook_stays():
    assert [role for role, pod in all_pods(build_context()).items() if "lifecycle" in main_container(pod)] == [
        "head",
        "trainer",
    ]
    own = {"preStop": {"sleep": {"seconds": 1}}}
    context = build_context(pod={"template": {"spec": {"containers": [{"name": "main", "lifecycle": own}]}}})
    assert main_container(all_pods(context)["trainer"])["lifecycle"] == own


def test_only_pods_that_a_save_needs_have_the_long_grace_period():
    periods = {role: pod["spec"]["terminationGracePeriodSeconds"] for role, pod in all_pods(build_context()).items()}
    assert [periods[role] for role in ("driver", "head", "trainer")] == [120] * 3
    assert [periods[role] for role in ("preflight", "inference", "rollout")] == [10] * 3


SLOW_TO_START = """
import signal, subprocess, sys, time
hook = subprocess.Popen(sys.argv[1:])
time.sleep(1.5)
assert hook.poll() is None, "SIGTERM would have been lost"
signal.signal(signal.SIGTERM, print)
assert hook.wait(10) == 0
"""


def test_the_hook_holds_sigterm_back_until_the_first_process_handles_it():
    needs.bubblewrap()
    hook = main_container(all_pods(build_context())["head"])["lifecycle"]["preStop"]["exec"]["command"]
    container = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--unshare-all", "--as-pid-1"]
    subprocess.run([*container, sys.executable, "-c", SLOW_TO_START, *hook], check=True)


def test_a_confined_job_reaches_only_the_clusters_dns():
    deny = {"spec": {"podSelector": {}, "policyTypes": ["Egress"]}}
    _, outward, *_ = network.job_policies(build_context(), "system", [deny], ["169.254.20.10", "fd00::a"])
    assert all(rule["to"] for rule in outward["spec"]["egress"])
    blocks = [peer["ipBlock"]["cidr"] for peer in outward["spec"]["egress"][0]["to"] if "ipBlock" in peer]
    assert blocks == ["169.254.20.10/32", "fd00::a/128"]


@pytest.mark.parametrize(("flags", "names_user"), [([], True), (["--api-versions=security.openshift.io/v1"], False)])
def test_on_openshift_no_pod_names_its_user(flags, names_user):
    command = [needs.ROOT / "tests/rig/tools", "helm", "template", "rljob", needs.ROOT / "helm/rljob", *flags]
    rendered = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    deployment = next(body for body in yaml.safe_load_all(rendered) if body and body["kind"] == "Deployment")
    operator = deployment["spec"]["template"]["spec"]
    variables = {variable["name"]: variable.get("value") for variable in main_container({"spec": operator})["env"]}
    context = build_context(json.loads(variables["RLJOB_DEFAULTS"]))
    context = replace(context, launch=Launch.model_validate_json(context.launch.model_dump_json()))
    for pod in (operator, *(template["spec"] for template in all_pods(context).values())):
        assert ("runAsUser" in pod["securityContext"], pod["securityContext"]["runAsNonRoot"]) == (names_user, True)
    assert json.loads(variables["RLJOB_SANDBOX_POLICY"]).get("assignsUsers", False) != names_user
