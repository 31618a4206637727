"""Reads conversations and tools in the forms that datasets have: OpenAI's, ShareGPT's, and as Parquet stores them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rljob.envs.dataset.row_values import BadRow, is_empty, parse_embedded_objects
from rljob.models.template_markup import THINKING_FIELDS, assistant_message
from rljob.rewards import cells
from rljob_api.base import Json

# The key that marks an assistant message as one to train on, until `columns` has found its final position.
TRAINED = "rljob_trained"
# ShareGPT's role for a message whose text is tool calls, as JSON.
_CALL_ROLE = "function_call"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys((_CALL_ROLE, "tool_call"), _CALL_ROLE),
}
# With any of these keys set to 0 or false, an assistant message is only context.
_WEIGHT_KEYS = ("weight", "train", "loss_mask")


def is_conversation(value: Any) -> bool:
    """Whether a cell holds a list of messages."""
    parsed = parse_embedded_objects(value)
    if not (isinstance(parsed, list) and parsed):
        return False
    return all(isinstance(message, dict) and ("role" in message or "from" in message) for message in parsed)


def read_conversation(value: Any, column: str, trained: bool) -> list[Json]:
    """Returns the messages in a cell as chat templates take them. With `trained`, replies are marked as `TRAINED`."""
    messages: list[Json] = []
    call_ids: list[Any] = []
    results: list[Json] = []
    for written in parse_embedded_objects(value):
        message = {key: item for key, item in written.items() if item is not None}
        name = str(message.get("role", message.get("from")))
        role = _ROLES.get(name.lower().replace("-", "_"))
        if role is None:
            raise BadRow(f"has the role {name!r} in the column {column!r}. Use system, user, assistant or tool")
        content = message.get("content", message.get("value"))
        if role == "tool":
            results.append(message | {"content": content})
            continue
        messages += _in_order_of_calls(results, call_ids)
        results = []
        if role in ("system", "user"):
            messages.append({"role": role, "content": content})
            continue
        calls = _calls(content if role == _CALL_ROLE else message.get("tool_calls", message.get(_CALL_ROLE)), column)
        call_ids = [call.get("id") for call in calls]
        reply = _reply(message, None if role == _CALL_ROLE else content, calls, column)
        has_text = reply["content"].strip() or calls
        messages.append(reply | {TRAINED: True} if trained and has_text and _has_weight(message) else reply)
    return [*messages, *_in_order_of_calls(results, call_ids)]


def read_tools(value: Any, column: str) -> list[Json]:
    """Returns the schemas in a cell, each as OpenAI's API takes a function."""
    parsed = cells.parse_structured(value)
    if is_empty(parsed):
        return []
    schemas = []
    for tool in parsed if isinstance(parsed, list) else [parsed]:
        tool = _without_nulls(cells.parse_structured(tool))
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f"has something other than the JSON schemas of functions in the column {column!r}")
        if "parameters" in function:
            function = function | {"parameters": cells.parse_structured(function["parameters"])}
        schemas.append({"type": "function", "function": {key: function[key] for key in function if key != "type"}})
    return schemas


def _reply(message: Json, content: Any, calls: Sequence[Json], column: str) -> Json:
    thinking = next((message[key] for key in THINKING_FIELDS if message.get(key)), "")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if unknown := {part.get("type") for part in content} - {"text", "thinking"}:
            raise BadRow(f"has a reply with a part of the type {unknown.pop()!r} in the column {column!r}")
        thinking = thinking or "".join(part.get("thinking") or "" for part in content)
        content = "".join(part.get("text") or "" for part in content if part["type"] == "text")
    if not isinstance(content, str | None) or not isinstance(thinking, str):
        raise BadRow(f"has a reply in the column {column!r} whose content is not text")
    return assistant_message(content or "", thinking, [_name_and_arguments(call, column) for call in calls])


def _calls(value: Any, column: str) -> list[Json]:
    parsed = cells.parse_structured(value)
    if not parsed:
        return []
    calls = [cells.parse_structured(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
    if not all(isinstance(call, dict) for call in calls):
        raise BadRow(f"has a tool call in the column {column!r} that is not an object with a name and arguments")
    return calls


def _name_and_arguments(call: Json, column: str) -> tuple[str, Json]:
    function = call.get("function") or call
    name = function.get("name") if isinstance(function, dict) else None
    if not (name and isinstance(name, str)):
        raise BadRow(f"has a tool call without a name in the column {column!r}")
    written = function.get("arguments") or function.get("parameters") or {}
    arguments = cells.parse_structured(written) if isinstance(written, str) else _without_nulls(written)
    if not isinstance(arguments, dict):
        raise BadRow(f"has a call of {name} in the column {column!r} whose arguments are not a JSON object")
    return name, arguments


def _in_order_of_calls(results: Sequence[Json], call_ids: Sequence[Any]) -> Iterator[Json]:
    """Yields tool results in the order of the calls that they answer. Their ids are dropped, as in an episode."""
    if all(result.get("tool_call_id", ...) in call_ids for result in results):
        results = sorted(results, key=lambda result: call_ids.index(result["tool_call_id"]))
    for result in results:
        content = result["content"]
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
        if not (isinstance(content, str) or (content and is_parts)):
            content = "" if content is None else json.dumps(_without_nulls(content), ensure_ascii=False)
        yield {"role": "tool", **({"name": result["name"]} if result.get("name") else {}), "content": content}


def _has_weight(message: Json) -> bool:
    weights = [message[key] for key in _WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRow(f"has a reply with the weight {weights[0]!r}. Use 1 to train on a reply, or 0 not to")
    return all(weights)


def _without_nulls(value: Any) -> Any:
    """Removes the keys whose value is null. Parquet gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
