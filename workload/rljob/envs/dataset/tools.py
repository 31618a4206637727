"""Runs the tool calls that the model makes in a dataset environment."""

from collections.abc import Sequence

from rljob.envs.dataset.scoring import MAX_IO_BOUND_PROCESSES
from rljob.envs.timeouts import MIN_IMPORT_SECONDS
from rljob.envs.tool_parsing import UNPARSED_CALL_ERROR
from rljob.images import Content
from rljob.models.tool_calls.reader import ParsedReply, ToolCall
from rljob.usercode import content
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api.base import Json

ADAPTER = "rljob.envs.dataset.tool_adapter:ToolAdapter"


class Toolbox:
    """The functions in `dataset.tools`. Each runs in its own pool of child processes."""

    def __init__(self, functions: Sequence[str], code: CodeLocation, timeout: float) -> None:
        self._timeout = timeout
        self._import_timeout = max(timeout, MIN_IMPORT_SECONDS)
        self._pools_by_function = {
            function: UserCodePool(function, ADAPTER, {}, code, MAX_IO_BOUND_PROCESSES, self._import_timeout)
            for function in functions
        }
        self._pools_by_tool_name: dict[str, UserCodePool] = {}
        self.schemas: list[Json] = []
        """The tools' descriptions for the chat template. `open` fills them in."""

    async def open(self) -> None:
        """Imports each function and reads its schema. Raises `UserCodeError` if one cannot be used as a tool."""
        self.schemas.clear()
        for function, pool in self._pools_by_function.items():
            try:
                schema = await pool.call("describe", self._import_timeout)
            except UserCodeError as error:
                raise UserCodeError(f"tool {function} {error}", error.kind) from None
            registered = self._pools_by_tool_name.setdefault(schema["function"]["name"], pool)
            if registered is not pool:
                raise UserCodeError(f"tool {function} has the same name as another", "Misuse")
            self.schemas.append(schema)

    async def run(self, reply: ParsedReply) -> list[Json]:
        """Returns a tool message for each call. The calls run in order, because one may depend on an earlier one."""
        results = [{"role": "tool", "name": call.name, "content": await self._run_call(call)} for call in reply.calls]
        return results + [{"role": "tool", "name": "", "content": UNPARSED_CALL_ERROR}] * reply.unparsed

    async def _run_call(self, call: ToolCall) -> Content:
        if call.name not in self._pools_by_tool_name:
            return f"Error: there is no tool {call.name}. The tools are: {', '.join(self._pools_by_tool_name)}."
        try:
            packed = await self._pools_by_tool_name[call.name].call("run", self._timeout, arguments=call.arguments)
        except UserCodeError as error:
            raise UserCodeError(f"tool {call.name} {error}", error.kind) from None
        result: Content = content.unpack(packed)
        return result

    def close(self) -> None:
        for pool in self._pools_by_function.values():
            pool.close()
