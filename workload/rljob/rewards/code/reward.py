"""The `code` reward, which scores a reply 1 if its Python program passes the row's tests in a fresh sandbox."""

import json
import signal
from dataclasses import asdict

from rljob.models.thinking import strip_thinking
from rljob.rewards import markers
from rljob.rewards.code.bindings import find_bindings
from rljob.rewards.code.harness import CANNOT_RUN, KILLED, PASSED
from rljob.rewards.code.programs import extract_program
from rljob.rewards.code.suites import CaseSuite, UnknownTests, parse_suite
from rljob.rewards.code.syntax import parse
from rljob.sandboxes import guest_scripts
from rljob.sandboxes.client import MAX_SANDBOX_TRIES, CommandResult, SandboxClient
from rljob.sandboxes.errors import Died, Fault, Gone
from rljob.usercode.base import UserCodeError
from rljob_api.base import Json
from rljob_api.sandboxes import SandboxTemplate
from rljob_sandbox.wire import CallError

DEFAULT_TIMEOUT_SECONDS = 10.0
# The timeout applies to each test case. All of a row's cases together get at most this many times as long.
MAX_TIMEOUT_MULTIPLE = 30


class CodeReward:
    """Scores replies by running their code in sandboxes. `timeout` applies to a test script, or to each test case."""

    def __init__(self, client: SandboxClient, template: SandboxTemplate, config: Json, timeout: float) -> None:
        self._client = client
        self._template = template
        self._config = config
        self._timeout = timeout
        self._command = ["python3", "-I", "-c", guest_scripts.package_source("rljob.rewards.code.harness")]

    def check(self) -> None:
        """Raises `UserCodeError` if the reward's config has an unknown key."""
        if unknown_keys := self._config.keys() - {"column"}:
            raise UserCodeError(f"has no setting {unknown_keys.pop()}; its config takes column", "Misuse")

    async def score(self, completion: str, row: Json, stop_reason: str = "stop", stop_string: str = "") -> float:
        """Returns 1 if the reply passes all tests, and otherwise 0. Raises `UserCodeError` if they cannot be run."""
        text = strip_thinking(completion.removesuffix(stop_string))
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
        reply = markers.MarkedReply(text, truncated=stop_reason in markers.TRUNCATED_STOP_REASONS)
        # This parses Python, so it cannot move to a thread: Python 3.11's parser is not thread-safe.
        job, total_timeout = self._serialize_job(reply, row)
        result = await self._run_harness(job, total_timeout)
        if result is None:
            # A node that is low on memory kills a sandbox just as the sandbox's own limit does, but seldom twice.
            result = await self._run_harness(job, total_timeout)
        if result is None or result.ended:
            return 0.0
        return _score_from_exit_code(result.code, result.output)

    async def _run_harness(self, job: bytes, timeout: float) -> CommandResult | None:
        """Runs the tests in a fresh sandbox, and retries if the sandbox is lost through no fault of the code.

        Returns None if the sandbox died, or if the tests got a SIGKILL that did not come from the sandbox's helper.
        """
        for retries_left in reversed(range(MAX_SANDBOX_TRIES)):
            try:
                async with self._client.lease(self._template) as sandbox:
                    result = await sandbox.run(self._command, timeout, data=job)
            except Died:
                break
            except (Fault, CallError) as error:
                if not (retries_left and isinstance(error, Gone)):
                    raise UserCodeError(f"cannot run: {error}", getattr(error, "reason", "Misuse")) from None
            else:
                return None if result.code in (KILLED, -signal.SIGKILL) and not result.ended else result
        return None

    def _serialize_job(self, reply: markers.MarkedReply, row: Json) -> tuple[bytes, float]:
        """Returns the harness's standard input, and the timeout for its whole run."""
        try:
            job = build_job(reply, row, self._config.get("column"))
        except UnknownTests as error:
            raise UserCodeError(f"finds that the row {error}", "MissingColumn") from None
        total_timeout = self._timeout * min(len(job.get("cases", ())) or 1, MAX_TIMEOUT_MULTIPLE)
        return json.dumps(job | {"seconds": self._timeout}).encode(), total_timeout


def _score_from_exit_code(exit_code: int, output: str) -> float:
    if exit_code == CANNOT_RUN:
        problem = output.strip()[-300:]
        raise UserCodeError(
            f"cannot run the tests in this sandbox: {problem}. Name an image that has what they need in sandbox.image",
            "ImportError",
        )
    return float(exit_code == PASSED)


def build_job(reply: markers.MarkedReply, row: Json, column: str | None) -> Json:
    """Returns the harness's JSON input, its `job`: the reply's program and the row's tests, from `column` if set."""
    suite = parse_suite(row, column)
    if isinstance(suite, CaseSuite):
        program = extract_program(reply.text, [suite.function] if suite.function else [], truncated=reply.truncated)
        return {"code": [program], "cases": suite.pairs, "function": suite.function}
    bindings = find_bindings(suite)
    required_names = [*bindings.wanted, *bindings.imported] or ["Solution"]
    program = extract_program(reply.text, required_names, truncated=reply.truncated)
    # A prelude that ends with a function's signature needs a body before it can run on its own.
    prelude = suite.prelude if parse(suite.prelude) else f"{suite.prelude}\n    pass"
    # As in HumanEval, a reply that is not a valid program by itself continues the prompt.
    sources = [prelude, program] if parse(program) else [f"{suite.prelude}\n{program}"]
    return {"code": sources, "prelude": prelude, "tests": suite.source, **asdict(bindings)}
