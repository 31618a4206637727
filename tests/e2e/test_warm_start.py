"""Supervised fine-tuning in pods: from another job's episodes, through a kill, and on to RL and an export."""

import pytest

from tests.support import jobs, needs, runs, supervised, tiny

pytestmark = pytest.mark.long


def test_the_example_goes_from_sft_to_rl_to_an_export(namespace, hub_cache, tmp_path):
    namespace.submit(needs.ROOT / "examples/warm-start.yaml", f"--set=spec.pod={hub_cache}")
    row = namespace.wait("warm-start", lambda row: row["PHASE"] == "Succeeded")[-1]
    warm = namespace.status("warm-start")
    assert warm["evaluation"]["last"]["loss"] < warm["evaluation"]["first"]["loss"] / 2
    assert float(row["EVAL-LOSS"]) == pytest.approx(warm["evaluation"]["last"]["loss"], abs=1e-3)

    namespace.submit(needs.ROOT / "examples/after-warm-start.yaml", f"--set=spec.pod={hub_cache}")
    namespace.wait("after-warm-start", lambda row: row["PHASE"] == "Succeeded")
    namespace.rljob("download", "after-warm-start", "--output", copy := tmp_path / "copy")
    status = runs.status(copy)
    metrics = runs.lines(copy / "metrics.jsonl")
    print(warm["evaluation"], status["evaluation"], metrics[0])
    assert status["resolved"]["origin"] == warm["checkpoint"]["latest"]
    assert metrics[0]["kl"] < 1e-4 < metrics[-1]["kl"], "the reference is the warm start"
    assert max(line["mismatch"] for line in metrics) < 0.01
    assert status["evaluation"]["first"]["reward"] > 0.4, "without the warm start, the model misses the format"
    assert runs.export_agreement(copy) >= 0.85


def test_sft_waits_for_another_jobs_episodes_and_survives_a_kill(namespace, tiny_spec, tmp_path):
    sampling = tiny_spec | {"mode": "rollout", "steps": 10, "inference": {"engine": "transformers"}}
    namespace.apply(jobs.manifest(sampling, "sampler"))
    successes = {"name": "successes", "episodes": {"job": "sampler"}}
    spec = supervised.spec("/tiny", successes, steps=300, pod=tiny_spec["pod"], checkpoint={"every": 10})
    namespace.apply(jobs.manifest(spec))
    namespace.wait("test", lambda row: row["REASON"] == "WaitingForEpisodes")

    namespace.wait_for_checkpoint("test")
    assert namespace.items("pods", "test", "trainer") and not namespace.items("pods", "test", "inference")
    namespace.kill("test", "trainer")
    namespace.rljob("delete", "sampler", "--with-data")
    row = namespace.wait("test", lambda row: row["PHASE"] == "Succeeded")[-1]
    assert (row["STEP"], row["RESTARTS"]) == ("300/300", "1")

    namespace.rljob("download", "test", "--output", copy := tmp_path / "copy")
    assert "Resuming after step" in max(copy.glob("logs/attempt-*")).read_text()
    assert [line["step"] for line in runs.lines(copy / "metrics.jsonl")] == list(range(1, 301))
    assert runs.accuracy(copy / "export", tiny.tasks(440)[400:]) > 0.9
