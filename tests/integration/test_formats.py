"""What a release has stored must open in every later one. Add a folder to tests/formats for each format; change none."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch

from rljob.jobs.base import ExportOptions
from rljob.jobs.language import resuming
from rljob_api.errors import Refusal
from rljob_cli.jobs.export import export
from rljob_cli.jobs.in_folder import FolderJob
from tests.support import checkpoints, families, jobs, needs, runs


@pytest.mark.parametrize(
    "stored_run", sorted((needs.ROOT / "tests/formats").glob("[0-9]*")), ids=lambda path: path.name
)
@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_stopped_run_goes_on_from_its_manifest_and_folder(stored_run, tmp_path, on_ray):
    shutil.copytree(stored_run, tmp_path, dirs_exist_ok=True)
    folder = tmp_path / "run"
    earlier, [old] = runs.lines(folder / "metrics.jsonl"), (stored_run / "run").glob("checkpoints/*")
    state = json.loads((old / "manifest.json").read_text())["state"]

    steps = f"spec.steps={len(earlier) + 2}"
    if on_ray:
        done = runs.rljob("run", tmp_path / "job.yaml", "--output", folder, "--set", steps)
        assert done.returncode == 0, done.stderr + runs.logs(folder)
    else:
        runs.in_process(tmp_path / "job.yaml", folder, steps)

    *before, first, _ = runs.lines(folder / "metrics.jsonl")
    assert before == earlier
    # An engine that still had the initial weights would be as far from the trainer as the reference is.
    assert first["mismatch"] < first["kl"] / 5 and first["maxStaleness"] == 0
    new = max(folder.glob("checkpoints/*"))
    after = json.loads((new / "manifest.json").read_text())["state"]
    assert after["updates"] == {role: count + 2 for role, count in state["updates"].items()}
    assert state["inFlight"] and (after["inFlight"], after["drawn"]) == ([], state["drawn"])
    # Adam's second moment forgets a thousandth a step, so it can be this large only if it was restored.
    for role in ("policy", "critic"):
        was, now = (checkpoints.tensors(checkpoint, "exp_avg_sq", role) for checkpoint in (old, new))
        assert was and was.keys() == now.keys()
        assert all(torch.all(now[key] >= 0.997 * was[key]) for key in was)


@pytest.mark.parametrize(
    "stored_run", sorted((needs.ROOT / "tests/formats").glob("sweep-*")), ids=lambda path: path.name
)
def test_a_gymnasium_sweep_is_still_finished_and_its_best_gives_its_reward_and_trains_on(stored_run, tmp_path):
    from rljob.driver import preflight
    from rljob.gym.evaluator import GymEvaluator
    from rljob.gym.learner import PpoLearner
    from rljob.jobs.inputs.workspace import Workspace
    from rljob.storage.checkpoints import CheckpointStore
    from tests.support import recorders

    shutil.copytree(stored_run, tmp_path, dirs_exist_ok=True)
    status = runs.status(folder := tmp_path / "sweep")
    assert runs.rljob("run", tmp_path / "sweep.yaml", "--output", folder).returncode == 0
    assert runs.status(folder) == status

    spec = jobs.written(
        {"mode": "evaluate", "from": {"path": "sweep", "checkpoint": "best"}, "evaluation": {"episodes": 2}}
    )
    plan = preflight.check(spec, Workspace(tmp_path, local=True), print)
    episodes, _ = GymEvaluator(plan.spec, plan.policy_mapping, None).evaluate(
        b"".join(plan.origin.read("weights-00001.safetensors"))
    )
    assert sum(episode.reward for episode in episodes) / 2 == status["best"]["reward"]

    saved, _ = CheckpointStore(recorders.folder_at(folder / status["best"]["job"])).newest_intact()
    files = {name.partition("-")[0]: b"".join(saved.read(name)) for name in saved.manifest.files}
    (learner := PpoLearner(plan.spec, plan.policy_mapping)).restore(files, saved.manifest.state["updates"])
    assert learner.checkpoint() == (files, saved.manifest.state["updates"])


def test_a_run_from_before_the_second_rules_keeps_its_tasks_and_says_that_its_scores_changed(tmp_path, capsys):
    """It trained on a file named testset, dropped two columns, and read a ragged file as Windows-1252."""
    shutil.copytree(needs.ROOT / "tests/formats", tmp_path, dirs_exist_ok=True)
    file, folder = tmp_path / "rules-1/job.yaml", tmp_path / "rules-1/run"
    before = runs.lines(folder / "episodes/eval-00000000.jsonl")
    for steps in (2, 5):
        status = runs.in_process(file, folder, f"spec.steps={steps}")
        [condition] = [candidate for candidate in status["conditions"] if candidate["type"] == "ScoringChanged"]
        assert "up to step 1," in condition["message"] and "math reward" in condition["message"]
        assert condition["message"] in capsys.readouterr().err

    after = runs.lines(folder / "episodes/eval-00000005.jsonl")
    assert [(episode["task"], episode["messages"][:-1]) for episode in after] == [
        (episode["task"], episode["messages"][:-1]) for episode in before
    ]
    trained = {episode["task"] for path in folder.glob("episodes/train-*") for episode in runs.lines(path)}
    assert len(trained) == 8 and any("testset" in task for task in trained)


def test_an_agents_run_that_took_the_mean_of_its_rewards_goes_on_once_the_manifest_says_so(tmp_path):
    needs.bubblewrap()
    shutil.copytree(needs.ROOT / "tests/formats", tmp_path, dirs_exist_ok=True)
    file, folder = tmp_path / "agent-1/job.yaml", tmp_path / "agent-1/run"
    with pytest.raises(Refusal, match="nothing says which number is the reward"):
        runs.in_process(file, folder, "spec.steps=2")
    weights = "spec.environments[0].agent.verifier.reward={weights: {right: 0.5, tidy: 0.5}, max: 1}"
    runs.in_process(file, folder, "spec.steps=2", weights)
    episodes = [episode for path in sorted(folder.glob("episodes/train-*")) for episode in runs.lines(path)]
    assert [(episode["messages"][1]["content"], episode["reward"]) for episode in episodes] == [
        ("# canary\nb", 0.25),
        ("# canary\na", 0.25),
    ]


@pytest.mark.parametrize(
    ("reward", "row", "reply"),
    [
        ("exact", {"answer": "[0, 1]"}, "[0, 1]"),
        ("regex", {"answer": "colou?r"}, "a color"),
        ("choice", {"answer": 2, "choices": ["2", "4", "6"]}, "C"),
    ],
)
def test_a_run_of_the_first_rules_keeps_the_meaning_of_its_answers_and_of_its_metric(check, reward, row, reply):
    check.write("code/mine.py", "def zero(): return 0")
    rewards = [{"name": reward, "success": False}, {"function": "mine:zero"}]
    environment = jobs.environment(path=check.rows("a.jsonl", [{"prompt": "A) x B) y"} | row]), rewards=rewards)
    spec = resuming.spec_under_rules(jobs.spec(environments=[environment], evaluation={"metric": "pass@1"}), 1)
    [scored] = check.score(spec.environments[0].as_written(), reply)
    assert (scored.reward, scored.success) == (1, True)


@pytest.mark.parametrize(
    ("name", "kept"),
    [("experts", "mlp.experts.lora_B"), pytest.param("towers", "language_model", marks=pytest.mark.long)],
)
def test_a_run_whose_adapter_reached_more_layers_than_it_reported_resumes_and_merges(tmp_path, monkeypatch, name, kept):
    """One adapter is on fused experts too, and the other on a vision tower, which no gradient reached."""
    shutil.copytree(needs.ROOT / "tests/formats/lora-1" / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "run"
    [old] = folder.glob("checkpoints/*")
    was = safetensors.torch.load((old / "exp_avg_sq-00001.safetensors").read_bytes())
    export(FolderJob("run"), "latest", ExportOptions(merge=True), tmp_path / "merged")
    # The stored export is the adapter that the same release wrote.
    adapted = peft.PeftModel.from_pretrained(families.load(tmp_path / "model"), folder / "export")
    merged = families.load(tmp_path / "merged")
    torch.testing.assert_close(*map(families.log_probabilities, (merged, adapted)), atol=1e-3, rtol=0)

    runs.in_process(tmp_path / "job.yaml", folder, "spec.steps=2")
    now = safetensors.torch.load_file(max(folder.glob("checkpoints/*")) / "exp_avg_sq-00001.safetensors")
    assert now.keys() == {key for key in was if "vision_tower" not in key}
    assert all(torch.all(now[key] >= 0.998 * was[key]) for key in now)
    assert any(kept in key and was[key].any() for key in now)
