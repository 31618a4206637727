"""Jobs with a teacher: what the preflight refuses, what a run reports, and how it recovers."""

import json
import shutil
import statistics
import subprocess

import psutil
import pytest

import rljob
from rljob_api.errors import Refusal
from rljob_cli.jobs import episodes
from tests.support import jobs, needs, runs, teachers, tiny, vision

DISTILL = {"name": "distill"}
TRANSFORMERS = {"engine": "transformers"}
LOSSES = """
    def plain(log_probs, **others):
        return -log_probs

    def with_reference(log_probs, reference_log_probs, token_ids):
        return (token_ids > 0) * (log_probs - reference_log_probs - 1) ** 2

    def with_teacher(log_probs, teacher_log_probs):
        return (log_probs - teacher_log_probs) ** 2
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teachers.make_trained(tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def check_teacher(check, tasks):
    """A function that runs the preflight of a distillation job with the teacher in a folder."""

    def run(folder, dataset=None, **changes):
        environment = {"name": "letters", "dataset": {"path": tasks} | (dataset or {})}
        return check(environment, **({"teacher": {"name": str(folder)}, "algorithm": DISTILL} | changes))

    return run


def test_padded_embeddings_and_further_tokens_are_the_same_vocabulary(check, check_teacher, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    plan = check_teacher(teachers.make_random(tmp_path / "teacher", tokenizer=tokenizer, vocab_size=320))
    assert check.notices == []
    assert plan.memory_inputs.teacher_shape == plan.teacher.shape
    assert not plan.splits["letters"].held_out


def test_another_vocabulary_of_the_same_size_is_refused(check_teacher, tmp_path):
    teacher = teachers.make_random(tmp_path / "teacher", tokenizer=tiny.make_tokenizer(["ab"]))
    with pytest.raises(Refusal, match="1 of 262 ids differ, such as 256, which is 'xy' for the policy and 'ab' for"):
        check_teacher(teacher)


def test_a_teacher_that_ends_replies_with_another_token_is_refused(check, check_teacher, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE.replace("<|end|>", "<|system|>")
    teacher = teachers.make_random(tmp_path / "teacher", tokenizer=tokenizer)
    with pytest.raises(Refusal, match=r"ends a reply with '<\|system\|>'.*never to stop"):
        check_teacher(teacher)
    check_teacher(teacher, model={"chatTemplate": tokenizer.chat_template})
    assert check.notices == []
    check_teacher(teacher, sampling={"maxNewTokens": 8, "stop": ["<|system|>"]})
    assert "its own template writes" in check.notices[0]


def test_a_teachers_shorter_context_lowers_the_default_and_refuses_more(check_teacher, tmp_path):
    teacher = teachers.make_random(tmp_path / "teacher", max_position_embeddings=48)
    assert check_teacher(teacher).resolved.max_length == 48
    with pytest.raises(Refusal, match=r"spec\.teacher reads only 48 tokens, and an episode may have 64"):
        check_teacher(teacher, model={"maxLength": 64})


def test_errors_name_the_teacher_and_an_evaluation_needs_rewards(check, check_teacher, teacher):
    with pytest.raises(Refusal, match=r"spec\.teacher\.name: there is no folder"):
        check_teacher("./missing")
    check.write("held-out.jsonl", json.dumps({"prompt": "another task"}))
    with pytest.raises(Refusal, match="letters, evalPath needs rewards to evaluate with"):
        check_teacher(teacher, {"evalPath": "held-out.jsonl"})
    with pytest.raises(Refusal, match=r"spec\.evaluation\.every needs an environment with rewards"):
        check_teacher(teacher, evaluation={"every": 2})


def test_a_teacher_must_read_images_as_the_policy_does(check, check_teacher, tmp_path):
    pupil = vision.save(tmp_path / "pupil")
    model = {"name": str(pupil), "maxLength": 128, "readsImages": True}
    assert check_teacher(pupil, model=model).teacher.files.reads_images

    coarser = shutil.copytree(pupil, tmp_path / "coarser")
    settings = json.loads((coarser / "processor_config.json").read_text())
    settings["image_processor"]["size"]["longest_edge"] = 96 * 96
    (coarser / "processor_config.json").write_text(json.dumps(settings))
    with pytest.raises(Refusal, match=r"spec\.teacher turns an image of 300x700 pixels into other tokens"):
        check_teacher(coarser, model=model)
    blind = teachers.make_random(tmp_path / "blind", tokenizer=check_teacher(pupil, model=model).chat.tokenizer)
    with pytest.raises(Refusal, match=r"spec\.teacher reads only text"):
        check_teacher(blind, model=model)


@pytest.mark.long
def test_a_loss_function_decides_which_models_are_loaded(check, teacher, tmp_path):
    """This is long because each preflight imports torch in a child process."""
    check.write("code/mine.py", LOSSES)

    def with_loss(name, **changes):
        return check(jobs.environment(), algorithm={"loss": {"function": f"mine:{name}"}}, **changes)

    plain, with_reference = map(with_loss, ("plain", "with_reference"))
    assert plain.resolved.loss_arguments == []
    assert with_reference.resolved.loss_arguments == ["token_ids", "reference_log_probs"]
    added_bytes = with_reference.memory_inputs.rank_memory(4).device - plain.memory_inputs.rank_memory(4).device
    assert added_bytes == 4 * plain.resolved.parameters
    with pytest.raises(Refusal, match=r"takes teacher_log_probs, which needs spec\.teacher"):
        with_loss("with_teacher")
    with pytest.raises(Refusal, match=r"Nothing uses spec\.teacher"):
        with_loss("plain", teacher={"name": str(teacher)})


def run_in_process(spec, output):
    status = rljob.run(jobs.manifest(spec | {"inference": TRANSFORMERS}), output, in_process=True)
    assert status["phase"] == "Succeeded"
    return status, runs.lines(output / "metrics.jsonl")


def spec_without_rewards(pupil, teacher, tmp_path, steps):
    lines = (json.dumps({"prompt": task["prompt"]}) + "\n" for task in tiny.tasks())
    (tmp_path / "prompts.jsonl").write_text("".join(lines))
    prompts = [{"name": "letters", "dataset": {"path": str(tmp_path / "prompts.jsonl")}}]
    return teachers.spec(pupil, teacher, "", environments=prompts, evaluation={}, steps=steps)


@pytest.mark.long
def test_a_job_without_rewards_halves_its_divergence(tiny_model, teacher, tmp_path):
    """The divergence can stay level for 20 steps before it falls, as it does with the formula in plain PyTorch."""
    _, metrics = run_in_process(spec_without_rewards(tiny_model, teacher, tmp_path, steps=40), tmp_path / "run")
    assert statistics.mean(line["teacherKl"] for line in metrics[-5:]) < metrics[0]["teacherKl"] / 2


def test_a_job_without_rewards_reports_its_divergence(tiny_model, teacher, tmp_path):
    """The same job with the teacher on an engine must take the same steps."""
    spec = spec_without_rewards(tiny_model, teacher, tmp_path, steps=2)
    status, metrics = run_in_process(spec, tmp_path / "ranks")

    assert metrics[-1]["teacherKl"] > 0.5
    assert status["loss"] == pytest.approx(metrics[-1]["teacherKl"], rel=0.02)
    assert "reward" not in status and "evaluation" not in status
    assert not any(condition["type"] == "FlatReward" for condition in status["conditions"])
    assert all((line["reward"], line["faulted"], line["rowsTrained"]) == (None, 0, 96) for line in metrics)
    episode = runs.lines(tmp_path / "ranks/episodes/train-00000002.jsonl")[0] | {"step": 2, "split": "train"}
    assert episode["reward"] is None
    assert not episodes.EpisodeFilter(range(2, 3), only_faults=True).matches(episode)

    spec["teacher"] |= {"inference": TRANSFORMERS}
    _, on_engine = run_in_process(spec, tmp_path / "engine")
    for name in ("teacherKl", "gradientNorm"):
        assert [line[name] for line in on_engine] == pytest.approx([line[name] for line in metrics], rel=0.02)


@pytest.mark.long
def test_a_resumed_run_keeps_its_teacher(tiny_model, teacher, tmp_path, tasks):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    spec = teachers.spec(tiny_model, copy, tmp_path / tasks, steps=2)
    run_in_process(spec, tmp_path / "first")
    fork = {"steps": 3, "from": {"path": str(tmp_path / "first"), "resume": True}}
    _, in_fork = run_in_process(fork, tmp_path / "fork")
    _, extended = run_in_process(spec | {"steps": 3}, tmp_path / "first")
    assert in_fork[-1]["teacherKl"] == extended[-1]["teacherKl"] > 0

    shutil.copy(tiny_model / "model.safetensors", copy)
    with pytest.raises(Refusal, match=r"the frozen model .*teacher"):
        run_in_process(spec | {"steps": 4}, tmp_path / "first")


@pytest.mark.long
def test_a_loss_function_gets_both_models_in_a_job(check, tiny_model, teacher, tmp_path, tasks):
    check.write(
        "code/mine.py",
        """
        def loss(log_probs, teacher_log_probs, reference_log_probs):
            return (log_probs - (teacher_log_probs + reference_log_probs) / 2) ** 2
        """,
    )
    algorithm = {"groupsPerStep": 4, "learningRate": 1e-3, "loss": {"function": "mine:loss"}}
    code = {"path": str(tmp_path / "code")}
    spec = teachers.spec(tiny_model, teacher, tmp_path / tasks, TRANSFORMERS, steps=2, algorithm=algorithm, code=code)
    _, (first, second) = run_in_process(spec, tmp_path / "run")
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    assert second["kl"] > 1e-4 and second["teacherKl"] > 0


@pytest.mark.long
def test_a_killed_teacher_is_replaced_and_a_killed_run_resumes(tiny_model, teacher, tmp_path, tasks):
    """The policy samples with transformers, which is deterministic, and the teacher scores with vLLM."""
    needs.vllm()
    output = tmp_path / "run"
    spec = teachers.spec(tiny_model, teacher, tmp_path / tasks, {"engine": "vllm"}, steps=30, checkpoint={"every": 4})
    command = ["run", jobs.write(tmp_path, spec | {"inference": TRANSFORMERS}), "--output", output]

    def children_after(step):
        runs.until(lambda: runs.steps_done(output) >= step or running.poll() is not None, f"step {step}", pause=0.02)
        assert running.poll() is None, runs.logs(output)
        return psutil.Process(running.pid).children(recursive=True)

    with subprocess.Popen([*runs.RLJOB, *command], stdout=subprocess.DEVNULL) as running:
        try:
            engines = [child for child in children_after(2) if "ray::EngineActor" in "".join(child.cmdline())]
            [teachers_engine] = [engine for engine in engines if runs_vllm(engine)]
            runs.kill_process_tree(teachers_engine.pid)
            children_after(10)
        finally:
            runs.kill_process_tree(running.pid)
    assert "A new teacher has taken slot 0" in "".join(path.read_text() for path in output.glob("logs/*"))
    assert (runs.status(output)["restarts"], runs.steps_done(output) < 30) == (0, True)

    # Where the teacher runs can be edited, and does not change what is learned.
    command[1] = jobs.write(tmp_path, spec | {"inference": TRANSFORMERS, "teacher": {"name": str(teacher)}})
    done = runs.rljob(*command)
    assert done.returncode == 0, done.stderr + runs.logs(output)
    assert "Resuming after step" in done.stdout
    metrics = runs.lines(output / "metrics.jsonl")
    assert [(line["step"], line["rowsTrained"]) for line in metrics] == [(step, 96) for step in range(1, 31)]

    evaluation = runs.status(output)["evaluation"]
    assert evaluation["last"]["reward"] > evaluation["first"]["reward"] + 0.2
    # Lost scores that counted as 0 would make the divergence negative.
    assert min(line["teacherKl"] for line in metrics[:5]) > 0


def runs_vllm(process):
    return any("vllm" in mapping.path for mapping in process.memory_maps())
