"""Decides which of the replies to an agent are not trained on."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from rljob.envs.agent.gateway.history import Exchange
from rljob.images import text_of
from rljob_api.spec.gateway import GatewaySpec

# A shorter line may turn up in another call by chance.
MIN_QUOTED_CHARACTERS = 20
# Equal calls that begin closer together than this ask for several samples, and are not retries.
MIN_RETRY_SECONDS = 1.0


def untrained_replies(
    exchanges: Sequence[Exchange], settings: GatewaySpec
) -> Iterator[tuple[Exchange, Literal["undelivered", "side"]]]:
    """Yields the exchanges of a step that are left out of the loss, each with its role in the episode's messages."""
    work = [exchange for exchange in exchanges if exchange.lets_model_act and exchange.received]
    for exchange in exchanges:
        if not exchange.received or _was_retried(exchange, exchanges):
            yield exchange, "undelivered"
        elif exchange.model in settings.untrained_models or (
            not settings.train_side_calls and _is_side_call(exchange, work)
        ):
            yield exchange, "side"


def _was_retried(exchange: Exchange, exchanges: Sequence[Exchange]) -> bool:
    """Whether the agent gave up on a call without hanging up: it repeated the call, and went on from that reply."""
    if exchange.continued:
        return False
    latest_call = max(other.asked_at for other in exchanges)
    return any(
        exchange.asked_at + MIN_RETRY_SECONDS <= other.asked_at < exchange.answered_at
        and other.received
        and (other.continued or other.asked_at == latest_call)
        and (other.instructions, other.history) == (exchange.instructions, exchange.history)
        for other in exchanges
    )


def _is_side_call(exchange: Exchange, work: Sequence[Exchange]) -> bool:
    """Whether a call is apart from the agent's `work`, which is done by the calls that let the model act."""
    has_earlier_replies = any(message["role"] == "assistant" for message in exchange.history)
    if not work or exchange.lets_model_act or exchange.continued or has_earlier_replies:
        return False
    # A plan or a summary does its work by being quoted.
    reply = exchange.sent.message
    arguments = [call["function"]["arguments"] for call in reply.get("tool_calls", ())]
    own_lines = (
        line
        for line in _lines([reply["content"], arguments])
        if len(line) >= MIN_QUOTED_CHARACTERS and not _mentions(exchange, line)
    )
    later_work = [other for other in work if other.asked_at > exchange.answered_at]
    return not any(_mentions(other, line) for line in own_lines for other in later_work)


def _lines(value: Any) -> Iterator[str]:
    """Yields the lines of the strings in a JSON value."""
    if isinstance(value, str):
        yield from map(str.strip, value.splitlines())
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _lines(item)


def _mentions(exchange: Exchange, text: str) -> bool:
    return text in exchange.instructions or any(text in text_of(message["content"]) for message in exchange.history)
