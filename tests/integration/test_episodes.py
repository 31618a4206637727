"""Episodes token by token. The engine is scripted, so that it can sample what a real one only seldom does."""

import asyncio
import json

import pytest

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Reply, to_trajectories
from rljob.inference.engine import Decoding
from rljob.models.chat import ChatTokenizer
from rljob.rollout.engine_router import EngineClient
from rljob.rollout.worker import GroupRequest, RolloutConfig, RolloutWorker
from rljob.runs import metrics
from rljob_api.errors import Refusal
from tests.support import jobs, tiny

COUNTER = """
import os
class Env:
    def __init__(self, goal=3, ending=(True, False), log=None, noise=0, scale=1):
        self.scale = scale
        self.goal, self.ending, self.log, self.noise = goal, ending, log, noise
    async def reset(self, *, seed, options):
        self.count = 0
        return options["split"], {}
    def step(self, action):
        if action == "crash":
            os._exit(1)
        self.count += 1
        return f"#{self.count}" + "z" * self.noise, len(action) * self.scale, *(self.ending if self.count == self.goal else (False, False)), {}
    def close(self):
        if self.log:
            open(self.log, "w").write("closed")
"""
# As Qwen3's: thinking is dropped from every reply before the last user's message, and tool calls are tagged JSON.
QWEN_LIKE = (
    '{% if tools %}{{ tools | tojson }} Call as <tool_call>{"name": ...}</tool_call>{% endif %}'
    "{% for m in messages %}<|{{ 'user' if m.role == 'tool' else m.role }}|>"
    "{% set old = m.role == 'assistant' and messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "{{ m.content.split('</think>')[-1] if old else m.content }}<|end|>{% endfor %}<|assistant|>"
)
LLAMA_LIKE = (
    '{% if tools %}{{ tools | tojson }} Use {"name": function name, "parameters": ...}{% endif %}'
    "{% for m in messages %}<|{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.content | trim }}<|end|>{% endfor %}<|assistant|>"
)
TOOLS = '''
import os
def divide(a: float, b: float = 1) -> float:
    """Divides.

    Args:
        a: The number
            on top.
        b: The one below.
    """
    return a / b

async def die():
    os._exit(1)
'''


@pytest.fixture
def run_group(check):
    """A function that runs one group. Each member is a list of replies, each a list of tokens or a text to be ended."""

    def run(environment, *members, max_new_tokens=200, **changes):
        check.write("code/mine.py", COUNTER + TOOLS)
        check.write("data.jsonl", '{"prompt": "6/2?", "answer": 3}')
        plan = check(environment, **changes)
        scripts, run.chat, run.requests = list(map(list, members)), plan.chat, []

        async def generate(request):
            run.requests.append(request)
            reply = (scripts[0] if len(members) == 1 else scripts.pop()).pop(0)
            tokens = (
                plan.chat.encode(reply + "<|end|>")
                if isinstance(reply, str)
                else plan.chat.tokenizer.convert_tokens_to_ids(reply)
            )
            tokens = tuple(tokens[: request.decoding.max_new_tokens])
            reason = "stop" if tokens[-1] in plan.chat.end_tokens else "length"
            return Reply(tokens, tuple(-token / 1000 for token in tokens), reason, len(run.requests))

        async def group():
            worker = RolloutWorker(
                RolloutConfig(plan.spec, plan.model, plan.resolved.max_length, plan.bundle), [EngineClient(generate)]
            )
            try:
                await worker.open()
                task = plan.splits[environment["name"]].train[0]
                return await worker.run_group(
                    GroupRequest(task, len(members), Decoding(Distribution(), max_new_tokens), 0)
                )
            finally:
                await worker.close()

        rollouts = asyncio.run(group())
        run.turns = [turn for rollout in rollouts for turn in rollout.turns]
        run.trajectories = to_trajectories(rollouts)
        run.rows = [row for trajectory in run.trajectories for row in trajectory.rows]
        return [rollout.episode for rollout in rollouts]

    return run


def counter(max_turns=10, **config):
    return {"name": "count", "text": {"class": "mine:Env", "maxTurns": max_turns, "config": config}}


def marked(run_group):
    """Each row as text, with every trained token in brackets."""
    decode = run_group.chat.tokenizer.decode
    return [
        "".join(
            f"[{decode([token])}]" if trained else decode([token])
            for token, trained in zip(row.tokens_T, row.sampled_T, strict=True)
        )
        for row in run_group.rows
    ]


def test_the_sampled_tokens_are_trained_and_no_others(run_group):
    """The first reply spells xy in two tokens, the second runs out, and the third has the model's other end token."""
    [episode] = run_group(
        counter(4, goal=4), [["x", "y", "<|end|>"], ["a", "b", "c"], ["xy", "<|eos|>"], "z"], max_new_tokens=3
    )
    assert marked(run_group) == [
        "<|user|>train<|end|><|assistant|>[x][y][<|end|>]<|user|>#1<|end|><|assistant|>[a][b][c]<|end|>"
        "<|user|>#2<|end|><|assistant|>[xy][<|eos|>]<|user|>#3<|end|><|assistant|>[z][<|end|>]"
    ]
    [row] = run_group.rows
    assert row.log_mu_N == pytest.approx(-row.tokens_T[row.sampled_T] / 1000)
    assert (episode.reward, episode.turn_rewards, episode.versions, episode.tokens) == (
        8,
        (2, 3, 2, 1),
        (1, 2, 3, 4),
        10,
    )
    assert len({request.seed for request in run_group.requests}) == 4


def test_a_template_that_drops_thinking_starts_a_new_row_and_the_episode_counts_once(run_group):
    [episode] = run_group(counter(), ["a", "?</think>b", "c"], model={"chatTemplate": QWEN_LIKE})
    first, second = marked(run_group)
    assert first.startswith("<|user|>train<|end|><|assistant|>[a][<|end|>]<|user|>#1<|end|><|assistant|>[?]")
    assert (
        second
        == "<|user|>train<|end|><|assistant|>a<|end|><|user|>#1<|end|><|assistant|>b<|end|><|user|>#2<|end|><|assistant|>[c][<|end|>]"
    )
    assert sum(len(row.log_mu_N) for row in run_group.rows) == episode.tokens
    assert [trajectory.turn_rewards for trajectory in run_group.trajectories] == [episode.turn_rewards]


@pytest.mark.parametrize(
    ("environment", "max_length", "reason", "turns", "reward"),
    [
        (counter(), 512, "terminated", 3, 6),
        (counter(ending=[False, True]), 512, "truncated", 3, 6),
        (counter(max_turns=2), 512, "maxTurns", 2, 4),
        (counter(), 13, "context", 1, 2),
        (counter(), 17, "context", 2, 2),
    ],
)
def test_every_episode_has_a_stop_reason(run_group, environment, max_length, reason, turns, reward):
    [episode] = run_group(environment, ["ab"] * 3, model={"maxLength": max_length})
    assert (episode.stop_reason, episode.turns, episode.reward) == (reason, turns, reward)
    assert len(run_group.rows[0]) <= max_length


@pytest.mark.parametrize(
    ("environment", "max_length", "ends_with"),
    [
        (counter(), 512, None),
        (counter(ending=[False, True]), 512, "ab<|end|><|user|>#3<|end|><|assistant|>"),
        (counter(max_turns=2), 512, "ab<|end|><|user|>#2<|end|><|assistant|>"),
        (counter(), 17, "ab<|end|><|user|>#1<|end|><|assistant|>"),
    ],
)
def test_the_critic_values_where_a_cut_off_episode_stood(run_group, environment, max_length, ends_with):
    run_group(environment, ["ab"] * 3, model={"maxLength": max_length}, algorithm={"name": "ppo"})
    [state] = [trajectory.cut_off for trajectory in run_group.trajectories]
    if ends_with is None:
        assert state is None
    else:
        assert run_group.chat.tokenizer.decode(state.tokens_T[~state.sampled_T]).endswith(ends_with)
        assert len(state) <= max_length


def test_a_crash_costs_one_episode_and_is_no_part_of_the_groups_mean(run_group, check):
    episodes = run_group(counter(goal=1, log="log"), ["a"], ["crash"], ["abc"])
    assert sorted((episode.stop_reason, episode.reward or 0) for episode in episodes) == [
        ("fault", 0),
        ("terminated", 1),
        ("terminated", 3),
    ]
    assert sorted(trajectory.turn_rewards for trajectory in run_group.trajectories) == [(1,), (3,)]
    assert len({request.seed for request in run_group.requests}) == 3
    assert (check.folder / "log").read_text() == "closed"


def test_a_tag_that_the_template_opens_reaches_the_reward(run_group):
    rewards = [{"name": "regex", "config": {"pattern": r"^<think>\n2</think>3$"}}, {"name": "math"}]
    [episode] = run_group(
        jobs.environment(path="data.jsonl", rewards=rewards),
        ["2</think>3"],
        model={"chatTemplate": tiny.TEMPLATE + "{{ '<think>\\n' }}"},
    )
    assert (episode.parts, episode.to_json()["prefilled"]) == ({"regex": 1, "math": 1}, (len("<think>\n"),))
    assert "<think>\n[2]" in marked(run_group)[0]


def with_tools(**settings):
    return jobs.environment(path="data.jsonl", tools=["mine:divide", "mine:die"], **settings)


def tool_results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.fixture
def long_context(check, tiny_model, tmp_path_factory):
    """A byte at a time, the tools' descriptions alone fill the tiny model's context."""
    folder = tmp_path_factory.mktemp("long-context")
    for file in tiny_model.iterdir():
        (folder / file.name).write_bytes(file.read_bytes().replace(b'embeddings": 512', b'embeddings": 4096'))
    check.model = {"name": str(folder)}


@pytest.mark.usefixtures("long_context")
@pytest.mark.parametrize(
    ("template", "call"),
    [
        (
            QWEN_LIKE,
            'hm</think><tool_call>\n{"arguments":{"a":6,"b":"2"},"name":"divide"}\n</tool_call><tool_call>{"name":"divide","arguments":{"a":1}}',
        ),
        (
            LLAMA_LIKE,
            '<|python_tag|>{"name": "divide", "parameters": {"a": 6, "b": 2}}; {"name": "divide", "parameters": {"a": 1}}',
        ),
    ],
    ids=["qwen", "llama"],
)
def test_tool_calls_run_and_train_as_one_row(run_group, template, call):
    [episode] = run_group(with_tools(), [call, "It is 3"], model={"chatTemplate": template})
    assert (tool_results(episode), episode.reward, episode.stop_reason, episode.turns) == (["3.0", "1.0"], 1, "stop", 2)
    assert run_group.trajectories[0].turn_rewards == (0, 1)
    [row] = marked(run_group)
    assert '"a": {"type": "number", "description": "The number on top."}' in row
    assert "|>3.0<|end|>" in row


@pytest.mark.usefixtures("long_context")
def test_the_models_mistakes_are_shown_to_it_and_scored_but_a_tools_crash_is_a_fault(run_group):
    calls = [
        '{"name": "divide", "arguments": {"a": 1, "b": 0}}',
        '{"name": "divide", "arguments": {}}',
        '{"name": "add", "arguments": {}}',
        "{oops",
        '{"name": "divide"}',
    ]
    model = {"chatTemplate": QWEN_LIKE}
    [episode] = run_group(with_tools(maxTurns=5), [f"<tool_call>{call}</tool_call>" for call in calls], model=model)
    assert (episode.stop_reason, episode.reward) == ("maxTurns", 0)
    assert (episode.to_json()["toolCalls"], episode.to_json()["unparsedToolCalls"]) == (3, 2)
    assert metrics.summarise([[episode, episode]])["unparsedToolCalls"] == 4
    for result, phrase in zip(
        tool_results(episode), ["ZeroDivisionError", "a: Missing", "no tool add", "could not be parsed"], strict=True
    ):
        assert phrase in result
    [episode] = run_group(with_tools(), ['<tool_call>{"name": "die", "arguments": {}}'], model=model)
    assert (episode.reward, episode.error[:26]) == (None, "tool die ended its process")


def test_a_secret_of_the_worker_reaches_no_episode(run_group, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "abcdefgh")
    [episode] = run_group(counter(), ["abcdefgh", "ab", "ab", "ab"])
    assert "[hidden]" in (text := json.dumps(episode.to_json())) and "abcdefgh" not in text


@pytest.mark.usefixtures("long_context")
def test_a_template_must_show_tools_and_an_unknown_style_must_be_named(run_group):
    with pytest.raises(Refusal, match="does not show tools"):
        run_group(with_tools(), ["3"])
    model = {"chatTemplate": "{{ tools | length if tools }}" + tiny.TEMPLATE}
    with pytest.raises(Refusal, match="toolParser"):
        run_group(with_tools(), ["3"], model=model)
    [episode] = run_group(
        with_tools(),
        ['{"name": "divide", "parameters": {"a": 3}}', '{"name": "Ann", "age": 3}'],
        model=model | {"toolParser": "llama3_json"},
    )
    assert (tool_results(episode), episode.stop_reason) == (["3.0"], "stop")


def test_on_error_scores_a_step_that_the_model_broke(run_group):
    environment = counter()
    environment["text"]["onError"] = -5
    [episode] = run_group(environment, ["ab", "crash"])
    assert (episode.stop_reason, episode.turn_rewards, episode.reward, len(run_group.rows)) == ("error", (2, -5), -3, 1)


@pytest.mark.parametrize(("turns", "success"), [(6, True), (5, False)])
def test_rewards_that_add_up_to_1_apart_from_rounding_are_a_success(run_group, turns, success):
    [episode] = run_group(counter(goal=turns, scale=1 / 6), ["a"] * turns)
    assert episode.reward == pytest.approx(turns / 6)
    assert episode.success == success


def test_an_episodes_turns_share_their_tokens(run_group):
    environment = {"name": "count", "text": {"class": "mine:Env", "config": {"goal": 40}, "maxTurns": 40}}
    [episode] = run_group(environment, ["a"] * 40)
    [row] = run_group.rows
    assert episode.turns == 40
    assert sum(map(len, {id(turn.buffer): turn.buffer for turn in run_group.turns}.values())) == len(row)


def test_an_observation_that_cannot_fit_is_not_tokenised_whole(run_group, monkeypatch):
    encode, lengths = ChatTokenizer.encode, []
    monkeypatch.setattr(ChatTokenizer, "encode", lambda chat, text: lengths.append(len(text)) or encode(chat, text))
    [episode] = run_group({"name": "count", "text": {"class": "mine:Env", "config": {"noise": 2**21}}}, ["a", "b"])
    assert (episode.stop_reason, episode.turns) == ("context", 1)
    assert sum(lengths) < 2**17


def test_the_trainer_is_told_which_episodes_were_cut_off(run_group):
    episodes = run_group(jobs.environment(path="data.jsonl"), ["3"], ["a long reply"], max_new_tokens=4)
    pairs = zip(episodes, run_group.trajectories, strict=True)
    assert {(episode.stop_reason, trajectory.truncated) for episode, trajectory in pairs} == {
        ("stop", False),
        ("length", True),
    }
