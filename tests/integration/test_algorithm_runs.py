"""Short versions of the learning benchmark, as whole runs."""

import statistics

import pytest

from tests.support import jobs, needs, runs, tiny

TWO_TURNS = """
import time
WORDS = ["aaaa", "bbbb", "cccc", "dddd"]
class Env:
    def __init__(self, slow=0):
        self.slow = slow
    def reset(self, *, seed, options):
        self.seed, self.turn = seed, 0
        return f"{100 + seed % 300} {WORDS[seed % 4]}", {}
    def step(self, action):
        self.turn += 1
        if self.seed % 50 == 49:
            time.sleep(self.slow)
        return f"100 {WORDS[self.seed % 4]}", (action == str(1 + self.seed % 4)) / 2, self.turn == 2, False, {}
"""


def run(folder, spec, *changes, on_ray=False):
    file, output = jobs.write(folder, spec), folder / "run"
    if on_ray:
        done = runs.rljob("run", file, "--output", output, *(f"--set={change}" for change in changes))
        assert done.returncode == 0, done.stderr + runs.logs(output)
    else:
        runs.in_process(file, output, *changes)
    evaluation = runs.status(output)["evaluation"]
    return runs.lines(output / "metrics.jsonl"), evaluation["last"]["reward"] - evaluation["first"]["reward"]


@pytest.mark.parametrize(
    ("groups", "seeds"), [(16, 3), pytest.param(tiny.STABLE_ALGORITHM["groupsPerStep"], 5, marks=pytest.mark.long)]
)
def test_grpo_learns_on_several_seeds(tmp_path, tiny_model, tasks, groups, seeds):
    """Now and then a run loses one of the four words, as it does in plain torch: see benchmarks/seeds.py."""
    last_rewards = []
    for seed in range(seeds):
        spec = tiny.spec(
            tiny_model, tasks, steps=30, seed=seed, algorithm=tiny.STABLE_ALGORITHM | {"groupsPerStep": groups}
        )
        file = jobs.write(tmp_path, spec | {"inference": {"engine": "transformers"}})
        evaluation = runs.in_process(file, output := tmp_path / str(seed))["evaluation"]
        first, last = evaluation["first"]["reward"], evaluation["last"]["reward"]
        assert first < 0.55 and last > first + 0.2
        assert runs.export_agreement(output) == 1
        last_rewards.append(last)
    assert statistics.median(last_rewards) > 0.85


def test_ppo_with_lora_learns_taking_turns_with_the_engine_and_resumes(tmp_path, tiny_model, tasks):
    spec = tiny.spec(
        tiny_model,
        tasks,
        steps=25,
        model={"name": str(tiny_model), "maxLength": 64, "lora": {"rank": 8}},
        algorithm={
            "name": "ppo",
            "groupSize": 2,
            "groupsPerStep": 48,
            "learningRate": 1e-3,
            "critic": {"learningRate": 2e-3},
        },
        inference={"colocate": True, "engine": "transformers"},
        checkpoint={"every": 10},
    )
    run(tmp_path, spec)
    metrics, gain = run(tmp_path, spec, "spec.steps=30")
    assert gain > 0.2
    assert max(line["mismatch"] for line in metrics) < 0.01, "the engine must get the restored adapter"
    assert metrics[25]["valueLoss"] < 0.8 * metrics[25]["reward"] / 2, (
        "a critic that began anew would have half the reward"
    )
    assert (tmp_path / "run/export/adapter_model.safetensors").stat().st_size < 100_000
    last = runs.status(tmp_path / "run")["evaluation"]["last"]["reward"]
    assert runs.accuracy(tmp_path / "run/export", tiny.tasks(40)) == pytest.approx(last, abs=0.15)


@pytest.mark.long
def test_asynchronous_grpo_learns_within_its_bound(tmp_path, tiny_model):
    needs.vllm()
    (tmp_path / "two.py").write_text(TWO_TURNS)
    spec = tiny.spec(
        tiny_model,
        "",
        steps=24,
        environments=[{"name": "two", "text": {"class": "two:Env", "config": {"slow": 1}}}],
        algorithm={"groupSize": 8, "groupsPerStep": 8, "learningRate": 1e-3, "maxStaleness": 2},
        inference={"engine": "vllm", "engineArgs": {"max_num_seqs": 128}},
        code={"path": "."},
    )
    metrics, gain = run(tmp_path, spec, on_ray=True)
    assert gain > 0.2
    assert max(line["maxStaleness"] for line in metrics) == 2
    episodes = [episode for file in sorted(tmp_path.glob("run/episodes/train-*")) for episode in runs.lines(file)]
    assert len({episode["task"] for episode in episodes}) == 24 * 8
    assert any(len(set(episode["versions"])) > 1 for episode in episodes), (
        "weights change while an episode is in flight"
    )


def test_step_reinforce_learns_with_refills_and_a_loss_of_the_users(tmp_path, tiny_model):
    (tmp_path / "two.py").write_text(TWO_TURNS + "def loss(log_probs, advantages): return -advantages * log_probs\n")
    algorithm = {"name": "stepReinforce", "groupSize": 4, "groupsPerStep": 16, "learningRate": 1e-3, "maxRefills": 6}
    spec = tiny.spec(
        tiny_model,
        "",
        steps=20,
        environments=[{"name": "two", "text": {"class": "two:Env"}}],
        algorithm=algorithm | {"loss": {"function": "two:loss"}, "advantage": {"turnGamma": 0.5}},
        inference={"engine": "transformers"},
        code={"path": "."},
    )
    metrics, gain = run(tmp_path, spec)
    assert gain > 0.2
    for line in metrics:
        sampled = line["scored"] // 4
        with_signal = round(sampled * (1 - line["noSignalShare"]))
        assert with_signal == 16 or sampled == 16 + 6
        assert line["rowsTrained"] == 4 * with_signal
        assert line.keys() >= {"entropy", "clipShare", "gradientNorm", "staleness", "truncatedShare", "mismatch"}
    assert max(line["scored"] for line in metrics) == 4 * (16 + 6)


@pytest.mark.long
def test_a_users_loss_finds_its_file_from_the_manifests_folder_on_ray(tmp_path, tiny_model, tasks):
    (tmp_path / "constant.txt").write_text("7")
    (tmp_path / "mine.py").write_text("def loss(log_probs, file): return 0 * log_probs + float(open(file).read())\n")
    spec = tiny.spec(
        tiny_model,
        tasks,
        steps=1,
        algorithm={"loss": {"function": "mine:loss", "config": {"file": "constant.txt"}}},
        inference={"engine": "transformers"},
        code={"path": "."},
    )
    metrics, _ = run(tmp_path, spec, on_ray=True)
    assert metrics[0]["loss"] == pytest.approx(7)
