"""The manual's commands, settings and code for one machine, run as they stand."""

import json
import shutil

import pytest
import torch

from tests.support import agents, jobs, needs, runs
from tests.support.manual_reader import ManualReader, code_block, yaml_block

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]
MODEL = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ManualReader(tmp_path)


def gain(folder):
    evaluation = runs.status(folder)["evaluation"]
    return evaluation["last"]["reward"] - evaluation["first"]["reward"]


def test_the_readmes_starting_job_learns(reader, tmp_path):
    assert "Which is larger" in reader.run(code_block("README.md", "sh", "rljob init"))
    assert gain(tmp_path / "mine") >= 0.2
    assert list(tmp_path.glob("*.html"))


def test_the_starting_job_of_several_turns_learns(reader, tmp_path):
    reader.run("rljob init game --kind text && rljob run game/rljob.yaml --output played")
    assert gain(tmp_path / "played") >= 0.2
    assert runs.status(tmp_path / "played")["evaluation"]["last"]["reward"] > 0.6, "a guess earns about 0.16"


def test_the_guides_data_set_game_and_functions_train_together(reader, tmp_path):
    spec = yaml_block("docs/rewards.md", "rewards:brevity") | yaml_block("docs/algorithms.md", "mine:per_token")
    spec["environments"] += yaml_block("docs/environments.md", "games.guess:Guess")["environments"]
    spec["algorithm"] |= {"groupSize": 4, "groupsPerStep": 4}
    spec |= {"steps": 1, "model": MODEL, "sampling": {"maxNewTokens": 12}, "evaluation": {"episodes": 2}}
    # In place of the hub's data set, with its layout.
    shutil.copytree(needs.shared("data/gsm8k"), tmp_path / "gsm8k/main", ignore=shutil.ignore_patterns("model_*"))
    spec["environments"][0]["dataset"]["path"] = "gsm8k"
    modules = {
        "rewards.py": code_block("docs/rewards.md", "python", "def brevity"),
        "games/guess.py": code_block("docs/environments.md", "python", "class Guess"),
        "mine.py": code_block("docs/algorithms.md", "python", "def per_token"),
    }
    agents.write(tmp_path / "code", modules)
    jobs.write(tmp_path, spec, "job")

    reader.run("rljob run job.yaml --output mixed")
    (line,) = runs.lines(tmp_path / "mixed/metrics.jsonl")
    assert (line["environments"].keys(), line["faulted"]) == ({"gsm8k", "guess"}, 0)
    assert line["gradientNorm"] > 0


@pytest.mark.parametrize("name", ["from-verl", "from-roll", "from-trl", "from-prime-rl"])
def test_a_manifest_from_another_project_runs_at_a_small_size(reader, tmp_path, long_context_model, monkeypatch, name):
    verl, roll = needs.shared("data/verl/gsm8k_test.parquet"), needs.shared("data/roll/math_benchmarks_120.jsonl")
    for subject in ("gsm8k", "math"):
        (tmp_path / "data" / subject).mkdir(parents=True)
        split_parquet(verl, tmp_path / "data" / subject)
    rows = roll.read_text().splitlines(keepends=True)
    for training, held_out in (("math_deepmath_deal", "math_benchmarks"), ("sanity", "aime2024")):
        (tmp_path / f"data/{training}.jsonl").write_text("".join(rows[4:]))
        (tmp_path / f"data/{held_out}.jsonl").write_text("".join(rows[:4]))
    (tmp_path / "job.yaml").write_text(code_block("docs/switching.md", "yaml", name))
    small = {
        "steps": 2,
        "model.name": str(long_context_model),
        "algorithm.groupsPerStep": 4,
        "sampling.maxNewTokens": 8,
        "trainer": None,
        "inference": None,
    }
    if name == "from-trl":
        small["environments[0].dataset.path"] = str(needs.shared("data/gsm8k/test.jsonl"))
    monkeypatch.setenv("WANDB_MODE", "offline")

    changes = " ".join(f"--set 'spec.{path}={json.dumps(value)}'" for path, value in small.items())
    reader.run(f"rljob run job.yaml --output small {changes}")
    assert [(line["step"], line["faulted"]) for line in runs.lines(tmp_path / "small/metrics.jsonl")] == [
        (1, 0),
        (2, 0),
    ]


def split_parquet(file, folder):
    from pyarrow import parquet

    table = parquet.read_table(file)
    parquet.write_table(table[4:], folder / "train.parquet")
    parquet.write_table(table[:4], folder / "test.parquet")


def test_cartpole_is_solved_and_its_export_acts(reader, tmp_path):
    reader.follow("docs/gymnasium.md", "rljob run")
    assert runs.status(tmp_path / "pole")["evaluation"]["best"]["reward"] >= 475
    names = {"torch": torch, "observations": torch.tensor([[0, 0, -0.1, -1], [0, 0, 0.1, 1]])}
    exec(code_block("docs/gymnasium.md", "python", "torch.export"), names)
    assert names["actions"].tolist() == [0, 1], "the cart goes where the pole falls"


def test_the_walker_gets_its_requirement_and_its_encoder(reader, tmp_path):
    files = {
        "job.yaml": code_block("docs/gymnasium.md", "yaml", "nets:Encoder"),
        "code/nets.py": code_block("docs/gymnasium.md", "python", "class Encoder"),
    }
    agents.write(tmp_path, files)
    reader.run("rljob run job.yaml --output walker --set spec.steps=2")
    program = torch.export.load(tmp_path / "walker/export/policy.pt2")
    assert any(name.endswith("layer.weight") for name in program.state_dict)
    assert program.module()(torch.zeros(5, 24)).shape == (5, 4)


def test_the_sweep_runs_and_is_reported(reader, tmp_path):
    reader.follow("docs/sweeps.md", "rljob run")
    reader.follow("docs/sweeps.md", "report search")
    trials = [file.parent.name for file in tmp_path.glob("search/*/status.json")]
    (report,) = tmp_path.glob("*.html")
    assert len(trials) == 12 and all(name in report.read_text() for name in trials)


def test_rllib_runs_as_an_entrypoint(reader, tmp_path):
    reader.follow("docs/entrypoints.md", "rljob run")
    (folder,) = tmp_path.glob("runs/*")
    rewards = [line["reward"] for line in runs.lines(folder / "metrics.jsonl")]
    assert len(rewards) == 20 and max(rewards) > 3 * rewards[0]


def test_solutions_are_checked(reader, tmp_path, shell_model):
    needs.bubblewrap()
    agents.task(tmp_path / "tasks/a")
    spec = {"model": {"name": str(shell_model)}, "environments": [agents.environment()]}
    jobs.write(tmp_path, jobs.SMALLEST | spec, "job")
    assert "1 of 1 tasks have a solution" in reader.follow("docs/agents.md", "--solutions")


def test_the_script_trains_in_its_own_process(reader, tmp_path):
    (tmp_path / "train.py").write_text(code_block("docs/in-process.md", "python", "rljob.run"))
    assert float(reader.run("python train.py").split()[-1]) > 200
