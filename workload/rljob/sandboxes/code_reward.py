"""The code reward: 1 if a reply's Python passes the row's unit tests, in a fresh sandbox."""

import ast
import json
import re
import warnings

from rljob.envs.answers import after_thinking
from rljob.sandboxes import guests
from rljob.sandboxes.client import TRIES, Lender
from rljob.sandboxes.errors import Died, Fault, Gone
from rljob.sandboxes.guests.unit_tests import PASSED
from rljob.usercode.base import UserCodeError
from rljob_api.base import Json
from rljob_api.sandboxes import Shape
from rljob_sandbox.wire import Declined

SECONDS = 10.0
TEST_COLUMNS = ("test", "tests", "test_list")


class CodeReward:
    def __init__(self, lender: Lender, shape: Shape, config: Json, seconds: float) -> None:
        self._lender, self._shape, self._config, self._seconds = lender, shape, config, seconds
        self._command = ["python3", "-I", "-c", guests.source("unit_tests")]

    def check(self) -> None:
        if unknown := self._config.keys() - {"column"}:
            raise UserCodeError(f"has no setting {unknown.pop()}; its config takes column", "Misuse")

    async def score(self, completion: str, row: Json) -> float:
        job = json.dumps(_job(completion, row, self._config.get("column"))).encode()
        for left in reversed(range(TRIES)):
            try:
                async with self._lender.lease(self._shape) as box:
                    ran = await box.run(self._command, self._seconds, data=job)
            except Died:
                break
            except (Fault, Declined) as error:
                if not (left and isinstance(error, Gone)):
                    raise UserCodeError(f"cannot run: {error}", getattr(error, "reason", "Misuse")) from None
            else:
                return float(ran.code == PASSED and not ran.ended)
        return 0.0


def _job(completion: str, row: Json, column: str | None) -> Json:
    columns = (column,) if column else TEST_COLUMNS
    if not (tests := next((row[name] for name in columns if row.get(name)), None)):
        message = f"finds no tests in a column {' or '.join(columns)}. The row has {', '.join(row)}: set config.column"
        raise UserCodeError(message, "MissingColumn")
    tests = tests if isinstance(tests, str) else "\n".join(map(str, tests))
    if not _is_python(tests):
        raise UserCodeError("finds tests that are not Python", "MissingColumn")
    if (entry := row.get("entry_point")) and re.search(r"^def check\(", tests, re.MULTILINE):
        tests += f"\ncheck({entry})"
    elif not any(isinstance(each, ast.Assert | ast.Expr | ast.For | ast.Try | ast.With) for each in _parse(tests).body):
        raise UserCodeError("finds tests that nothing calls, so that any reply would pass", "MissingColumn")
    # As in HumanEval, a prompt may be the start of the program.
    start = row["prompt"] if entry and _is_python(row.get("prompt")) else ""
    blocks = re.findall(r"```[^\n`]*\n(.*?)(?:```|\Z)", after_thinking(completion), re.DOTALL)
    code = (
        next((each for each in reversed(blocks) if "def " in each), blocks[-1])
        if blocks
        else after_thinking(completion)
    )
    setup = "\n".join([*(row.get("test_imports") or ()), row.get("test_setup_code") or ""])
    sources = [start, code] if re.match(r"\n*\S", code) else [f"{start}\n{code}"]
    return {"given": start, "code": sources, "entry": entry, "tests": f"{setup}\n{tests}"}


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _is_python(source: object) -> bool:
    try:
        return isinstance(source, str) and bool(_parse(source).body)
    except (SyntaxError, ValueError):
        return False
