"""A teacher and a reward model in pods of their own."""

import pytest

from tests.support import jobs, reward_models, runs, teachers

pytestmark = pytest.mark.long
STEPS = 80
# Seven pods must fit on two cores.
SMALL = {"resources": {"requests": {"cpu": "100m"}}}


def test_a_lost_teacher_or_reward_model_is_replaced_and_a_lost_trainer_resumes(
    namespace, tiny_spec, tiny_model, with_models, tmp_path
):
    pod = with_models(
        pupil=tiny_model,
        teacher=teachers.make_trained(tmp_path / "teacher"),
        classifier=reward_models.make_classifier(tmp_path / "classifier"),
    )
    rewards = [{"name": "math"}, {"name": "classifier", "model": "tiny", "weight": 0.01}]
    spec = teachers.spec(
        "/pupil",
        "/teacher",
        "/tasks/tasks.jsonl",
        inference={"engine": "transformers"} | SMALL,
        steps=STEPS,
        environments=[jobs.environment(path="/tasks/tasks.jsonl", rewards=rewards)],
        rewardModels=[{"id": "tiny", "name": "/classifier"} | SMALL],
        checkpoint={"every": 2},
        pod=pod,
        driver=tiny_spec["driver"],
    )
    namespace.apply(jobs.manifest(spec | {"inference": {"engine": "transformers"} | SMALL}))
    namespace.wait_for_checkpoint("test")

    for role in ("teacher", "reward"):
        namespace.kill("test", role)
        for degraded in ("True", "False"):
            namespace.wait(
                "test", lambda row, wanted=degraded: namespace.condition("test", "Degraded").get("status") == wanted
            )
        assert namespace.row("test")["RESTARTS"] == "0"
    namespace.kill("test", "trainer")
    row = namespace.wait("test", lambda row: row["PHASE"] == "Succeeded")[-1]
    assert (row["STEP"], row["RESTARTS"]) == (f"{STEPS}/{STEPS}", "1")

    namespace.rljob("download", "test", "--output", copy := tmp_path / "copy")
    metrics = runs.lines(copy / "metrics.jsonl")
    assert [(line["step"], line["scored"], line["rowsTrained"]) for line in metrics] == [
        (step, 96, 96) for step in range(1, STEPS + 1)
    ]
    assert metrics[-1]["teacherKl"] < metrics[0]["teacherKl"] / 4
    assert runs.gain_in_training(metrics) > 0.2
    for file in copy.glob("episodes/*.jsonl"):
        assert all(episode["rewards"]["classifier"] != 0 for episode in runs.lines(file))
