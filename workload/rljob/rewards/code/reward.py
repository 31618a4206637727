"""Scores a reply 1 if its Python passes the row's tests, in a fresh sandbox."""

import json
import signal
from dataclasses import asdict

from rljob.models.thinking import after_thinking
from rljob.rewards import marks
from rljob.rewards.code.bindings import bindings_of
from rljob.rewards.code.harness import CANNOT_RUN, KILLED, PASSED
from rljob.rewards.code.programs import program_in
from rljob.rewards.code.suites import Cases, UnknownTests, suite_of
from rljob.rewards.code.syntax import parse
from rljob.sandboxes import guest_scripts
from rljob.sandboxes.client import TRIES, CommandResult, SandboxClient
from rljob.sandboxes.errors import Died, Fault, Gone
from rljob.usercode.base import UserCodeError
from rljob_api.base import Json
from rljob_api.sandboxes import SandboxTemplate
from rljob_sandbox.wire import Declined

SECONDS = 10.0
# Each case has the timeout to itself, and all of a row's cases together this many times that.
MOST_TIMEOUTS = 30


class CodeReward:
    def __init__(self, lender: SandboxClient, shape: SandboxTemplate, config: Json, seconds: float) -> None:
        self._lender, self._shape, self._config, self._seconds = lender, shape, config, seconds
        self._command = ["python3", "-I", "-c", guest_scripts.package_source("rljob.rewards.code.harness")]

    def check(self) -> None:
        if unknown := self._config.keys() - {"column"}:
            raise UserCodeError(f"has no setting {unknown.pop()}; its config takes column", "Misuse")

    async def score(self, completion: str, row: Json, stop_reason: str = "stop", stop_string: str = "") -> float:
        text = after_thinking(completion.removesuffix(stop_string))
        reply = marks.MarkedReply(
            text.rpartition("<answer>")[2].partition("</answer>")[0], stop_reason in marks.CUT_OFF
        )
        data, seconds = self._job(reply, row)  # Not in a thread: Python 3.11 cannot parse in two at once.
        # A node that is short of memory kills a sandbox just as the sandbox's own limit does, but seldom twice.
        ran = await self._run(data, seconds) or await self._run(data, seconds)
        return self._verdict(ran.code, ran.output) if ran and not ran.ended else 0.0

    async def _run(self, data: bytes, seconds: float) -> CommandResult | None:
        """Runs the tests in a fresh sandbox. Returns None if it died, or if anything but its helper killed them."""
        for left in reversed(range(TRIES)):
            try:
                async with self._lender.lease(self._shape) as box:
                    ran = await box.run(self._command, seconds, data=data)
            except Died:
                break
            except (Fault, Declined) as error:
                if not (left and isinstance(error, Gone)):
                    raise UserCodeError(f"cannot run: {error}", getattr(error, "reason", "Misuse")) from None
            else:
                return None if ran.code in (KILLED, -signal.SIGKILL) and not ran.ended else ran
        return None

    def _verdict(self, code: int, output: str) -> float:
        if code == CANNOT_RUN:
            problem = output.strip()[-300:]
            raise UserCodeError(
                f"cannot run the tests in this sandbox: {problem}. "
                "Name an image that has what they need in sandbox.image",
                "ImportError",
            )
        return float(code == PASSED)

    def _job(self, reply: marks.MarkedReply, row: Json) -> tuple[bytes, float]:
        """What the guest reads from its input, and how long it may take."""
        try:
            job = job_of(reply, row, self._config.get("column"))
        except UnknownTests as error:
            raise UserCodeError(f"finds that the row {error}", "MissingColumn") from None
        seconds = self._seconds * min(len(job.get("cases", ())) or 1, MOST_TIMEOUTS)
        return json.dumps(job | {"seconds": self._seconds}).encode(), seconds


def job_of(reply: marks.MarkedReply, row: Json, column: str | None) -> Json:
    suite = suite_of(row, column)
    if isinstance(suite, Cases):
        code = program_in(reply.text, [suite.function] if suite.function else [], reply.cut_off)
        return {"code": [code], "cases": suite.pairs, "function": suite.function}
    bindings = bindings_of(suite)
    code = program_in(reply.text, [*bindings.wanted, *bindings.imported] or ["Solution"], reply.cut_off)
    # As in HumanEval, a reply that is no program by itself goes on from the prompt.
    prelude = suite.prelude if parse(suite.prelude) else f"{suite.prelude}\n    pass"
    sources = [prelude, code] if parse(code) else [f"{suite.prelude}\n{code}"]
    return {"code": sources, "prelude": prelude, "tests": suite.source, **asdict(bindings)}
