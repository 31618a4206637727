"""The objects that a job becomes."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob_api.errors import Refusal
from rljob_api.launch import FILES_ANNOTATION
from rljob_api.status import ResourceEstimate
from rljob_operator.names import JobRef
from rljob_operator.resources import cluster, keys, origin, pods
from rljob_operator.resources.launch import ChartDefaults, build_launch
from tests.support import jobs
from tests.support.build_contexts import RESOLVED, UID, all_pods, build_context, env, job, main_container


def test_the_users_pod_settings_reach_every_pod_over_the_charts():
    defaults = {
        "pod": {
            "image": "ours",
            "env": [{"name": "A", "value": "chart"}, {"name": "B", "value": "chart"}],
            "tolerations": [{"key": "t1"}],
        }
    }
    settings = {
        "image": "mine",
        "imagePullSecrets": [{"name": "pull"}],
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
        "envFrom": [{"secretRef": {"name": "tokens"}}],
        "volumes": [{"name": "data", "emptyDir": {}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "nodeSelector": {"pool": "a"},
        "tolerations": [{"key": "t2"}],
        "serviceAccountName": "trainer",
        "template": {
            "metadata": {"annotations": {"network": "ib"}, "labels": {"rljob.dev/role": "forged"}},
            "spec": {
                "restartPolicy": "Always",
                "securityContext": {"runAsUser": None},
                "containers": [{"name": "side"}, {"name": "main", "workingDir": "/w"}],
            },
        },
    }
    found = all_pods(build_context(defaults, pod=settings, trainer={"pod": {"nodeSelector": {"pool": "b"}}}))
    assert len(found) == 6
    for role, pod in found.items():
        spec = pod["spec"]
        assert (main_container(pod)["image"], main_container(pod)["envFrom"], main_container(pod)["workingDir"]) == (
            "mine",
            settings["envFrom"],
            "/w",
        )
        assert {key: env(pod)[key] for key in "AB"} == {"A": settings["env"][0]["valueFrom"], "B": "chart"}
        assert settings["volumes"][0] in spec["volumes"]
        assert settings["volumeMounts"][0] in main_container(pod)["volumeMounts"]
        assert spec["nodeSelector"] == {"pool": "b" if role == "trainer" else "a"}
        assert spec["tolerations"] == [{"key": "t1"}, {"key": "t2"}]
        assert (spec["serviceAccountName"], spec["imagePullSecrets"]) == ("trainer", [{"name": "pull"}])
        assert pod["metadata"]["annotations"]["network"] == "ib"
        assert "runAsUser" not in spec["securityContext"]
        assert (pod["metadata"]["labels"]["rljob.dev/role"], spec["restartPolicy"]) == (role, "Never")


def test_every_pod_has_shared_memory_and_no_credentials_and_every_ray_node_has_the_token():
    for role, pod in all_pods(build_context()).items():
        assert {"name": "rljob-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "512Mi"}} in pod["spec"]["volumes"]
        assert pod["spec"]["automountServiceAccountToken"] is False
        assert env(pod)["RAY_USAGE_STATS_ENABLED"] == "0"
        assert ("RAY_AUTH_TOKEN" in env(pod)) == (env(pod).get("RAY_AUTH_MODE") == "token") == (role != "preflight")
        assert ("RLJOB_SYNC_KEY" in env(pod)) == (role == "driver")


def test_gpus_and_resources():
    trainer = {"replicas": 2, "gpus": 8, "resources": {"limits": {"memory": "1Gi", "rdma/ib": 1}}}
    context = build_context(trainer=trainer, inference={"gpus": 4, "tensorParallel": 2})
    found = all_pods(context)
    assert main_container(found["trainer"])["resources"] == {
        "requests": {"cpu": "8", "nvidia.com/gpu": 8},
        "limits": {"memory": "1Gi", "rdma/ib": 1, "nvidia.com/gpu": 8},
    }
    assert {
        role: main_container(pod)["resources"]["limits"].get("nvidia.com/gpu")
        for role, pod in found.items()
        if role != "trainer"
    } == {
        "inference": 4,
        **dict.fromkeys(["preflight", "driver", "head", "rollout"]),
    }
    group = cluster.ray_cluster(context)["spec"]["workerGroupSpecs"][0]
    assert (group["replicas"], group["rayStartParams"]["resources"]) == (2, "'{\"rljob_trainer\": 8}'")


def test_the_preflights_estimate_sets_the_requests():
    needs = RESOLVED.needs | {"trainer": ResourceEstimate(memory_mib=5000, disk_mib=700)}
    found = all_pods(build_context(resolved=RESOLVED.updated(needs=needs)))
    assert main_container(found["trainer"])["resources"]["requests"] == {
        "cpu": "250m",
        "memory": "5000Mi",
        "ephemeral-storage": "700Mi",
    }


def test_later_pods_run_the_image_that_the_preflight_did():
    found = all_pods(
        build_context(resolved=RESOLVED.updated(image="ours@sha256:1"), rollout={"pod": {"image": "other"}})
    )
    assert [main_container(found[role])["image"] for role in ("driver", "trainer", "rollout")] == [
        "ours@sha256:1",
        "ours@sha256:1",
        "other",
    ]


def test_keys_differ_by_purpose_and_attempt():
    assert (
        len(
            {
                key
                for number in (1, 2)
                for key in keys.attempt_secret(build_context(attempt=number), "k")["stringData"].values()
            }
        )
        == 4
    )


@given(st.from_regex(r"[a-z0-9]([-.a-z0-9]{0,250}[a-z0-9])?", fullmatch=True), st.integers(1, 99999))
def test_any_jobs_name_gives_names_that_kuberay_takes(name, attempt):
    ref = JobRef("ns", name, UID)
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,51}[a-z0-9]", ref.name_of("ray", attempt))
    assert all(re.fullmatch(r"\w([-.\w]{0,61}\w)?", value) for value in ref.labels("driver", attempt).values())
    assert len(ref.folder) <= 255


OWN = f"pvc://demo-0123abcd-storage/demo-{UID}"


@pytest.mark.parametrize(
    ("own", "charts", "uri"),
    [
        ({"claimName": "mine"}, {"claimName": "charts"}, f"pvc://mine/demo-{UID}"),
        ({}, {"claimName": "charts"}, f"pvc://charts/demo-{UID}"),
        ({"retain": True}, {"uri": "s3://charts"}, f"s3://charts/demo-{UID}"),
        ({"folder": "a/b"}, {"uri": "s3://charts"}, "s3://charts/a/b"),
        ({"size": "1Ti"}, {"claimName": "charts"}, OWN),
        ({"retain": True}, {"ephemeral": True}, OWN),
        ({}, None, OWN),
        ({"folder": "Team/b"}, None, "pvc://team-b-89bdfc19-storage/Team/b"),
        ({"ephemeral": True}, {"claimName": "charts"}, f"/rljob/storage/demo-{UID}"),
    ],
)
def test_where_the_run_is(own, charts, uri):
    assert build_launch(job(storage=own), ChartDefaults.model_validate({"storage": charts})).uri == uri


def test_the_claims_size_and_retain_reach_no_pod_and_end_no_attempt():
    edited = build_context(storage={"size": "1Ti", "retain": False})
    assert "storage" not in edited.launch.spec
    assert jobs.spec(storage={"size": "1Ti", "retain": False}).edition == jobs.spec().edition


def test_large_files_need_storage():
    annotations = {FILES_ANNOTATION: json.dumps({"sha256": "0" * 64, "folder": "."})}
    with pytest.raises(Refusal, match=r"storage\.ephemeral"):
        build_launch(job(annotations, storage={"ephemeral": True}), ChartDefaults())


def test_a_code_config_map_is_mounted_where_the_driver_looks():
    pod = all_pods(build_context(code={"configMap": "mine"}))["driver"]
    assert {"name": "rljob-code", "mountPath": "/rljob/code"} in main_container(pod)["volumeMounts"]
    assert {"name": "rljob-code", "configMap": {"name": "mine", "optional": True}} in pod["spec"]["volumes"]


def test_the_digest_of_another_image_is_not_used():
    slim = {"pod": {"template": {"spec": {"containers": [{"name": "main", "image": "slim"}]}}}}
    found = all_pods(build_context(resolved=RESOLVED.updated(image="slim@sha256:1"), driver=slim))
    assert [main_container(found[role])["image"] for role in ("head", "trainer")] == ["slim@sha256:1", "ours"]


@pytest.mark.parametrize(
    "template", [{"spec": "words"}, {"spec": {"containers": []}}, {"spec": {"containers": [1]}}, {"metadata": 1}]
)
def test_a_template_of_the_wrong_shape_does_not_break_the_builder(template):
    assert (
        len(all_pods(build_context(resolved=RESOLVED.updated(image="ours@sha256:1"), pod={"template": template}))) == 6
    )


def claims(pod):
    return [volume["persistentVolumeClaim"] for volume in pod["spec"]["volumes"] if "persistentVolumeClaim" in volume]


def test_a_run_in_a_bucket_mounts_no_claim():
    context = build_context({"storage": {"claimName": "usual"}}, storage={"uri": "s3://runs/team/"})
    assert context.launch.folder == context.launch.uri == f"s3://runs/team/demo-{UID}"
    assert [claims(pod) for pod in all_pods(context).values()] == [[]] * 6


@pytest.mark.parametrize(
    ("wanted", "folder", "mounted"),
    [
        ({"job": "parent"}, f"/rljob/origin/demo-{UID}", "theirs"),
        ({"path": "pvc://ours/old/checkpoints/step-1"}, "/rljob/storage/old/checkpoints/step-1", None),
        ({"path": "s3://runs/old"}, "s3://runs/old", None),
    ],
)
def test_only_a_forks_first_preflight_mounts_the_other_claim(wanted, folder, mounted):
    context = build_context(storage={"claimName": "ours"}, **{"from": wanted})
    context = replace(
        context, launch=origin.with_source(context.launch, build_context(storage={"claimName": "theirs"}).launch)
    )
    own, other = [{"claimName": "ours"}], [{"claimName": mounted, "readOnly": True}] * bool(mounted)
    assert (context.launch.source.folder, claims(pods.preflight_pod(context))) == (folder, own + other)
    assert (
        claims(pods.driver_pod(context, "head"))
        == claims(pods.preflight_pod(replace(context, origin_copied=True)))
        == own
    )


@pytest.mark.parametrize(("wanted", "phrase"), [({"job": "gone"}, "gone is not in"), ({"path": "runs/a"}, "pvc://")])
def test_an_origin_that_a_cluster_cannot_have_is_refused(wanted, phrase):
    with pytest.raises(Refusal, match=phrase):
        origin.with_source(build_context(**{"from": wanted}).launch, None)


def test_only_the_first_attempt_reads_the_launch_that_the_job_started_with():
    first, later = (pods.preflight_pod(build_context(attempt=number))["spec"]["volumes"] for number in (1, 2))
    names = [volume["configMap"]["name"] for volume in first + later if "configMap" in volume]
    assert names == ["demo-0123abcd-launch", f"demo-0123abcd-launch-{build_context().spec.edition}"]


@pytest.mark.parametrize("mounts", [False, True])
def test_an_entrypoints_workers_get_their_cpus_and_the_claim_only_if_asked(mounts):
    entrypoint, trainer = {"command": ["a"], "mountStorage": mounts}, {"resources": {"limits": {"cpu": "2500m"}}}
    context = build_context(**jobs.NO_MODEL, entrypoint=entrypoint, trainer=trainer, storage={"claimName": "runs"})
    [group] = cluster.ray_cluster(context)["spec"]["workerGroupSpecs"]
    claims = [
        volume.get("persistentVolumeClaim", {}).get("claimName") for volume in group["template"]["spec"]["volumes"]
    ]
    paths = [mount["mountPath"] for mount in main_container(group["template"])["volumeMounts"]]
    assert ("runs" in claims, "/rljob/storage" in paths) == (mounts, mounts)
    assert group["rayStartParams"]["num-cpus"] == "3"
