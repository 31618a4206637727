"""Fits an agent's system messages to a chat template that takes only one, at the start."""

from collections.abc import Sequence

from rljob.images import join_content
from rljob.models import template_markup as markup
from rljob.models.chat import ChatTokenizer
from rljob_api.base import Json


def fit_to_template(messages: Sequence[Json], chat: ChatTokenizer) -> list[Json]:
    """Returns the messages in a form in which the template shows every system message where it stands.

    If the template would refuse, drop or move one, the leading ones are joined, and later ones become the user's.
    """
    if all(message["role"] != "system" for message in messages[1:]) or _shows_later_system_messages(chat):
        return list(messages)
    fitted = [messages[0]]
    for message in messages[1:]:
        previous = fitted[-1]
        if message["role"] != "system":
            fitted.append(message)
        elif previous["role"] in ("system", "user"):
            fitted[-1] = previous | {"content": join_content([previous["content"], "\n\n", message["content"]])}
        else:
            fitted.append(message | {"role": "user"})
    return fitted


def _shows_later_system_messages(chat: ChatTokenizer) -> bool:
    leading = [{"role": "system", "content": "-"}] * 2
    messages = [*leading, markup.ASK, {"role": "system", "content": markup.FOLLOW_UP}]
    return markup.FOLLOW_UP in markup.try_render(chat.apply_template, messages).partition(markup.QUESTION)[2]
