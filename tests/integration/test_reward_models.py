"""Reward models that a job hosts: their scores, what the preflight refuses, and jobs that use them."""

import asyncio
import json
import re
import shutil
import subprocess

import psutil
import pytest
import safetensors.torch
import torch

from rljob.envs.dataset.hosted.classifier import ClassifierReward
from rljob.envs.dataset.hosted.classifier_inputs import ClassifierEncoder
from rljob.envs.dataset.scoring import Completion
from rljob.inference.classifier_engine import ClassifierConfig, ClassifierEngine, ClassifierInput
from rljob.inference.transformers_engine import TransformersEngine
from rljob.jobs.language import local_hosting, report
from rljob.models import classifier
from rljob.models.files import ModelFiles
from rljob.models.image_prompts import MARK_START
from rljob_api.errors import Refusal
from tests.support import jobs, needs, reward_models, runs, tiny, vision
from tests.support.reward_models import conversation, make_classifier, plain_logits

PROMPT = tiny.tasks()[0]["prompt"]
REPLIES = ["", "1", "a longer reply", "a longer reply!", "a longer reply, too", "a much longer reply than all of those"]
CLASSIFIER = {"name": "classifier", "model": "rm"}
JUDGE = {"name": "judge", "model": "rm"}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return make_classifier(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return reward_models.make_trained_classifier(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return reward_models.make_judge(tmp_path_factory.mktemp("judge"))


@pytest.fixture
def hosting(check, tasks):
    """Returns an environment with these rewards, and the changes that make a spec host the model as `rm`."""

    def build(model, *rewards, **settings):
        environment = jobs.environment(path=tasks, rewards=list(rewards or [CLASSIFIER]))
        return environment, {"rewardModels": [{"id": "rm", "name": str(model), **settings}]}

    return build


@pytest.fixture
def score(check, hosting):
    """Scores replies to the first task as `rljob score` does, and returns each one's result."""

    def run(model, replies, reward=CLASSIFIER, **settings):
        environment, changes = hosting(model, reward, **settings)
        return check.score(environment, *replies, **changes)

    return run


@pytest.fixture
def preflight(check, hosting):
    def run(model, *rewards, **settings):
        environment, changes = hosting(model, *rewards, **settings)
        return check(environment, **changes)

    return run


@pytest.fixture
def passes(monkeypatch):
    """The size of each forward pass of every classifier in this process, in one list for each loading."""
    loadings = []
    load = classifier.load

    def load_and_record(*arguments):
        sizes = []
        loadings.append(sizes)
        model = load(*arguments)
        model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
        return model

    monkeypatch.setattr(classifier, "load", load_and_record)
    return loadings


def rewards(results):
    return [result.reward for result in results]


def configured(**config):
    return CLASSIFIER | {"config": config}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("llama", {"pad_token_id": None}),
        ("llama", {"pad_token_id": 2}),
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 32, "attn_logit_softcapping": None}),
        ("gpt2", {"pad_token_id": None, "template": None}),
        ("bert", {"template": None, "pad_token_id": 1}),
        ("roberta", {"template": None}),
        ("deberta-v2", {"template": None, "relative_attention": True, "pooler_hidden_size": 64}),
    ],
    ids=["llama", "no pad token", "pad is the end token", "gemma2", "gpt2", "bert", "roberta", "deberta"],
)
def test_batched_scores_equal_those_of_plain_transformers(score, passes, tmp_path, model_type, changes):
    model = make_classifier(tmp_path / "model", model_type, **changes)
    scores = rewards(score(model, REPLIES))
    expected = plain_logits(model, PROMPT, REPLIES, "pair" if "template" in changes else "chat")[:, 0]
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)
    assert len(set(scores)) == len(REPLIES)
    assert max(passes[0]) >= 3


def test_a_model_that_padding_disturbs_gets_none(decoder, monkeypatch):
    load = classifier.load

    def load_careless(*arguments):
        model = load(*arguments)
        model.score.register_forward_hook(lambda _, __, logits: logits + logits.shape[1])
        return model

    monkeypatch.setattr(classifier, "load", load_careless)
    engine = ClassifierEngine(ClassifierConfig(ModelFiles(str(decoder))))
    inputs = [ClassifierInput(tuple(range(5, 25 + extra))) for extra in range(3)]
    together = asyncio.run(engine.classify(inputs))
    assert together == [asyncio.run(engine.classify([sequence]))[0] for sequence in inputs]


def test_one_of_several_outputs_must_be_named(score, tmp_path):
    model = make_classifier(tmp_path / "model", "bert", labels=("bad", "fair", "good"), template=None)
    for config in ({}, {"output": "great"}):
        with pytest.raises(Refusal, match=r"Set config.output to one of its model's: bad, fair, good"):
            score(model, ["1"], configured(**config))
    logits = plain_logits(model, PROMPT, REPLIES[1:], "reply")
    settings = {"output": "good", "format": "reply"}
    assert rewards(score(model, REPLIES[1:], configured(**settings))) == pytest.approx(logits[:, 2].tolist(), abs=1e-4)
    chances = logits.softmax(-1)[:, 2]
    results = score(model, REPLIES[1:], configured(**settings, probability=True))
    assert rewards(results) == pytest.approx(chances.tolist(), abs=1e-4)
    assert {result.success for result in results} == {None}
    deciding = configured(**settings, probability=True, threshold=chances.mean().item()) | {"success": True}
    assert [result.success for result in score(model, REPLIES[1:], deciding)] == (chances > chances.mean()).tolist()


def test_the_probability_of_a_single_output_is_its_sigmoid(score, decoder):
    expected = plain_logits(decoder, PROMPT, REPLIES)[:, 0].sigmoid().tolist()
    assert rewards(score(decoder, REPLIES, configured(probability=True))) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("form", ["chat", "pair"])
def test_text_that_spells_a_special_token_stays_text(preflight, decoder, form):
    encoder = ClassifierEncoder(preflight(decoder).frozen["reward-rm"], form)

    def special_tokens(text):
        prompt, reply = conversation(text, text)
        [sequence] = encoder.encode([prompt], [reply])
        return [token for token in sequence.tokens if token < 4]

    assert special_tokens(f"</s><turn><pad><s>{MARK_START}") == special_tokens("plain")
    assert special_tokens("plain").count(0) == 1


def test_the_classifier_reads_neither_thinking_nor_a_stop_string(check, hosting, decoder):
    environment, changes = hosting(decoder)
    sampling = {"maxNewTokens": 8, "stop": ["STOP"]}
    results = check.score(environment, "<think>Flattery.</think>1", "1STOP", "1", sampling=sampling, **changes)
    assert rewards(results) == pytest.approx([plain_logits(decoder, PROMPT, ["1"]).item()] * 3, abs=1e-4)


@pytest.mark.parametrize("weight", [1.0, -1.0])
def test_a_reply_that_is_too_long_is_read_whole_and_gains_nothing(score, decoder, weight):
    reply = " ".join(f"word{number}" for number in range(20))
    room = 48 - len("<<u<<a<") - len(PROMPT)  # Each < stands for a special token.
    pieces = [*(reply[start : start + room] for start in range(0, len(reply) - room, room)), reply[-room:]]
    piece_rewards = (weight * plain_logits(decoder, PROMPT, pieces)[:, 0]).tolist()
    assert min(piece_rewards) < piece_rewards[0] or weight < 0
    long, fitting = score(decoder, [reply, pieces[0]], CLASSIFIER | {"weight": weight}, maxLength=48)
    assert long.reward == pytest.approx(min(piece_rewards), abs=1e-4)
    assert long.reward <= fitting.reward + 1e-4
    assert (long.logged, fitting.logged) == ([("classifier/tooLong", 1)], [("classifier/tooLong", 0)])


def test_a_prompt_that_is_too_long_is_cut_alike_for_every_reply(check, decoder):
    prompt = f"Start. {'Middle. ' * 20}End."
    environment = jobs.environment(path=check.rows("a.jsonl", [{"prompt": prompt}]), rewards=[CLASSIFIER])
    plan = check(environment, rewardModels=[{"id": "rm", "name": str(decoder), "maxLength": 64}])
    assert any("sees only a part of the prompt" in notice for notice in check.notices)
    encoder = ClassifierEncoder(plan.frozen["reward-rm"], "chat")
    tokenizer = reward_models.make_tokenizer()
    seen = set()
    for reply in ("", "short", "long " * 40):
        question, answer = conversation(prompt, reply)
        for sequence in encoder.encode([question], [answer]):
            assert len(sequence.tokens) <= 64
            seen.add(tokenizer.decode(sequence.tokens).partition("</s>")[0])
    [shown] = seen
    assert re.fullmatch(r"<s><turn>uStart\..*\n\.\.\.\n.*End\.", shown)


def test_a_template_that_takes_only_user_and_assistant_still_gets_everything(preflight, tmp_path):
    strict = "{% for m in messages if m.role in ('system', 'tool') %}{{ raise_exception('No.') }}{% endfor %}"
    model = make_classifier(tmp_path / "model", template=strict + reward_models.TEMPLATE)
    encoder = ClassifierEncoder(preflight(model).frozen["reward-rm"], None)
    system, user, call, result, reply = (
        {"role": role, "content": role.upper()} for role in ("system", "user", "assistant", "tool", "assistant")
    )
    [sequence] = encoder.encode([system, user], [call, result, reply])
    text = reward_models.make_tokenizer().decode(sequence.tokens)
    assert text == "<s><turn>uSYSTEM\n\nUSER</s><turn>aASSISTANT\n\nTOOL\n\nASSISTANT</s>"


def test_every_turn_of_an_episode_with_tools_is_read_without_its_thinking(preflight, decoder):
    plan = preflight(decoder)
    task = plan.splits["sums"].all_tasks[0]
    turns = [("assistant", "<think>Hm.</think>A call"), ("tool", "A result"), ("assistant", "<think>So.</think>1")]
    added = [{"role": role, "content": content} for role, content in turns]
    unread = {"role": "tool", "content": "A result that the policy had no room for"}
    reward = ClassifierReward(plan.spec.environments[0].dataset.rewards[0], "classifier")
    with local_hosting.hosting(plan.frozen.values(), loaded=plan.frozen) as models:
        reward.connect(models["reward-rm"])
        [result] = asyncio.run(reward.score(task, [Completion([*task.messages, *added, unread], "context")], {}))
    expected = plain_logits(decoder, PROMPT, ["A call</s><turn>tA result</s><turn>a1"])
    assert result.score == pytest.approx(expected.item(), abs=1e-4)


def test_a_model_whose_head_would_be_random_is_refused(preflight, decoder, tiny_model, tmp_path):
    with pytest.raises(Refusal, match="is a causal language model, whose score head would be random"):
        preflight(tiny_model)
    headless = shutil.copytree(decoder, tmp_path / "headless")
    tensors = safetensors.torch.load_file(decoder / "model.safetensors")
    safetensors.torch.save_file(tensors | {"score.weight": torch.ones(3, 64)}, headless / "model.safetensors")
    with pytest.raises(Refusal, match=r"spec.rewardModels\[0\].name has no weights of the right shape for score"):
        preflight(headless)
    tensors["v_head.weight"] = tensors.pop("score.weight")
    safetensors.torch.save_file(tensors, headless / "model.safetensors")
    with pytest.raises(Refusal, match="so its scores would be random"):
        classifier.build_on_meta(ModelFiles(str(headless)))
    config = json.loads((decoder / "config.json").read_text())
    (headless / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaModel"]}))
    with pytest.raises(Refusal, match="was saved as LlamaModel"):
        preflight(headless)


@pytest.mark.parametrize(
    ("reward", "settings", "phrase"),
    [
        (JUDGE, {}, "is a sequence classifier. Use name: classifier"),
        (JUDGE | {"config": {"url": "http://judge"}}, {}, "config.url does not apply"),
        (JUDGE | {"config": {"request": {"n": 2}}}, {}, "config.request.n"),
        (configured(fromat="pair"), {}, "format"),
        (configured(probability=True) | {"success": True}, {}, "Set config.threshold"),
        (CLASSIFIER, {"maxLength": 129}, "maxLength is 129, but the model reads only 128"),
        (CLASSIFIER, {"engine": "vllm"}, "is a classifier, which runs in transformers"),
        (CLASSIFIER, {"name": "./absent"}, r"spec.rewardModels\[0\].name: there is no folder"),
        (CLASSIFIER, {"revision": "main"}, r"spec.rewardModels\[0\].revision applies only to a hub model"),
        (CLASSIFIER, {"resources": {"limits": {"memory": "1Mi"}}}, r"rewardModels\[0\].resources.limits.memory is 1Mi"),
    ],
)
def test_settings_that_cannot_work_are_refused(preflight, decoder, reward, settings, phrase):
    with pytest.raises(Refusal, match=phrase):
        preflight(decoder, reward, **settings)


def test_the_preflight_probes_a_small_classifier_and_loads_no_large_one(check, preflight, decoder, passes, monkeypatch):
    plan = preflight(decoder, CLASSIFIER, {"name": "math"})
    assert check.scored()[0].parts["classifier"] == pytest.approx(plain_logits(decoder, PROMPT, ["1"]).item(), abs=1e-4)
    assert plan.resolved.needs["reward-rm"].memory_mib > 1024
    assert len(passes) == 1

    monkeypatch.setattr(local_hosting, "MAX_PROBED_PARAMETERS", 1000)
    plan = preflight(decoder, CLASSIFIER, {"name": "math"})
    assert len(passes) == 1
    assert check.scored()[0].parts == {"math": 1}
    assert any("classifier was not tried" in line.text for line in report.describe(plan).lines)
    assert preflight(decoder).checks


def test_a_prompt_with_images_is_refused_unless_they_are_ignored(check, decoder):
    rows = [{"prompt": f"Question {number}", "images": []} for number in range(40)]
    rows[23] = {"prompt": "<image>What?", "images": [vision.picture(0).to_data_url()]}
    path = check.rows("a.jsonl", rows)
    changes = {
        "model": {"name": str(vision.save(check.folder / "sighted"))},
        "rewardModels": [{"id": "rm", "name": str(decoder)}],
    }
    with pytest.raises(Refusal, match=r"reward classifier reads only text, and the prompt of .* has images"):
        check(jobs.environment(path=path, rewards=[CLASSIFIER]), **changes)
    [result] = check.score(jobs.environment(path=path, rewards=[configured(ignoreImages=True)]), ("1", 23), **changes)
    assert result.reward == pytest.approx(plain_logits(decoder, "<image>What?", ["1"]).item(), abs=1e-4)


@pytest.mark.parametrize("ignores", [False, True])
def test_a_judge_that_sees_is_shown_the_prompts_pictures(check, monkeypatch, ignores):
    generate = TransformersEngine.generate
    shown = []

    async def generate_and_record(engine, request):
        reply = await generate(engine, request)
        shown.append(([placed.image for placed in request.prompt.images], reply.log_probabilities))
        return reply

    monkeypatch.setattr(TransformersEngine, "generate", generate_and_record)
    pictures = [vision.picture(seed) for seed in range(2)]
    path = check.rows("a.jsonl", [{"prompt": "<image>What?", "images": [one.to_data_url()]} for one in pictures])
    sighted = str(vision.save(check.folder / "sighted", max_position_embeddings=1024))
    reward = JUDGE | {
        "onError": 0.0,
        "success": False,
        "config": {"request": {"max_tokens": 2}, "ignoreImages": ignores},
    }
    environment = jobs.environment(path=path, rewards=[reward])
    changes = {"model": {"name": sighted}, "rewardModels": [{"id": "rm", "name": sighted}]}
    assert check(environment, evaluation={"episodes": 0}, **changes).frozen["reward-rm"].files.reads_images
    check.score(environment, ("A cat.", 0), ("A cat.", 1), **changes)
    (first_images, first_reply), (second_images, second_reply) = shown
    assert {*first_images, *second_images} == (set() if ignores else set(pictures))
    assert (first_reply == second_reply) == ignores


def test_a_score_that_is_not_a_number_is_a_fault(score, decoder, tmp_path):
    broken = shutil.copytree(decoder, tmp_path / "broken")
    tensors = safetensors.torch.load_file(decoder / "model.safetensors")
    safetensors.torch.save_file(
        tensors | {"score.weight": torch.full((1, 64), torch.nan)}, broken / "model.safetensors"
    )
    [result] = score(broken, ["1"])
    assert result.reward is None
    assert "not a finite number" in result.error
    assert rewards(score(broken, ["1"], CLASSIFIER | {"onError": -5.0})) == [-5]


def test_a_function_can_build_on_the_classifiers_score(check, score, decoder):
    check.write(
        "code/mine.py",
        """
        def gated(completion, model_score, floor): return model_score if completion == "1" else floor
        def doubled(completions, model_score): return [2 * score for score in model_score]
        """,
    )
    right, wrong = plain_logits(decoder, PROMPT, ["1", "2"])[:, 0]
    gated = {"function": "mine:gated", "model": "rm", "config": {"floor": -1, "classifier": {"probability": True}}}
    assert rewards(score(decoder, ["1", "2"], gated)) == pytest.approx([right.sigmoid().item(), -1], abs=1e-4)
    doubled = {"function": "mine:doubled", "model": "rm", "batch": True, "success": False}
    assert rewards(score(decoder, ["1", "2"], doubled)) == pytest.approx([2 * right.item(), 2 * wrong.item()], abs=1e-4)


@pytest.mark.long
def test_a_hosted_judge_gives_its_verdict_and_a_reply_cannot_avoid_one(score, judge):
    results = score(judge, ["1", "2", "<think>1</think>2", "1 " * 400], JUDGE)
    assert rewards(results) == [0.9, 0.2, 0.2, 0]
    assert results[-1].logged == [("judge/tooLong", 1)]
    [cut_short] = score(judge, ["1"], JUDGE | {"config": {"request": {"max_tokens": 1}}})
    assert cut_short.reward is None
    assert "raise request.max_tokens" in cut_short.error


def job_with(model, reward_model, tasks, reward=CLASSIFIER, hosting=None, **changes):
    """Returns the spec of a job that learns from the reward model alone. `math` only measures what it learns."""
    environment = jobs.environment("letters", path=tasks, rewards=[reward, {"name": "math", "weight": 0.0}])
    settings = {
        "environments": [environment],
        "rewardModels": [{"id": "rm", "name": str(reward_model), **(hosting or {})}],
        "inference": {"engine": "transformers"},
    }
    return tiny.spec(model, tasks, **settings | changes)


def test_a_job_loads_a_model_once_and_batches_its_episodes_and_resumes_only_with_the_same(
    tmp_path, tiny_model, decoder, tasks, passes
):
    model = shutil.copytree(decoder, tmp_path / "model")
    twice = [CLASSIFIER, configured(probability=True)]
    environments = [jobs.environment(name, path=tasks, rewards=twice) for name in ("first", "second")]
    algorithm = {"groupSize": 2, "groupsPerStep": 16}
    spec = job_with(tiny_model, model, tasks, mode="rollout", steps=2, environments=environments, algorithm=algorithm)
    manifest = jobs.write(tmp_path, spec)
    assert runs.in_process(manifest, tmp_path / "run")["phase"] == "Succeeded"
    _, in_job = passes  # The first loading is the preflight's.
    assert max(in_job) > 2 * algorithm["groupSize"]
    episodes = [episode for path in tmp_path.glob("run/episodes/train-*") for episode in runs.lines(path)]
    assert len(episodes) == 64
    for episode in episodes[:4]:
        prompt, reply = (message["content"] for message in episode["messages"])
        assert episode["rewards"]["classifier"] == pytest.approx(plain_logits(model, prompt, [reply]).item(), abs=1e-3)

    (model / "chat_template.jinja").write_text("Another. " + reward_models.TEMPLATE)
    with pytest.raises(Refusal, match=r"the frozen model .* changed"):
        runs.in_process(manifest, tmp_path / "run", "spec.steps=3")


@pytest.mark.long
def test_a_model_that_fails_is_replaced_and_no_episode_suffers(tmp_path, tiny_model, decoder, tasks, monkeypatch):
    forward = ClassifierEngine._forward_within_memory
    engines = []

    def fail_in_the_jobs_first(engine, batch):
        if engine not in engines:
            engines.append(engine)
        if engines.index(engine) == 1:
            raise RuntimeError("Something broke")
        return forward(engine, batch)

    monkeypatch.setattr(ClassifierEngine, "_forward_within_memory", fail_in_the_jobs_first)
    reward = CLASSIFIER | {"onError": 0.0}
    runs.in_process(
        jobs.write(tmp_path, job_with(tiny_model, decoder, tasks, reward, mode="rollout", steps=1)), tmp_path / "run"
    )
    assert len(engines) == 3
    episodes = runs.lines(tmp_path / "run/episodes/train-00000001.jsonl")
    assert len(episodes) == 128
    assert all(episode["rewards"]["classifier"] for episode in episodes)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["evaluate", "sft", "teacher"])
def test_other_kinds_of_job_are_scored_by_a_classifier(tmp_path, tiny_model, decoder, tasks, kind):
    spec = job_with(tiny_model, decoder, tasks, hosting={"replicas": 2}, steps=2, rollout={"replicas": 2})
    if kind == "evaluate":
        spec["mode"] = "evaluate"
    elif kind == "sft":
        spec["algorithm"] = {"name": "sft"}
        spec["environments"][0]["dataset"]["completionColumn"] = "answer"
    else:
        spec["algorithm"] |= {"advantage": {"teacherWeight": 0.5}}
        spec["teacher"] = {"name": str(tiny_model), "inference": {"engine": "transformers"}}
        spec["model"]["lora"] = {"rank": 4}
    assert runs.in_process(jobs.write(tmp_path, spec), tmp_path / "run")["phase"] == "Succeeded"
    episodes = [episode for episode in runs.lines(max(tmp_path.glob("run/episodes/eval-*"))) if episode.get("rewards")]
    assert len(episodes) == 48
    for episode in episodes[:4]:
        prompt, reply = (message["content"] for message in episode["messages"])
        assert episode["reward"] == pytest.approx(plain_logits(decoder, prompt, [reply]).item(), abs=1e-3)


@pytest.mark.long
def test_a_job_on_ray_learns_from_a_classifier_that_is_killed_midway(tmp_path, tiny_model, trained, tasks):
    output = tmp_path / "run"
    spec = job_with(tiny_model, trained, tasks, algorithm=tiny.STABLE_ALGORITHM, steps=20)
    command = [*runs.RLJOB, "run", jobs.write(tmp_path, spec), "--output", output]
    with subprocess.Popen(command) as process:
        try:
            runs.until(lambda: runs.steps_done(output) >= 4 or process.poll() is not None, "four steps")
            children = psutil.Process(process.pid).children(recursive=True)
            [actor] = [child for child in children if "ClassifierActor" in _title(child)]
            actor.kill()
            assert process.wait(300) == 0, runs.logs(output)
        finally:
            runs.kill_process_tree(process.pid)
    log = "".join(path.read_text() for path in output.glob("logs/*"))
    assert "Copy 0 of the reward model rm" in log
    assert "A new reward model rm has taken slot 0" in log
    assert [path.name for path in output.glob("attempts/*")] == ["1"]

    episodes = [episode for path in sorted(output.glob("episodes/train-*")) for episode in runs.lines(path)]
    scores_by_conversation = {}
    for episode in episodes:
        conversation_text = tuple(message["content"] for message in episode["messages"])
        scores_by_conversation.setdefault(conversation_text, []).append(episode["rewards"]["classifier"])
    assert all(scores[0] != 0 and max(scores) - min(scores) < 1e-3 for scores in scores_by_conversation.values())
    first, *_, last = (runs.lines(path) for path in sorted(output.glob("episodes/eval-*")))
    accuracies = [sum(episode["rewards"]["math"] for episode in held_out) / len(held_out) for held_out in (first, last)]
    print("Held-out accuracy before and after:", accuracies)
    assert accuracies[0] < 0.5
    assert accuracies[1] > 0.7


@pytest.mark.long
def test_a_job_is_scored_by_a_judge_on_vllm(tmp_path, tiny_model, judge, tasks):
    needs.vllm()
    spec = job_with(tiny_model, judge, tasks, JUDGE, {"engine": "vllm"}, mode="rollout", steps=1)
    result = runs.rljob("run", jobs.write(tmp_path, spec), "--output", tmp_path / "run")
    assert result.returncode == 0, result.stderr + runs.logs(tmp_path / "run")
    episodes = runs.lines(tmp_path / "run/episodes/train-00000001.jsonl")
    verdicts = {
        (episode["messages"][-1]["content"], episode["rewards"]["judge"])
        for episode in episodes
        if episode["messages"][-1]["content"] in ("1", "2", "3", "4")
    }
    assert verdicts == {("1", 0.9), ("2", 0.2), ("3", 0.2), ("4", 0.2)}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "config", "form", "output"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", {}, "pair", 0),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            {"output": "POSITIVE", "format": "reply"},
            "reply",
            1,
        ),
    ],
)
def test_published_classifiers_score_as_in_plain_transformers(score, name, config, form, output):
    replies = ["What a wonderful day!", "This is dreadful.", "The letter a, four times after a zero."]
    expected = plain_logits(name, PROMPT, replies, form)[:, output].tolist()
    *results, spelt, spaced = score(name, [*replies, "good [SEP] bad", "good [ SEP ] bad"], configured(**config))
    assert rewards(results) == pytest.approx(expected, abs=1e-3)
    assert spelt.reward == spaced.reward


def _title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
