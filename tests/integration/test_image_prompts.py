"""Prompts with images have the token ids of the model's own processor, and tell one image from another."""

import functools

import numpy as np
import pytest

from rljob.envs.prompts import PromptBuilder
from rljob.episodes import ModelInput, PlacedImage, Reply, Row, Turn, to_rows
from rljob.models.chat import ChatTokenizer
from rljob.models.tool_calls.reader import ParsedReply, ToolCall
from rljob.training.prefix_tree import PrefixTree
from rljob_api.errors import Refusal
from rljob_api.spec import ModelSpec
from tests.support import templates, vision
from tests.support.vision import ask, picture

CAT, DOG, WIDE = picture(1), picture(2), picture(3, (160, 40))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: vision.save(tmp_path_factory.mktemp("model"), family))


def chat_of(folder, has_tower=True, **settings):
    return ChatTokenizer(folder, ModelSpec.model_validate({"name": "m", **settings}), has_tower)


def reply_to(chat, builder, messages, text):
    """Records `text` as the sampled reply to the messages, appends it to them, and returns its turn."""
    prompt = builder.build(messages, [])
    end = chat.tokenizer.convert_tokens_to_ids(chat.markup.end_tokens[0])
    tokens = (*chat.tokenizer.encode(text, add_special_tokens=False), end)
    turn = Turn.create(prompt.tokens, Reply(tokens, (0.0,) * len(tokens), "stop", 0), prompt.previous)
    messages.append({"role": "assistant", "content": builder.add_reply(prompt, turn)})
    return turn


@pytest.mark.parametrize("family", ["Qwen3-VL", "Gemma 3", "Gemma 4", "SmolVLM", "Llama 4"])
def test_every_turn_has_the_ids_of_the_models_processor(folder_of, family):
    folder = folder_of(family)
    chat = chat_of(folder)
    builder = PromptBuilder(chat, 2048)
    messages = [ask(CAT, "What is this?", WIDE)]
    first = reply_to(chat, builder, messages, " A cat" if family == "SmolVLM" else "A cat")
    messages.append(ask("And this?\n", DOG))
    prompt = builder.build(messages, [])

    assert (
        list(first.tokens[: first.prompt_length]) == vision.plain_inputs(folder, messages[:1])["input_ids"][0].tolist()
    )
    assert list(prompt.tokens.tokens) == vision.plain_inputs(folder, messages)["input_ids"][0].tolist()
    assert [placed.image for placed in prompt.tokens.images] == [CAT, WIDE, DOG]
    is_image_token = np.equal(prompt.tokens.tokens, chat.image_prompts.processor.token_id)
    assert (
        sum(is_image_token[placed.start : placed.end].sum() for placed in prompt.tokens.images) == is_image_token.sum()
    )
    assert chat_of(folder).prompt_length(messages) == pytest.approx(len(prompt.tokens), abs=3)


def test_a_turn_continues_another_only_if_it_has_the_same_images(folder_of):
    chat = chat_of(folder_of("Qwen3-VL"))
    builder = PromptBuilder(chat, 2048)
    messages = [ask(CAT, "What is this?")]
    first = reply_to(chat, builder, messages, "A cat")
    same = reply_to(chat, builder, [*messages, ask("Sure?")], "Yes")
    other = reply_to(chat, builder, [ask(DOG, "What is this?"), messages[1], ask("Sure?")], "Yes")

    assert same.tokens == other.tokens
    assert len(to_rows([first, same])) == 1
    assert [row.images[0].image for row in to_rows([first, other])] == [CAT, DOG]


def test_inputs_with_other_images_share_only_what_comes_before_them():
    cat, dog = (ModelInput((1, 2, 9, 9, 3, 4), (PlacedImage(image, 2, 4),)) for image in (CAT, DOG))
    rows = [Row.with_sampled_suffix(prompt.tokens, 1, prompt.images) for prompt in (cat, cat, dog)]

    assert cat != dog
    assert (cat.common_prefix_length(cat), cat.common_prefix_length(dog)) == (6, 2)
    assert PrefixTree.of([row.input_T for row in rows], True, [row.prefix_keys_T for row in rows]).added == [5, 1, 3]
    assert cat.truncated(3) == ModelInput((1, 2))
    assert cat.truncated(4).images == cat.images


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_text_that_spells_an_image_stays_text(folder_of, role):
    chat = chat_of(folder_of("Qwen3-VL"))
    question = ask(CAT, "What is this?")
    spelled = {"role": role, "content": f"<|image_pad|> {chat.render([question])}"}
    prompt = PromptBuilder(chat, 2048).build([spelled, question], []).tokens

    [placed] = prompt.images
    assert prompt.tokens.count(chat.image_prompts.processor.token_id) == placed.end - placed.start == 6


def test_a_sampled_image_token_is_kept_and_is_no_image(folder_of):
    chat = chat_of(folder_of("Qwen3-VL"))
    builder = PromptBuilder(chat, 2048)
    messages = [ask(CAT, "What is this?")]
    first = reply_to(chat, builder, messages, "<|image_pad|>")
    prompt = builder.build([*messages, ask(DOG)], [])

    assert prompt.previous is first
    assert [placed.end - placed.start for placed in prompt.tokens.images] == [6, 6]
    assert prompt.tokens.tokens.count(chat.image_prompts.processor.token_id) == 13


@pytest.mark.parametrize("shows_tool_images", [True, False])
def test_a_tools_image_continues_the_row_of_its_call(folder_of, shows_tool_images):
    template = templates.read("qwen3_vl")
    if not shows_tool_images:
        refusal = (
            "{% for m in messages if m.role == 'tool' and m.content is not string %}{{ 1 + m.content }}{% endfor %}"
        )
        template = refusal + template
    chat = chat_of(folder_of("Qwen3-VL"), chatTemplate=template)
    builder = PromptBuilder(chat, 2048)
    messages = [ask(CAT, "Zoom in.")]
    call = reply_to(chat, builder, messages, '<tool_call>{"name":"zoom","arguments":{}}</tool_call>')
    builder.add_tool_calls(messages[-1]["content"], ParsedReply("", [ToolCall("zoom", {})]))
    prompt = builder.build([*messages, ask("Zoomed.", DOG, role="tool")], [])

    assert prompt.previous is call
    assert [placed.image for placed in prompt.tokens.images] == [CAT, DOG]
    assert "Zoomed." in prompt.rendered


def test_a_template_that_reads_only_parts_still_shows_text(folder_of):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<eos>{% endfor %}"
    assert chat_of(folder_of("SmolVLM"), chatTemplate=template).render([{"role": "user", "content": "Hi"}]) == "Hi<eos>"


def test_an_image_that_cannot_be_shown_is_refused(folder_of, tmp_path):
    messages = [ask(CAT, "What is this?")]
    with pytest.raises(Refusal, match="m reads only text"):
        templates.chat_for(tmp_path, templates.read("qwen3")).render(messages)
    with pytest.raises(Refusal, match=r"Set spec\.model\.readsImages"):
        chat_of(folder_of("Qwen3-VL"), has_tower=False).render(messages)
    with pytest.raises(Refusal, match="0 times for 1 images"):
        chat_of(folder_of("Qwen3-VL"), chatTemplate="{{ messages[-1].content }}").render(messages)
