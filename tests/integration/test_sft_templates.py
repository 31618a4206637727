"""Which tokens of a conversation are trained, with the chat templates of published models."""

import numpy as np
import pytest

from rljob.envs.dataset.row_values import BadRow
from rljob.envs.supervised.demonstrations import Demonstration
from rljob.episodes import to_rows
from rljob.models.template_markup import assistant_message
from tests.integration import test_chat_templates as sampled
from tests.support import templates
from tests.support.supervised import marked, user

SYSTEM = {"role": "system", "content": "Be brief."}
TWO_TURNS = [user("Q1"), assistant_message("A1"), user("Q2"), assistant_message("A2")]
# The first reply has its thinking in a field, and the second in its content.
THINKING = [user("Q1"), assistant_message("A1", "T1"), user("Q2"), assistant_message("<think>\nT2\n</think>\n\nA2")]
# These templates take only lists of parts, which a model gets only if its config has a vision tower.
FOR_IMAGES = ("idefics", "llava", "smolvlm")
PUBLISHED = [name for name in templates.names() if not name.endswith("_training") and not name.startswith(FOR_IMAGES)]


def rows_of(chat, messages, tools=(), **fields):
    trained = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return Demonstration(messages, trained, tools, **fields).rows(chat, 50_000)


def replies(chat, rows):
    """Returns the text of each stretch of trained tokens."""
    return [part.partition("]]")[0] for row in rows for part in marked(chat, row).split("[[")[1:]]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("qwen2_5", TWO_TURNS, ["A1<|im_end|>", "A2<|im_end|>"]),
        ("qwen2_5", THINKING[:2], ["<think>\nT1\n</think>\n\nA1<|im_end|>"]),
        ("qwen3", TWO_TURNS[:2], ["<think>\n\n</think>\n\nA1<|im_end|>"]),
        ("qwen3_5_think", THINKING, ["T1\n</think>\n\nA1<|im_end|>", "T2\n</think>\n\nA2<|im_end|>"]),
        ("qwen3_5_nothink", THINKING, ["A1<|im_end|>", "A2<|im_end|>"]),
        ("deepseek_r1_distill", THINKING[:2], ["T1\n</think>\n\nA1<｜end▁of▁sentence｜>"]),  # noqa: RUF001
        ("olmo3_think", TWO_TURNS[:2], ["\n\n</think>\n\nA1<eos>"]),
        ("glm4_7", THINKING, ["T1</think>A1<|user|>", "T2</think>A2<|user|>"]),
        ("gptoss", TWO_TURNS[:2], ["<|channel|>final<|message|>A1<|return|>"]),
        ("mistral", [SYSTEM, *TWO_TURNS], [" A1<eos>", " A2<eos>"]),
    ],
)
def test_a_reply_is_trained_as_the_model_must_write_it(tmp_path, name, messages, expected):
    chat = templates.chat_for(tmp_path, templates.read(name))
    assert replies(chat, rows_of(chat, messages)) == expected


def test_a_template_that_drops_earlier_thinking_gives_a_row_for_each_turn(tmp_path):
    chat = templates.chat_for(tmp_path, templates.read("qwen3"))
    first = "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n"
    assert [marked(chat, row) for row in rows_of(chat, THINKING)] == [
        first + "[[<think>\nT1\n</think>\n\nA1<|im_end|>]]",
        first + "A1<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n"
        "[[<think>\nT2\n</think>\n\nA2<|im_end|>]]",
    ]
    [row] = rows_of(chat, TWO_TURNS[:2], template_args={"enable_thinking": False})
    assert marked(chat, row) == first + "<think>\n\n</think>\n\n[[A1<|im_end|>]]"


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_2", "gemma3", "phi4", "smollm2"])
def test_the_mask_is_the_one_that_trl_marks_in_its_copy_of_the_template(tmp_path, name):
    chat = templates.chat_for(tmp_path, templates.read(name))
    messages = [SYSTEM, *TWO_TURNS]
    tagged = chat.tokenizer.apply_chat_template(
        messages, chat_template=templates.read(f"{name}_training"), return_assistant_tokens_mask=True
    )
    [row] = rows_of(chat, messages)
    ids, mask = (np.array(tagged[key][: len(row)]) for key in ("input_ids", "assistant_masks"))
    # TRL also trains the line break after an end token, which no model ever samples.
    mask[1:][np.isin(ids[:-1], chat.end_tokens)] = 0
    assert (row.tokens_T.tolist(), row.sampled_T.tolist()) == (ids.tolist(), mask.astype(bool).tolist())


@pytest.mark.parametrize("names", [sampled.ONE_OF_EACH_FORMAT, pytest.param(PUBLISHED, marks=pytest.mark.long)])
def test_a_reply_follows_the_prompt_that_rl_gives_and_ends_where_sampling_stops(tmp_path, names):
    for name in names:
        chat = templates.chat_for(tmp_path / name, templates.read(name))
        first = rows_of(chat, TWO_TURNS)[0]
        prompt = chat.encode(chat.render(TWO_TURNS[:1]))
        assert first.tokens_T[: first.sampled_T.argmax()].tolist() == prompt, name
        for messages in (TWO_TURNS, THINKING):
            texts = replies(chat, rows_of(chat, messages))
            assert len(texts) == 2, name
            for number, text in enumerate(texts, 1):
                is_end = [token in chat.end_tokens for token in chat.encode(text)]
                assert is_end[-1] and sum(is_end) == 1 and f"A{number}" in text and f"Q{number}" not in text, name


@pytest.mark.parametrize(
    "name", [name for name in sampled.ONE_OF_EACH_FORMAT if name not in (*sampled.NEVER_WRITE_CALLS, "phi3")]
)
def test_tool_calls_give_the_rows_of_an_episode_in_which_the_model_wrote_them(tmp_path, name):
    chat = templates.chat_for(tmp_path, templates.read(name))
    thinking = "Perhaps 3." if chat.markup.thinking else ""
    written = [
        sampled.message({"path": sampled.MARKUP, "lines": 12}, thinking=thinking),
        sampled.message({"path": "b"}, thinking=thinking),
        sampled.message(content="7", thinking=thinking),
    ]
    conversation, _, calls = sampled.play_dataset(chat, sampled.ScriptedModel(chat, *written))
    assert len(calls) == 2
    results = [{"role": "tool", "content": f"result {number}."} for number in (1, 2)]
    rows = rows_of(chat, [sampled.ASK, written[0], results[0], written[1], results[1], written[2]], sampled.TOOLS)
    assert [marked(chat, row) for row in rows] == [marked(chat, row) for row in to_rows(conversation.turns)]


def test_a_template_that_needs_arguments_as_text_gets_them_so(tmp_path):
    chat = templates.chat_for(tmp_path, templates.read("deepseekv3_v4"))
    rows = rows_of(chat, [user("Q1"), sampled.message({"path": "é"}, thinking="")], sampled.TOOLS)
    assert '{"path": "é"}' in replies(chat, rows)[0]


def test_a_template_that_would_lose_a_tool_call_is_refused(tmp_path):
    chat = templates.chat_for(tmp_path, templates.read("smollm2"))
    with pytest.raises(BadRow, match="calls the tool read, and the chat template does not write that call"):
        rows_of(chat, [user("Q1"), sampled.message({"path": "a"}, thinking="")], sampled.TOOLS)


def test_text_that_spells_an_end_token_does_not_end_a_reply(tmp_path):
    chat = templates.chat_for(tmp_path, templates.read("qwen2_5"))
    [row] = rows_of(chat, [user("Q1"), assistant_message("Write <|im_end|> last.")])
    trained = row.tokens_T[row.sampled_T].tolist()
    assert chat.decode(trained) == "Write <|im_end|> last."
    assert sum(token in chat.end_tokens for token in trained) == 1
