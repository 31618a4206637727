"""What keeps one job from another, and from the operator."""

import json
from dataclasses import replace

import pytest
from pydantic import ValidationError

from rljob_api import sync
from rljob_api.errors import Refusal
from rljob_api.outcome import Outcome
from rljob_api.ports import Ports
from rljob_api.status import ALERT_TYPES, Phase
from rljob_operator.reconcile.observed import DriverContact, ObservedCluster, ObservedPod
from rljob_operator.resources import cluster, network, pods
from tests.support import jobs
from tests.support.build_contexts import RESOLVED, UID, all_pods, build_context, env, main_container
from tests.support.decisions import CLUSTER, RUNNING, attempt_pods, reconcile

ON_HOST = {"template": {"spec": {"hostNetwork": True}}}
QUEUED = {"kueue.x-k8s.io/queue-name": "team"}


def test_a_template_cannot_move_a_pod_or_pass_it_off_as_anothers():
    labels = {"ray.io/cluster": "theirs", "rljob.dev/job-uid": "theirs", "rljob.dev/edition": "theirs"}
    metadata = {"labels": labels, "name": "theirs", "namespace": "theirs", "ownerReferences": [{"uid": "theirs"}]}
    assert "theirs" not in json.dumps(all_pods(build_context(pod={"template": {"metadata": metadata}})))


def test_no_text_of_the_users_reaches_a_command_line():
    text = "$(touch pwned)"
    settings = {"env": [{"name": "A", "value": text}], "nodeSelector": {text: text}, "image": text}
    spec = jobs.NO_MODEL | {
        "entrypoint": {"command": [text]},
        "pod": settings,
        "trainer": {"resources": {"limits": {text: 1}}},
    }
    ray = cluster.ray_cluster(context := build_context(**spec))["spec"]
    lines = [group["rayStartParams"] for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"])]
    lines += [
        (main_container(pod).get("command"), main_container(pod).get("args")) for pod in all_pods(context).values()
    ]
    assert "pwned" not in json.dumps(lines)


def test_on_the_hosts_network_no_two_roles_share_a_port_and_the_operator_finds_the_drivers():
    context = build_context(resolved=RESOLVED.updated(movable_ports=True), pod=ON_HOST)
    found = all_pods(context)
    declared = [port["containerPort"] for pod in found.values() for port in main_container(pod).get("ports", [])]
    assert len(declared) == len(set(declared)) == 12
    ray = cluster.ray_cluster(context)["spec"]
    started = [group["rayStartParams"] for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"])]
    fixed = [port for params in started for name, port in params.items() if name.endswith("port") and port != "0"]
    assert len(fixed) == len(set(fixed)) == 19
    assert env(found["driver"])["RLJOB_RAY_HEAD"] == f"head:{started[0]['port']}"
    assert {pod["spec"]["dnsPolicy"] for pod in found.values()} == {"ClusterFirstWithHostNet"}
    found["driver"]["metadata"]["uid"] = "driver"
    assert (
        ObservedPod.of(found["driver"]).sync_port
        == Ports.from_env(env(found["driver"])).sync
        == Ports.on_host(UID, "driver").sync
    )
    assert "RLJOB_FIRST_PORT" not in env(pods.driver_pod(build_context(pod=ON_HOST), "head")), (
        "an older image cannot move"
    )


def policy(selector, *ways):
    return {"spec": {"podSelector": selector, "policyTypes": ways}}


def trainers(operator):
    return {"matchExpressions": [{"key": "rljob.dev/role", "operator": operator, "values": ["trainer"]}]}


@pytest.mark.parametrize(
    ("others", "let_out", "scraped"),
    [
        ([], "", True),
        ([policy({"matchLabels": {"app": "other"}}, "Ingress", "Egress")], "", True),
        ([policy({}, "Ingress")], "", False),
        ([policy(trainers("In"), "Egress")], "trainer", True),
        ([policy(trainers("NotIn"), "Egress")], "preflight driver head inference rollout", True),
    ],
)
def test_a_job_opens_only_what_the_namespace_has_closed_to_it(others, let_out, scraped):
    context = build_context()
    inward, *outward = (body["spec"] for body in network.job_policies(context, "system", others))
    assert [spec["podSelector"]["matchLabels"]["rljob.dev/role"] for spec in outward] == let_out.split()
    assert [rule["ports"] for rule in inward["ingress"] if "from" not in rule] == [
        [{"port": 8710}, {"port": 8080}]
    ] * scraped
    assert all(
        inward["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        for pod in all_pods(context).values()
    )
    assert not list(network.job_policies(build_context(trainer={"pod": ON_HOST}), "system", others))


def test_kueue_counts_the_driver_and_the_sandboxes_and_a_kept_cluster_keeps_its_token():
    spec = jobs.agent(sandbox={"resources": {"limits": {"memory": "1Gi"}}}) | {"sandboxes": {"max": 50}}
    made = cluster.ray_cluster(context := replace(build_context(**spec), queue_labels=QUEUED), 20)
    held = {group["groupName"]: group for group in made["spec"]["workerGroupSpecs"] if not group["maxReplicas"]}
    assert {role: group["replicas"] for role, group in held.items()} == {"driver": 1, "sandbox": 20}
    assert main_container(held["sandbox"]["template"])["resources"] == {"requests": {"cpu": "100m", "memory": "1Gi"}}
    assert all(group["maxReplicas"] for group in cluster.ray_cluster(build_context(**spec))["spec"]["workerGroupSpecs"])

    made["metadata"] |= {"uid": "ray", "generation": 2, "creationTimestamp": "2026-01-01T00:00:00Z"}
    held["driver"]["template"]["spec"]["nodeSelector"] = {"flavor": "spot"}
    driver = pods.driver_pod(replace(context, attempt=2, cluster=ObservedCluster.of(made)), "head")
    secrets = [env(driver)[name]["secretKeyRef"]["name"][-6:] for name in ("RAY_AUTH_TOKEN", "RLJOB_SYNC_KEY")]
    assert (secrets, driver["spec"]["nodeSelector"]) == (["keys-1", "keys-2"], {"flavor": "spot"})
    assert [owner["uid"] for owner in driver["metadata"]["ownerReferences"] if owner["controller"]] == ["ray"]
    driver["metadata"]["uid"] = "driver"
    assert ObservedPod.of(driver).owner == UID


def test_a_spec_past_its_limit_is_refused():
    assert build_context(pod={"env": [{"name": "A", "value": "x" * 890 * 2**10}]})
    with pytest.raises(Refusal, match="the limit is 900 KiB"):
        build_context(pod={"env": [{"name": "A", "value": "x" * 900 * 2**10}]})


@pytest.mark.parametrize("progress", [{"step": 2**63}, {"step": -1}, {"lastStepTime": "2026-01-01T00:00:00"}])
def test_a_report_that_no_status_could_hold_is_refused(progress):
    with pytest.raises(ValidationError):
        sync.DriverReport.model_validate({"progress": progress})


def test_whatever_a_driver_reports_the_status_stays_small():
    long, saved = "\U0001f600" * 4096, {"step": 2**53, "uri": "\U0001f600" * 4096}
    alerts = [{"type": kind, "reason": long, "message": long} for kind in (*ALERT_TYPES, *map(str, range(100)))]
    progress = {"checkpoint": {"latest": saved, "best": saved}, "export": long, "reward": 1e308}
    report = sync.DriverReport.model_validate(
        {"running": True, "progress": progress, "alerts": alerts, "trouble": alerts[3]}
    )
    status = reconcile(RUNNING, attempt_pods(), [CLUSTER], contact=DriverContact("driver-1", report)).status
    assert status.phase == Phase.RUNNING and len(status.model_dump_json().encode()) < 100 * 2**10


def test_no_pod_gets_a_meshs_sidecar():
    for pod in all_pods(build_context()).values():
        assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
        assert pod["metadata"]["annotations"]["linkerd.io/inject"] == "disabled"


def test_what_a_newer_driver_adds_to_its_report_or_its_verdict_is_ignored():
    added = {"added": {"later": 1}}
    assert sync.DriverReport.model_validate(added | {"progress": added | {"step": 3}}).progress.step == 3
    verdict = added | {"result": "Done", "reason": "Passed", "resolved": RESOLVED.to_json() | added}
    assert Outcome.model_validate(verdict).resolved == RESOLVED
