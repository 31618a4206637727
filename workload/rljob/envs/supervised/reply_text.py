"""Finds the text that a model must write after its prompt to give an assistant message.

A chat template marks no reply, may rewrite earlier turns, and may end a prompt with text that it does not write before
a finished reply. So the message is rendered as the last turn of a small conversation, and compared with that
conversation's prompt.
"""

import copy
import json
import os
import re
from collections.abc import Sequence

from rljob.envs.dataset.row_values import BadRow
from rljob.models import template_markup as markup
from rljob.models.chat import ChatTokenizer
from rljob.models.thinking import ThinkingMarks
from rljob_api.base import Json
from rljob_api.errors import Refusal

# The marks that datasets use, and that a model without its own is taught.
THINK_TAGS = ThinkingMarks("<think>", "</think>")
# Matches the start of a tag that the end of a text has cut off.
_PARTIAL_TAG = re.compile(r"(<[^<>\n]*|\[/?[A-Z_]*)\Z")


def reply_text(chat: ChatTokenizer, history: Sequence[Json], reply: Json, tools: Sequence[Json]) -> str:
    """Returns what follows the prompt for `history`, up to and including the end token, as `chat.encode` takes it.

    Thinking is left out if the prompt has turned it off. Raises `BadRow` if the template would lose a tool call or the
    message before the reply, and a `Refusal` if it fails.
    """
    thinking, answer = split_thinking(chat, reply)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in reply.get("tool_calls", ())]
    if chat.markup.thinking:
        message = markup.assistant_message(answer, thinking, calls)
    else:
        message = markup.assistant_message(with_inline_thinking(chat, reply), calls=calls)
    header, written = _render(chat, history, message, tools)
    if thinking and _turns_thinking_off(chat, header):
        thinking = ""
        header, written = _render(chat, history, markup.assistant_message(answer, calls=calls), tools)

    shared = os.path.commonprefix([header, written])  # noqa: RUF071 (these are texts, and not paths)
    if shared != header:
        shared = _PARTIAL_TAG.sub("", shared)
    text = _up_to_end_token(chat, chat.prefilled_text(shared) + written.removeprefix(shared))
    if lost := next((name for name, _ in calls if name not in text), None):
        raise BadRow(
            f"calls the tool {lost}, and the chat template does not write that call. "
            "Give spec.model.chatTemplate one that does"
        )
    return _fit_thinking(chat, header, text, thinking)


def split_thinking(chat: ChatTokenizer, reply: Json) -> tuple[str, str]:
    """Returns a message's thinking and the rest of its content. The thinking has a field, or starts the content."""
    content: str = reply["content"]
    if thinking := reply.get(markup.THINKING_FIELDS[0]):
        return thinking, content
    if block := _leading_thinking(_marks(chat), content) or _leading_thinking(THINK_TAGS, content):
        return block["thinking"].strip("\n"), content[block.end() :]
    return chat.split_own_thinking(content) if _marks(chat).answer else ("", content)


def with_inline_thinking(chat: ChatTokenizer, reply: Json) -> str:
    """Returns a message's content, starting with any thinking in the model's own marks."""
    content: str = reply["content"]
    thinking, answer = split_thinking(chat, reply)
    if not thinking or content.lstrip().startswith(_marks(chat).open):
        return content
    return _thinking_block(_marks(chat), thinking) + answer


def _render(chat: ChatTokenizer, history: Sequence[Json], reply: Json, tools: Sequence[Json]) -> tuple[str, str]:
    """Returns the markup that prompts for a reply, and the text from the same place on once the reply is there."""
    system = history[:1] if history[0]["role"] == "system" else []  # It may turn thinking on or off.
    context = [*system, markup.ASK]
    anchor = markup.QUESTION
    if history[-1]["role"] == "tool":
        context += [markup.call_message([{"text": markup.ARGUMENT}]), markup.result_message(0)]
        anchor = markup.RESULT
    elif not reply.get("tool_calls"):
        tools = ()
    _, is_shown, header = _render_any_arguments(chat, context, tools, generation_prompt=True).partition(anchor)
    if not is_shown:
        role = history[-1]["role"]
        raise BadRow(f"has a {role} message that the chat template leaves out. Give spec.model.chatTemplate another")
    # Some templates end a reply with calls differently, or not at all, until results follow.
    results = [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": "-"}
        for call in reply.get("tool_calls", ())
    ]
    written = _render_any_arguments(chat, [*context, reply, *results], tools, generation_prompt=False)
    return header, written.partition(anchor)[2]


def _render_any_arguments(
    chat: ChatTokenizer, messages: Sequence[Json], tools: Sequence[Json], generation_prompt: bool
) -> str:
    """Renders the messages. A template that fails on the arguments of calls, as DeepSeek's do, gets them as text."""
    try:
        return chat.render(messages, tools, generation_prompt)
    except Refusal:
        with_text = copy.deepcopy(messages)
        for call in (call for message in with_text for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if with_text == messages:
            raise
    return chat.render(with_text, tools, generation_prompt)


def _up_to_end_token(chat: ChatTokenizer, text: str) -> str:
    """Cuts a text after its first end token. If it has none, the token at which sampling would stop is added."""
    if end := markup.token_pattern(chat.end_texts).search(text):
        return text[: end.end()]
    return text + next(iter([*chat.markup.end_tokens, *chat.end_texts]), "")


def _fit_thinking(chat: ChatTokenizer, header: str, text: str, thinking: str) -> str:
    """Returns a reply's text with its thinking as the prompt calls for it, and without what the prompt has of that."""
    marks = _marks(chat)
    prefilled = chat.prefilled_text(header)
    opening = prefilled.strip()
    if _turns_thinking_off(chat, header):
        return _after_thinking(marks, text)
    thinking = chat.as_rendered(thinking.strip())
    if thinking not in text:  # Some templates drop the thinking even of the last reply.
        text = _thinking_block(marks, thinking) + _after_thinking(marks, text).lstrip("\n")
    elif opening == marks.open and marks.close not in text:
        text = _thinking_block(marks, "") + text.removeprefix(prefilled)
    if text.startswith(prefilled):
        return text.removeprefix(prefilled)
    return text.lstrip().removeprefix(opening) if text.lstrip().startswith(opening) else text


def _turns_thinking_off(chat: ChatTokenizer, header: str) -> bool:
    marks = _marks(chat)
    return header.rstrip().endswith(marks.close) and not marks.answer


def _after_thinking(marks: ThinkingMarks, text: str) -> str:
    """Removes leading thinking, or the lone closing mark with which some templates show that there is none."""
    if block := _leading_thinking(marks, text):
        return text[block.end() :]
    return text.lstrip().removeprefix(marks.close).lstrip("\n") if text.lstrip().startswith(marks.close) else text


def _leading_thinking(marks: ThinkingMarks, text: str) -> re.Match[str] | None:
    if marks.answer:
        return None
    return re.match(rf"(?s)\s*{re.escape(marks.open)}(?P<thinking>.*?){re.escape(marks.close)}\n*", text)


def _thinking_block(marks: ThinkingMarks, thinking: str) -> str:
    if marks.answer:
        return f"{marks.open}{thinking}{marks.close}"
    return f"{marks.open}\n{thinking}\n{marks.close}\n\n"


def _marks(chat: ChatTokenizer) -> ThinkingMarks:
    return chat.own_marks or THINK_TAGS
