"""What `rljob check` accepts, finds and refuses."""

import json
import os
import shutil
import subprocess
import sys

import fsspec
import pytest

from rljob import rewards
from rljob.jobs.inputs import resume_checks
from rljob.rewards.answers import final_answer
from rljob_api.errors import Refusal
from rljob_cli import manifests
from tests.support import jobs, needs, runs, wheels

ANY_REPLY = [{"name": "regex", "config": {"pattern": "."}}]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def sums(numbers):
    return lines(*({"prompt": f"{number}+0?", "answer": number} for number in numbers))


def prompts(tasks):
    return [tasks[index].messages[-1]["content"] for index in range(len(tasks))]


@pytest.mark.parametrize(
    "file",
    [
        "clean.jsonl",
        "bom_crlf_blank_lines.jsonl",
        "array.json",
        "conversation.jsonl",
        "mixed_types.jsonl",
        "excel_semicolons.csv",
    ],
)
def test_sample_data_sets_give_the_same_tasks(check, file):
    tasks = check(jobs.environment(path=str(needs.shared(f"inputs/datasets/{file}")))).splits["sums"].all_tasks
    assert prompts(tasks) == [
        "What is 6 × 7?",
        "Zoë has 1,200 beads and gives 200 away. How many are left?",
        "What is 3 - 10?",
    ]
    assert [rewards.math(reply, tasks[index].row) for index, reply in enumerate(["42", "1000", "-7"])] == [1, 1, 1]


@pytest.mark.parametrize(
    ("file", "phrase"),
    [
        ("broken_line_2.jsonl", "line 2"),
        ("no_answer_in_row_3.jsonl", "row 3 has nothing in the column 'answer'"),
        ("unknown_columns.jsonl", r"left, right\. Name one in spec\.environments\[0\]\.dataset\.promptColumn"),
        ("lfs_pointer.jsonl", "Git LFS pointer"),
    ],
)
def test_broken_sample_data_sets_are_refused(check, file, phrase):
    with pytest.raises(Refusal, match=phrase):
        check(jobs.environment(path=str(needs.shared(f"inputs/datasets/{file}"))))


@pytest.mark.parametrize(
    ("file", "phrase"),
    [
        ("snake_case", "group_size: unknown field; did you mean groupSize"),
        ("group_of_one", "every advantage would be zero"),
        ("greedy_training", "all identical"),
        ("no_room_for_prompt", "leaves no room"),
        ("missing_reward_module", "no module my_rewards among the installed packages"),
        ("uneven_tensor_parallel", "tensorParallel must divide gpus"),
    ],
)
def test_broken_sample_manifests_are_refused(check, file, phrase):
    with pytest.raises(Refusal, match=phrase):
        check(*manifests.load(needs.shared(f"inputs/manifests/{file}.yaml"), []).spec.as_written()["environments"])


def test_the_command_on_a_real_model():
    clean, exponent = (needs.shared(f"inputs/manifests/{name}.yaml") for name in ("clean", "exponent"))
    assert manifests.load(clean, []) == manifests.load(exponent, [])
    done = runs.rljob(
        "check", clean, "--json", "--set", "spec.trainer={replicas: 2, gpus: 4, resources: {limits: {cpu: 10}}}"
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    [environment] = found["environments"]
    assert (environment["tasks"], environment["train"], environment["heldOut"]) == (3, 2, 1)
    sample = environment["sample"]
    assert (sample["prompt"], sample["answer"], sample["reward"]) == ("What is 6 × 7?", "42", 1)
    assert sample["rendered"].endswith("What is 6 × 7?<|im_end|>\n<|im_start|>assistant\n")
    assert environment["promptTokens"]["p50"] < environment["promptTokens"]["max"] < 64
    assert (found["resources"]["pods"], found["resources"]["gpus"], found["resources"]["cpus"]) == (5, 8, 20.45)
    assert len(found["resolved"]["revision"]) == 40


@pytest.mark.parametrize(
    ("file", "count", "roles", "answer"),
    [
        ("gsm8k/train.jsonl", 7473, ["user"], "72"),
        ("gsm8k/test.jsonl", 1319, ["user"], "18"),
        ("gsm8k/model_solutions_400.jsonl", 400, ["user"], "18"),
        ("verl/gsm8k_test.parquet", 1319, ["user"], "18"),
        ("roll/math_benchmarks_120.jsonl", 120, ["system", "user"], "204"),
        ("humaneval/HumanEval.jsonl.gz", 164, ["user"], None),
    ],
)
def test_public_data_sets_load_unconverted(check, file, count, roles, answer):
    environment = jobs.environment(
        path=str(needs.shared(f"data/{file}")), rewards=[{"name": "math" if answer else "exact"}]
    )
    tasks = check(environment).splits["sums"].all_tasks
    assert (len(tasks), [message["role"] for message in tasks[0].messages]) == (count, roles)
    assert answer in (None, final_answer(tasks[0].row["answer"]))
    assert {scored.reward for scored in check.scored()} == {1}


def test_named_columns_a_template_a_system_prompt_and_examples(check):
    check.write("data.jsonl", lines({"q": "{{ 7 * 7 }}", "info": {"gold": "B"}, "choices": ["x", "y"]}))
    template = r"{{ prompt }} {{ choices | join('/') }} \boxed{answer}"
    settings = {
        "promptColumn": "q",
        "answerColumn": "info.gold",
        "promptTemplate": template,
        "systemPrompt": "S",
        "examples": [{"prompt": "P", "reply": "R"}],
    }
    plan = check(jobs.environment(path="data.jsonl", rewards=[{"name": "choice"}], **settings))
    assert (
        check.samples["sums"].rendered
        == r"<|system|>S<|end|><|user|>P<|end|><|assistant|>R<|end|><|user|>{{ 7 * 7 }} x/y \boxed{answer}<|end|><|assistant|>"
    )
    assert plan.splits["sums"].all_tasks[0].row == {
        "q": "{{ 7 * 7 }}",
        "info": {"gold": "B"},
        "choices": ["x", "y"],
        "answer": "B",
    }


def test_a_chat_template_of_ones_own_and_a_final_reply_that_is_not_shown(check):
    check.write(
        "data.jsonl",
        lines(
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": "Q"}]},
                    {"role": "assistant", "content": "the answer"},
                ]
            }
        ),
    )
    model = {
        "chatTemplate": "{{ mark }}{% for m in messages %}{{ m.content }}{% endfor %}",
        "chatTemplateArgs": {"mark": "> "},
    }
    check(jobs.environment(path="data.jsonl", rewards=ANY_REPLY), model=model)
    assert check.samples["sums"].rendered == "> Q"


def test_held_out_prompts_enter_no_environments_training_even_as_copies(check):
    check.write("a.jsonl", sums([*range(50), *range(50)]))
    check.write("b.jsonl", sums(range(100)))
    check.write("test.jsonl", sums(range(90, 120)))
    plan = check(
        jobs.environment("a", path="a.jsonl"),
        jobs.environment("b", path="b.jsonl", evalPath="test.jsonl", systemPrompt="S"),
        evaluation={"episodes": 8},
    )
    a, b = plan.splits.values()
    assert (len(a.held_out), len(a.train), len(b.held_out), len(b.train)) == (8, 84, 8, 82)
    assert not {*prompts(a.train), *prompts(b.train)} & {*prompts(a.held_out), *prompts(b.all_tasks)[90:]}
    assert "b: 18 training tasks have the prompt of a held-out one, and are left out." in check.notices


def test_long_prompts_are_counted_and_left_out_and_never_cut(check, monkeypatch):
    monkeypatch.setattr("rljob.envs.dataset.loading.MEASURED_PROMPTS", 1)
    check.write("data.jsonl", lines(*({"prompt": "a" * size, "answer": 1} for size in (5, 21, 22, 500))))
    splits = check(jobs.environment(path="data.jsonl"), model={"maxLength": 32}, evaluation={"episodes": 0}).splits[
        "sums"
    ]
    assert (prompts(splits.train), splits.too_long) == (["a" * 5, "a" * 21], 2)
    assert "2 of 4 prompts are longer than the 24 tokens" in check.notices[0]


@pytest.mark.parametrize("store", ["", "memory://bucket/"])
def test_globs_and_folders_here_and_in_a_store(check, store):
    for name, numbers in {
        "main/train-0.jsonl": [1, 2],
        "main/train-1.jsonl": [3],
        "main/test.jsonl": [4],
        "extra/train.jsonl": [5],
    }.items():
        check.write(f"set/{name}", sums(numbers))
        fsspec.filesystem("memory").pipe(f"/bucket/set/{name}", sums(numbers).encode())
    folder = check(jobs.environment(path=f"{store}set", subset="main")).splits["sums"]
    assert (prompts(folder.train), prompts(folder.held_out)) == (["1+0?", "2+0?", "3+0?"], ["4+0?"])
    globbed = check(jobs.environment(path=f"{store}set/*/train*.jsonl", evalPath=f"{store}set/main/test.jsonl")).splits[
        "sums"
    ]
    assert (len(globbed.train), len(globbed.held_out)) == (4, 1)
    assert globbed.train[0].id.endswith("set/extra/train.jsonl, row 1")
    with pytest.raises(Refusal, match=r"dataset\.path: there is nothing at .*absent"):
        check(jobs.environment(path=f"{store}absent*.jsonl"))


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        (
            "import time\ntime.sleep(999)",
            r"environment sums, reward pkg.mine:f cannot be loaded: its import did not return within 10s, and was stuck at pkg/mine.py:2",
        ),
        ("def f(:", "SyntaxError.*mine.py, line 1"),
        ("def g(): pass", "has no f"),
        ("def f(text): pass", "takes text, which nothing provides"),
        ("def f(row): return row['level']", "no column 'level', only prompt, answer"),
        ("def f(): return 'good'", "returned 'good'"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(check, source, phrase):
    check.write("code/pkg/mine.py", source)
    check.write("data.jsonl", sums(range(5)))
    with pytest.raises(Refusal, match=phrase):
        check(jobs.environment(path="data.jsonl", rewards=[{"function": "pkg.mine:f"}]), timeouts={"call": "2s"})


def test_nested_packages_and_a_reward_that_expects_a_format(check):
    check.write("code/pkg/__init__.py", "")
    check.write("code/pkg/deep/tags.py", "TAG = '<a>'")
    check.write(
        "code/pkg/mine.py", "from .deep.tags import TAG\ndef f(completion): return float(completion.split(TAG)[1])"
    )
    check.write("data.jsonl", sums(range(5)))
    check(jobs.environment(path="data.jsonl", rewards=[{"function": "pkg.mine:f", "onError": -1}]))
    assert {scored.reward for scored in check.scored("empty")} == {-1}


ENVIRONMENT = """
import time
{}
class Env:
    def __init__(self, **config):
        {}
    def reset(self, *, seed, options):
        {}
        return "hello", {{}}
    def step(self, action):
        {}
        return "bye", 1, True, False, {{}}
"""


def environment_with(check, importing="", init="pass", reset="", step=""):
    check.write("code/mine.py", ENVIRONMENT.format(importing, init, reset, step))
    return {"name": "maze", "text": {"class": "mine:Env"}}


@pytest.mark.parametrize(
    ("lines", "phrase"),
    [
        ({"importing": "time.sleep(999)"}, "maze, .* import did not return .* mine.py:2 in <module>"),
        ({"init": "time.sleep(999)"}, "maze, __init__ did not return within 1s, and was stuck at mine.py:5"),
        ({"reset": "time.sleep(999)"}, "maze, reset did not return within 1s, and was stuck at mine.py:7"),
        ({"step": "time.sleep(999)"}, "maze, step did not return within 1s, and was stuck at mine.py:10"),
        ({"reset": "return 'hello'"}, r"reset must return \(observation, info\)"),
        ({"reset": "return [1], {}"}, "not a string"),
        ({"step": "return 'bye', 1, True, {}"}, "terminated, truncated, info"),
        ({"reset": "return 'a' * 600, {}"}, "first prompt of environment maze has 603 tokens"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_with_its_phase_and_line(check, lines, phrase):
    with pytest.raises(Refusal, match=phrase):
        check(environment_with(check, **lines), timeouts={"call": "1s"})


def test_an_environment_that_fails_now_and_then_passes(check):
    check(environment_with(check, reset="time.sleep(999 * (seed % 2)); assert seed % 4"))
    assert check.samples["maze"].rendered == "<|user|>hello<|end|><|assistant|>"


def test_a_built_in_environments_wrong_setting_is_named(check):
    with pytest.raises(Refusal, match="has no setting width; its config takes size, boxes, moves"):
        check({"name": "a", "text": {"id": "sokoban", "config": {"width": 6}}})


def test_requirements_reach_the_users_code_and_nothing_else(check, monkeypatch):
    """The wheel needs another beside it, an installed package, and a version of numpy that the trainer does not have."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    check.write("code/mine.py", "import grader, numpy\ndef f(): return grader.SCORE + numpy.FAKE")
    check.write("data.jsonl", sums(range(5)))
    wheels.write(check.folder, "grader", "1.0", "from helper import SCORE", ["helper", "pydantic", "numpy<1"])
    wheels.write(check.folder / "code", "helper", "2.0", "SCORE = 0.25")
    wheels.write(check.folder / "code", "numpy", "0.1", "FAKE = 1")
    environment = jobs.environment(path="data.jsonl", rewards=[{"function": "mine:f"}, {"name": "math"}])

    plan = check(environment, code={"path": "code", "requirements": ["grader-1.0-py3-none-any.whl"]})

    assert [pin.split("-")[0] for pin in plan.resolved.requirements] == ["grader", "helper", "numpy"]
    assert check.scored()[0].parts == {"mine:f": 1.25, "math": 1}
    assert (
        subprocess.run(
            [sys.executable, "-c", "import numpy, importlib.util as u; numpy.ones(1); assert not u.find_spec('grader')"]
        ).returncode
        == 0
    )
    with pytest.raises(Refusal, match=r"requirements cannot be met: .*no-such-package"):
        check(environment, code={"path": "code", "requirements": ["no-such-package"]})


def test_a_requirement_by_name_is_pinned(check):
    check.write("code/mine.py", "import roman\ndef f(): return roman.fromRoman('IV')")
    plan = check(
        jobs.environment(rewards=[{"function": "mine:f", "success": False}]),
        code={"path": "code", "requirements": ["roman>=4,<4.2"]},
    )
    assert (plan.resolved.requirements, check.scored()[0].reward) == (["roman==4.1"], 4)


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cut short"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "vit"}'), "causal language model"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_a_model_that_cannot_be_loaded_is_refused(check, tiny_model, damage, phrase):
    damage(shutil.copytree(tiny_model, check.folder / "model"))
    with pytest.raises(Refusal, match=phrase):
        check(jobs.environment(), model={"name": "./model"})


def test_a_run_does_not_go_on_with_changed_data_or_code(check):
    def record():
        return check(jobs.environment(path="data.jsonl")).record("test")

    check.write("code/mine.py", "A = 1")
    check.write("data.jsonl", sums(range(5)))
    before = record()
    check.write("code/notes.txt", "not code")
    resume_checks.require_same_run(before, record(), "run")
    check.write("code/mine.py", "A = 2")
    check.write("data.jsonl", sums(range(6)))
    with pytest.raises(Refusal, match="the data of environment sums and the code changed"):
        resume_checks.require_same_run(before, record(), "run")


@pytest.mark.parametrize(("answer", "phrase"), [("(7.5)", "is read as positive"), ("7,5", "may have a decimal comma")])
def test_an_ambiguous_number_is_pointed_out_once(check, answer, phrase):
    check.write("data.csv", f"prompt;answer\na;1\nb;{answer}\nc;{answer}\n")
    check(jobs.environment(path="data.csv"))
    [notice] = check.notices
    assert notice.startswith(f"data.csv, row 2: the answer {answer} {phrase}")


def test_held_out_rows_enter_no_training_under_another_template(check):
    check.write("data.jsonl", sums(range(50)))
    plan = check(
        jobs.environment("a", path="data.jsonl"),
        jobs.environment("b", path="data.jsonl", promptTemplate="Say {{ prompt }}"),
    )
    trained, held_out = (
        {
            tasks[index].id
            for splits in plan.splits.values()
            for tasks in [getattr(splits, part)]
            for index in range(len(tasks))
        }
        for part in ("train", "held_out")
    )
    assert (len(trained | held_out), trained & held_out) == (50, set())


def test_a_secret_among_the_settings_is_pointed_out(check, tasks):
    check.write("code/mine.py", "def score(completion, api_key):\n    return len(completion)\n")
    check(jobs.environment(path=tasks, rewards=[{"function": "mine:score", "config": {"apiKey": "sk-123456789"}}]))
    [notice] = [text for text in check.notices if "secret" in text]
    assert "spec.environments[0].dataset.rewards[0].config.apiKey" in notice and "sk-" not in notice
