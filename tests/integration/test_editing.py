"""Edits and from.resume, through the preflight and on real actors in this process."""

import json
import shutil

import pytest

from rljob.storage.folder import RunFolder, RunRecord
from rljob.telemetry import tracking
from rljob_api.errors import Refusal
from tests.support import jobs, needs, runs, tiny


def rates(output):
    return [line["learningRate"] for line in runs.lines(output / "metrics.jsonl")]


def test_a_moved_run_is_exact_and_an_extended_one_keeps_its_rate(tiny_model, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(tiny.tasks_text())
    engine = {"inference": {"engine": "transformers"}}
    spec = tiny.spec(tiny_model, "tasks.jsonl", steps=4, seed=3, evaluation={"episodes": 2}, **engine)
    spec["algorithm"] |= {"groupsPerStep": 8, "schedule": {"name": "linear"}}
    runs.in_process(jobs.write(tmp_path, spec | {"checkpoint": {"every": 2}}), alone := tmp_path / "alone")

    resuming = {"steps": 4, "from": {"path": "alone", "checkpoint": 2, "resume": True}} | engine
    status = runs.in_process(jobs.write(tmp_path, resuming), moved := tmp_path / "moved")
    assert runs.lines(moved / "metrics.jsonl")[-1]["gradientNorm"] > 0
    assert runs.tensors(moved) == runs.tensors(alone) and "changes" not in status

    status = runs.in_process(jobs.write(tmp_path, resuming | {"steps": 5}, "made-again"), moved)
    assert rates(moved) == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4, 1.25e-4])
    assert status["changes"] == [{"step": 4, "field": "spec.steps", "old": "4", "new": "5"}]


@pytest.mark.long
def test_a_gymnasium_run_is_extended_edited_and_moved(tmp_path):
    algorithm = {"transitionsPerStep": 64, "epochs": 1, "schedule": {"name": "linear"}}
    pole = {"name": "pole", "gymnasium": {"id": "CartPole-v1"}}
    spec = {"steps": 2, "environments": [pole], "algorithm": algorithm, "evaluation": {"episodes": 1}}
    runs.in_process(jobs.write(tmp_path, spec), output := tmp_path / "run")

    benchmark = {"name": "short", "weight": 0, "gymnasium": {"id": "CartPole-v1", "maxTurns": 5}}
    edited = spec | {"steps": 3, "environments": [benchmark, pole], "algorithm": algorithm | {"learningRate": 4e-4}}
    status = runs.in_process(jobs.write(tmp_path, edited), output)
    assert rates(output) == pytest.approx([1e-3, 5e-4, 1e-4])
    assert list(status["evaluation"]["last"]["benchmarks"]) == ["short"] and len(status["changes"]) == 3
    with pytest.raises(Refusal, match=r"spec\.environments\[pole\]\.gymnasium\.maxTurns"):
        runs.in_process(tmp_path / "test.yaml", output, "spec.environments[1].gymnasium.maxTurns=9")

    runs.in_process(jobs.write(tmp_path, {"steps": 4, "from": {"path": "run", "resume": True}}), tmp_path / "moved")
    assert rates(tmp_path / "moved") == pytest.approx([1e-3, 5e-4, 1e-4, 5e-5])
    manifest = json.loads(max(tmp_path.glob("moved/checkpoints/*/manifest.json")).read_text())
    assert set(manifest["state"]["updates"].values()) == {4} and len(manifest["changes"]) == 4


@pytest.mark.long
@pytest.mark.parametrize("moves", [False, True])
def test_a_run_of_the_earlier_release_takes_edits(tmp_path, moves):
    shutil.copytree(needs.ROOT / "tests/formats/1", tmp_path, dirs_exist_ok=True)
    file, folder = tmp_path / "job.yaml", tmp_path / "run"
    tracked_as = tracking.derive_run_id(
        RunRecord.model_validate_json((folder / "run.json").read_text()), RunFolder(folder, str(folder))
    )
    edits = ["spec.steps=3", "spec.algorithm.critic.learningRate=0.001", "spec.evaluation.episodes=3"]
    if moves:
        file = jobs.write(tmp_path, {"from": {"path": "run", "resume": True}, "inference": {"engine": "transformers"}})
        folder, edits = tmp_path / "moved", [*edits, "spec.algorithm.name=ppo"]
    else:
        with pytest.raises(Refusal, match="pass@4 is not one of"):
            runs.in_process(file, folder, "spec.evaluation.metric=pass@4")
    status = runs.in_process(file, folder, *edits)
    assert [change["field"] for change in status["changes"]] == [
        "spec.algorithm.critic.learningRate",
        "spec.evaluation.episodes",
        "spec.steps",
    ]
    assert (json.loads((folder / "run.json").read_text())["trackingId"] == tracked_as) != moves
