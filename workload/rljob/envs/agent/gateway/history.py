"""Turns the messages that an agent sends back into the ones that the model read and sampled."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rljob.envs.agent.gateway.calls import AgentMessage, BadModelCall, ModelCall
from rljob.episodes import Turn
from rljob_api.base import Json

# A reply that comes back shorter by more characters than this was cut on purpose, to make room in the context.
MAX_LOST_CHARACTERS = 1000


@dataclass(eq=False)
class Exchange:
    """One call of the agent's, and the reply that was sampled for it."""

    id: str
    model: str
    """The model that the agent asked for."""
    lets_model_act: bool
    instructions: str
    history: Sequence[Json]
    """The call's messages, without its `instructions`."""
    sent: AgentMessage
    """The reply as the agent gets it."""
    sampled_text: str
    turn: Turn
    asked_at: float
    answered_at: float
    received: bool = False
    continued: bool = False
    """Whether a later call had this reply among its messages."""

    @property
    def reply(self) -> Json:
        """The reply as one message with the exact text that was sampled, including its thinking and its calls."""
        return {"role": "assistant", "content": self.sampled_text}


class ReplyIndex:
    """The replies that an agent has received in one episode."""

    def __init__(self) -> None:
        self._by_id: dict[str, Exchange] = {}
        self._by_call_ids: dict[frozenset[str], Exchange] = {}
        self._by_fingerprint: dict[str, list[Exchange]] = defaultdict(list)
        self._messages: dict[str, Json] = {}
        """One copy of each message, because every call repeats those before it."""

    def add(self, exchange: Exchange) -> None:
        self._by_id[exchange.id] = exchange
        self._by_fingerprint[_fingerprint(exchange.sent.message)].append(exchange)
        if exchange.sent.call_ids:
            self._by_call_ids[frozenset(exchange.sent.call_ids)] = exchange

    def restore(self, call: ModelCall) -> list[Json]:
        """Returns the call's messages, with each of the model's replies as it was sampled.

        Clients drop a reply's thinking and normalise its arguments, and a chat template may write calls in its own way.
        """
        history = self._stored_history(call.previous_id) if call.previous_id else []
        call_ids = self._by_id[call.previous_id].sent.call_ids if call.previous_id else ()
        results: list[AgentMessage] = []
        for given in call.messages:
            if given.message["role"] == "tool":
                results.append(given)
                continue
            history += _in_order_of_calls(results, call_ids)
            results = []
            call_ids = given.call_ids
            if exchange := self._find(given, history):
                exchange.continued = True
                history.append(exchange.reply)
                if set(call_ids) == set(exchange.sent.call_ids):
                    call_ids = exchange.sent.call_ids  # The agent may have put the calls in another order.
            else:
                history.append(given.message)
        history += _in_order_of_calls(results, call_ids)
        return [self._messages.setdefault(json.dumps(message, default=repr), message) for message in history]

    def _stored_history(self, response_id: str) -> list[Json]:
        exchange = self._by_id.get(response_id)
        if exchange is None:
            raise BadModelCall("previous_response_id is not that of a response in this episode.")
        exchange.continued = True
        return [*exchange.history, exchange.reply]

    def _find(self, given: AgentMessage, history: Sequence[Json]) -> Exchange | None:
        """Returns the exchange whose reply a message is: by the ids of its calls, or else by its content."""
        if given.message["role"] != "assistant":
            return None
        fingerprint = _fingerprint(given.message)
        if exchange := self._by_call_ids.get(frozenset(given.call_ids)):
            lost_characters = len(_fingerprint(exchange.sent.message)) - len(fingerprint)
            return exchange if lost_characters <= MAX_LOST_CHARACTERS else None
        # Replies that differ only in their thinking have one fingerprint.
        return max(
            reversed(self._by_fingerprint.get(fingerprint, ())),
            key=lambda candidate: (candidate.history == history, len(candidate.history) == len(history)),
            default=None,
        )


def _in_order_of_calls(results: Sequence[AgentMessage], call_ids: Sequence[str]) -> Iterator[Json]:
    """Yields tool results in the order of their calls. That order is all that ties them together in most templates."""
    positions: dict[tuple[str, ...], int] = {(call_id,): position for position, call_id in enumerate(call_ids)}
    for result in sorted(results, key=lambda result: positions.get(result.call_ids, len(positions))):
        yield result.message


def _fingerprint(message: Json) -> str:
    """Returns a key that identifies an assistant message after a round trip through an agent's API client."""
    return json.dumps([message["content"].strip(), message.get("tool_calls")], sort_keys=True)
