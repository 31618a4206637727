"""A data set's tools."""

from collections.abc import Sequence

from rljob.envs.dataset.scoring import LEAST_IMPORT_SECONDS, WAITING_PROCESSES
from rljob.models.tool_calls import ToolCall
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api.base import Json

ADAPTER = "rljob.envs.dataset.tool_adapter:ToolAdapter"


class Toolbox:
    def __init__(self, functions: Sequence[str], home: CodeLocation, timeout: float) -> None:
        self._timeout, self._import_timeout = timeout, max(timeout, LEAST_IMPORT_SECONDS)
        self._pools = {
            name: UserCodePool(name, ADAPTER, {}, home, WAITING_PROCESSES, self._import_timeout) for name in functions
        }
        self._by_name: dict[str, UserCodePool] = {}
        self.schemas: list[Json] = []

    async def open(self) -> None:
        self.schemas.clear()
        for function, pool in self._pools.items():
            try:
                schema = await pool.call("describe", self._import_timeout)
            except UserCodeError as error:
                raise UserCodeError(f"tool {function} {error}", error.kind) from None
            if self._by_name.setdefault(schema["function"]["name"], pool) is not pool:
                raise UserCodeError(f"tool {function} has the same name as another", "Misuse")
            self.schemas.append(schema)

    async def run(self, calls: Sequence[ToolCall]) -> list[Json]:
        """A message for each call. They run in turn, as one may count on what the one before did."""
        return [{"role": "tool", "name": call.name, "content": await self._run(call)} for call in calls]

    async def _run(self, call: ToolCall) -> str:
        if call.problem:
            return f"Error: {call.problem}"
        if call.name not in self._by_name:
            return f"Error: there is no tool {call.name}. The tools are: {', '.join(self._by_name)}."
        try:
            return str(await self._by_name[call.name].call("run", self._timeout, arguments=call.arguments))
        except UserCodeError as error:
            raise UserCodeError(f"tool {call.name} {error}", error.kind) from None

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
