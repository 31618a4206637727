"""The data of a supervised job, as users bring it, and the episodes of other runs."""

import asyncio
import json
import shutil
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rljob.driver import preflight
from rljob.envs.conversation import Conversation
from rljob.envs.supervised import table
from rljob.envs.supervised.demonstrations import Demonstration
from rljob.envs.tasks import Task
from rljob.episodes import Episode, to_rows
from rljob.images import images_of
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.registry import kind_of
from rljob.storage.folder import RunFolder, RunRecord
from rljob_api.errors import Refusal
from rljob_api.status import Phase, RLJobStatus
from tests.integration import test_chat_templates as sampled
from tests.support import jobs, supervised, templates, tiny, vision
from tests.support.supervised import assistant, environment, marked, plan_for, trained_texts, user

PLAIN = "<|user|>Q<|end|><|assistant|>[[A<|end|>]]"
TWO_TURNS = [user("P"), assistant("B"), user("Q"), assistant("A")]
ONLY_LAST = "<|user|>P<|end|><|assistant|>B<|end|>" + PLAIN
CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """The folder of a model with Qwen2.5's template, which writes tool calls."""
    folder = tmp_path_factory.mktemp("qwen")
    templates.make_tokenizer(templates.read("qwen2_5")).save_pretrained(folder)
    return tiny.make_random(folder, "llama", vocab_size=300, max_position_embeddings=8192)


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": TWO_TURNS}, {}, ONLY_LAST.replace("B<|end|>", "[[B<|end|>]]")),
        ({"messages": json.dumps([user("Q"), assistant("A"), user("Thanks")])}, {}, PLAIN),
        ({"messages": [user("Q"), assistant("A")], "answer": "7"}, {}, PLAIN),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, {}, PLAIN),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "text": "A"}])]}, {}, PLAIN),
        ({"messages": [user("P"), assistant("B", weight=0), user("Q"), assistant("A", weight=1)]}, {}, ONLY_LAST),
        ({"messages": [assistant("Hi"), user("Q"), assistant("A")]}, {}, "<|assistant|>Hi<|end|>" + PLAIN),
        ({"prompt": "Q", "completion": "A<|end|>"}, {}, PLAIN),
        ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, {}, ONLY_LAST),
        ({"prompt": TWO_TURNS[:3], "response": "A"}, {}, ONLY_LAST),
        ({"question": "Q", "answer": "7", "solution": "A"}, {}, PLAIN),
        ({"question": "Q", "answer": 7.0}, {}, PLAIN.replace("A", "7")),
        ({"prompt": [user("Q")], "extra_info": {"answer": "A"}, "reward_model": {"ground_truth": "7"}}, {}, PLAIN),
        ({"info": {"q": "Q", "a": "A"}}, {"promptColumn": "info.q", "completionColumn": "info.a"}, PLAIN),
        ({"instruction": "Q", "input": "", "output": "A"}, {}, PLAIN),
        ({"instruction": "Q", "input": "R", "output": "A"}, {}, PLAIN.replace("Q", "Q\n\nR")),
        (
            {"instruction": "Q", "output": "A", "history": [["P", "B"]]},
            {},
            ONLY_LAST.replace("B<|end|>", "[[B<|end|>]]"),
        ),
        ({"instruction": "Q", "output": "A", "history": [["P", "B"]]}, {"ignoreColumns": ["history"]}, PLAIN),
        ({"instruction": "Q", "output": "A", "history": []}, {}, PLAIN),
        ({"prompt": "Q", "completion": "A", "label": True}, {}, PLAIN),
        ({"prompt": "Q", "completion": "A", "label": False}, {"ignoreColumns": ["label"]}, PLAIN),
        ({"word": "Q", "output": "A"}, {"promptTemplate": "Say {{ word }}"}, PLAIN.replace("Q", "Say Q")),
        ({"prompt": "Q", "completion": "A", "system": "S"}, {}, "<|system|>S<|end|>" + PLAIN),
        ({"prompt": "Q", "completion": "A"}, {"examples": [{"prompt": "P", "reply": "B"}]}, ONLY_LAST),
        (
            {"messages": [user("Q"), assistant("A", reasoning_content="T")]},
            {},
            PLAIN.replace("A", "<think>\nT\n</think>\n\nA"),
        ),
    ],
)
def test_the_usual_layouts_are_read(check, row, settings, expected):
    plan = plan_for(check, environment(check.rows("data.jsonl", [row, row]), **settings))
    assert trained_texts(plan) == [expected, expected]


def call(arguments, call_id="x"):
    return {"id": call_id, "type": "function", "function": {"name": "read", "arguments": arguments}}


def test_tool_calls_are_the_same_in_every_form(check, qwen):
    check.model = {"name": str(qwen)}
    result = {"role": "tool", "content": "R"}
    other_tool = {
        "type": "function",
        "function": {"name": "list", "parameters": {"properties": {"all": {"type": "x"}}}},
    }
    as_objects = [
        {"messages": [user("Q"), assistant(None, tool_calls=[call({"path": "a"})]), result, assistant("A")]},
        {"messages": [user("Other"), assistant("", tool_calls=[call({"lines": 3})])]},
    ]
    rows = [row | {"tools": tools} for row, tools in zip(as_objects, (sampled.TOOLS, [other_tool]), strict=True)]
    pq.write_table(pa.Table.from_pylist(rows), check.folder / "padded.parquet")
    as_text = [user("Q"), assistant("", tool_calls=[call('{"path": "a"}')]), result, assistant("A")]
    share_gpt = [
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": '{"name": "read", "arguments": {"path": "a"}}'},
        {"from": "observation", "value": "R"},
        {"from": "gpt", "value": "A"},
    ]
    files = [
        "padded.parquet",
        check.rows("text.jsonl", [{"messages": as_text, "tools": json.dumps(sampled.TOOLS)}]),
        check.rows("share.jsonl", [{"conversations": share_gpt, "tools": json.dumps([sampled.TOOLS[0]["function"]])}]),
    ]
    [text] = {trained_texts(plan_for(check, environment(file)))[0] for file in files}
    assert json.dumps(sampled.TOOLS[0]) in text and "null" not in text
    assert text.endswith(
        f"[[{CALL}]]\n<|im_start|>user\n<tool_response>\nR\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n[[A<|im_end|>]]"
    )


def test_results_follow_the_order_of_their_calls(check, qwen):
    check.model = {"name": str(qwen)}
    calls = assistant("", tool_calls=[call({"path": "a"}, "1"), call({"path": "b"}, "2")])
    results = [{"role": "tool", "tool_call_id": name, "content": f"result {name}"} for name in "21"]
    file = check.rows("data.jsonl", [{"messages": [user("Q"), calls, *results, assistant("A")]}])
    [text] = trained_texts(plan_for(check, environment(file)))
    assert text.index("result 1") < text.index("result 2")


@pytest.mark.parametrize("measured", [table.MEASURED_ROWS, 0])
def test_rows_that_are_too_long_or_have_no_reply_are_left_out_with_a_notice(check, monkeypatch, measured):
    monkeypatch.setattr(table, "MEASURED_ROWS", measured)
    replies = [[assistant("A")], [], [assistant("A" * 12)], [assistant(" ")], [assistant("A" * 11)]]
    file = check.rows("data.jsonl", [{"messages": [user("Q"), *reply]} for reply in replies])
    plan = plan_for(check, environment(file), model={"maxLength": 16})
    assert trained_texts(plan) == [PLAIN, PLAIN.replace("A", "A" * 11)]
    assert check.notices == [
        "data.jsonl: 2 of 5 rows lack a user's message or a reply to train on, and are left out. "
        "The first is data.jsonl, row 2.",
        "data.jsonl: 1 of 5 rows are longer than model.maxLength of 16 tokens, and are left out. "
        "The first is data.jsonl, row 3, and the longest has at least 17.",
    ]


def test_thinking_that_the_template_turns_off_is_pointed_out(check, qwen):
    check.model = {"name": str(qwen), "chatTemplate": templates.read("qwen3_5_nothink")}
    row = {"messages": [user("Q"), assistant("A", reasoning="Hmm")]}
    assert "Hmm" not in trained_texts(plan_for(check, environment(check.rows("off.jsonl", [row]))))[0]
    [notice] = check.notices
    assert "thinking is left out" in notice
    for column in ({"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}):
        assert "[[Hmm" in trained_texts(plan_for(check, environment(check.rows("on.jsonl", [row | column]))))[0]
    assert check.notices == [notice]


@pytest.mark.parametrize(
    ("row", "settings", "phrase"),
    [
        ({"text": "Q A"}, {}, "no column that is known to hold the prompt"),
        ({"prompt": "Q", "label": 1}, {}, r"Name one in spec.environments\[0\].dataset.completionColumn"),
        ({"prompt": "Q", "answer": "A"}, {"completionColumn": "gone"}, "has no column 'gone'"),
        ({"messages": [user("Q")]}, {}, "none of its 1 rows has both"),
        ({"messages": [user("Q"), {"role": "critic", "content": "A"}]}, {}, "row 1 has the role 'critic'"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, {}, "Use 1 to train"),
        ({"messages": [user("Q"), assistant("", tool_calls=[call("{")])]}, {}, "arguments are not a JSON object"),
        ({"messages": [user("Q"), assistant("", tool_calls=[call({})])]}, {}, "does not write that call"),
        ({"prompt": "Q", "completion": "A", "tools": "read"}, {}, "JSON schemas of functions"),
        ({"prompt": "Q", "completion": "A", "context": "C"}, {}, "which the model would not see"),
        ({"prompt": "Q", "completion": "A", "history": "Earlier"}, {}, "other than pairs of a prompt and a reply"),
        ({"messages": TWO_TURNS, "history": [["O", "C"]]}, {}, "'history', which the model would not see"),
        ({"prompt": "Q", "completion": "A", "label": False}, {}, "marks a completion to avoid"),
        ({"prompt": "Q", "completion": "A" * 600}, {}, "every row is longer"),
        ({"prompt": "<|user|>Q<|end|><|assistant|>", "completion": "A"}, {}, "already rendered"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(check, row, settings, phrase):
    with pytest.raises(Refusal, match=phrase):
        plan_for(check, environment(check.rows("data.jsonl", [row]), **settings))


def test_rewards_get_the_prompt_without_its_reply_and_check_shows_what_is_trained(check):
    rows = [{"question": f"{number}+1", "solution": f"So {number + 1}", "answer": number + 1} for number in range(10)]
    settings = environment(check.rows("data.jsonl", rows), rewards=[{"name": "math"}])
    plan = plan_for(check, settings, evaluation={"episodes": 2})
    task = plan.splits["chats"].all_tasks[3]
    assert (task.messages, task.row["answer"], plan.spec.engines) == ([user("3+1")], 4, 1)
    assert (plan.spec.evaluation.metric, plan.spec.full_algorithm.learning_rate) == ("loss", 1e-5)
    text = "\n".join(line.text for line in kind_of(plan.spec).describe(plan).lines)
    assert "<|assistant|>[[So " in text and "decided by math" in text
    with pytest.raises(Refusal, match="reward is not one of loss"):
        plan_for(check, environment("data.jsonl"), evaluation={"metric": "reward"})


def test_rows_keep_their_images(check):
    check.model = {"name": str(vision.save(check.folder / "model"))}
    pictures = [vision.picture(seed) for seed in range(2)]
    rows = [{"images": [{"bytes": one.data}], "prompt": "<image>What?", "completion": "A"} for one in pictures]
    pq.write_table(pa.Table.from_pylist(rows), check.folder / "data.parquet")
    plan = plan_for(check, environment("data.parquet"))
    tasks = plan.splits["chats"].train
    found = [Demonstration.of(tasks[index]).rows(plan.chat, 512)[0] for index in range(2)]
    assert plan.model.reads_images and [row.images[0].image for row in found] == pictures
    assert plan.chat.decode(found[0].tokens_T[found[0].sampled_T].tolist()).endswith("A")


def episode(task, reply="A", reward=1.0, **fields):
    fields = {"success": reward == 1, "stop_reason": "stop", "messages": [user(task), assistant(reply)]} | fields
    return Episode("sums", task, tokens=1, reward=reward, **fields)


def write_run(path, episodes, held_out=(), phase=Phase.SUCCEEDED, step=1, **dataset):
    """Writes the folder of a run that has sampled these episodes."""
    folder = RunFolder(path, str(path))
    spec = jobs.SMALLEST | {"environments": [jobs.environment(**dataset)]}
    folder.write_record(RunRecord(name="sampler", spec=spec, resolved=jobs.RESOLVED))
    folder.write_status(RLJobStatus(phase=phase, step=step))
    for split, group in (("train", episodes), ("eval", held_out)):
        folder.write_episodes(split, 1, [one.to_json() for one in group])
    return folder


def imitating(**settings):
    return {"name": "chats", "episodes": {"path": "sampler", **settings}}


def test_only_whole_honest_successes_of_training_tasks_are_imitated(check):
    unfit = [
        episode("wrong", reward=0.0),
        episode("fault", reward=None, error="boom"),
        episode("cut", stop_reason="length"),
        episode("cut earlier", truncated=True),
        episode("cheated", suspect="edited the tests"),
        episode("flaky"),
        episode("garbled", unparsed_tool_calls=1),
        episode("subagents", branched=True),
        episode("Q"),
    ]
    folder = write_run(check.folder / "sampler", [episode("Q"), *unfit], held_out=[episode("held out")], step=3)
    (check.folder / "sampler/suspects.jsonl").write_text('{"step": 1, "environment": "sums", "task": "flaky"}\n')
    assert trained_texts(plan_for(check, imitating())) == [PLAIN]
    assert check.notices == [
        f"{folder.uri} has kept the episodes of only 1 of its 3 steps.",
        f"{folder.uri}: 1 of 10 episodes are used, from 1 tasks. Of the others, 2 were cut off, 2 are suspect, "
        "1 did not succeed, 1 were faults, 1 have a malformed tool call, 1 are several conversations, "
        "1 repeated another.",
    ]


def test_episodes_can_be_chosen_by_reward_and_limited_for_each_task(check):
    graded = [episode("Q", reply, reward, success=None) for reply, reward in (("B", 0.6), ("A", 0.9), ("C", 0.1))]
    write_run(check.folder / "sampler", graded)
    with pytest.raises(Refusal, match=r"3 have no measure of success. To select by reward, set minReward"):
        plan_for(check, imitating())
    assert len(trained_texts(plan_for(check, imitating(minReward=0.5)))) == 2
    assert trained_texts(plan_for(check, imitating(minReward=0.5, maxPerTask=1))) == [PLAIN]
    for settings, phrase in (({"environment": "other"}, "It has: sums"), ({"path": "gone"}, "not a run's folder")):
        with pytest.raises(Refusal, match=phrase):
            plan_for(check, imitating(**settings))


def test_few_shot_replies_are_not_trained_and_a_benchmarks_prompts_are_left_out(check):
    episodes = [episode(task, messages=[*TWO_TURNS[:2], user(task), assistant("A")]) for task in "QR"]
    write_run(check.folder / "sampler", episodes, examples=[{"prompt": "P", "reply": "B"}])
    file = check.rows("benchmark.jsonl", [{"prompt": "R", "answer": "1"}])
    benchmark = environment(file, "benchmark", 0, rewards=[{"name": "math"}])
    assert trained_texts(plan_for(check, imitating(), benchmark, evaluation={})) == [ONLY_LAST]


def test_an_episode_with_tools_gives_the_rows_that_it_was_sampled_as(check, qwen):
    check.model = {"name": str(qwen)}
    chat = templates.chat_for(check.folder / "chat", templates.read("qwen2_5"))
    conversation, *_ = sampled.play_dataset(chat, sampled.ScriptedModel(chat, "I look.\n" + CALL, "7<|im_end|>"))
    rollout = conversation.to_rollout(Task("sums", "a"), "stop", reward=1.0, success=True)
    write_run(check.folder / "sampler", [rollout.episode])
    assert trained_texts(plan_for(check, imitating())) == [marked(chat, row) for row in to_rows(rollout.turns)]


def test_an_episode_says_whether_it_is_one_conversation(check, qwen):
    chat = templates.chat_for(check.folder / "chat", templates.read("qwen2_5"))
    conversation = Conversation(sampled.ScriptedModel(chat, *["7<|im_end|>"] * 2).sampler, [user("Q")])
    asyncio.run(conversation.reply())
    assert not conversation.to_rollout(Task("sums", "a"), "stop", reward=1.0).episode.branched
    asyncio.run(conversation.sample([user("Aside")], [], conversation._sampler.decoding))
    conversation.messages += [user("Aside"), assistant("7")]
    assert conversation.to_rollout(Task("sums", "a"), "stop", reward=1.0).episode.branched


def test_a_run_keeps_its_own_copy_of_the_episodes_and_their_images(check):
    model = vision.save(check.folder / "model")
    picture = vision.picture(0)
    write_run(check.folder / "sampler", [episode("Q", messages=[vision.ask(picture, "What?"), assistant("A")])])
    spec = jobs.written(supervised.spec(model, imitating(), evaluation={"episodes": 0}))
    workspace = Workspace(check.folder, local=True)
    folder = RunFolder(check.folder / "run", "run")
    plan = preflight.check(spec, workspace, print, folder)
    preflight.prepare(folder, plan, print)
    shutil.rmtree(check.folder / "sampler")
    again = preflight.check(spec, replace(workspace, local=False), print, folder)
    assert again.resolved.data_digests == plan.resolved.data_digests
    assert images_of(again.splits["chats"].train[0].messages) == [picture]
