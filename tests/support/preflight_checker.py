"""Runs the preflight in the test's process."""

import json
import textwrap

from rljob.driver import preflight, score_replies
from rljob.driver.score_replies import GivenReply
from rljob.jobs.inputs.workspace import Workspace
from tests.support import jobs


class PreflightChecker:
    """Writes a job's input files into a folder, and runs the preflight on them.

    `notices` collects the notices of all runs. `samples` holds the last run's check results, by environment.
    """

    def __init__(self, folder, model):
        self.folder = folder
        self.model = {"name": str(model)}
        self.notices = []

    def write(self, name, content):
        """Writes bytes, or dedented text, to a file in the folder, and returns its path."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return path

    def __call__(self, *environments, **changes):
        """Runs the preflight of a language job with these environments, and returns its plan."""
        spec = self._spec(environments, **changes)
        plan = preflight.check(spec, Workspace(self.folder, local=True), self.notices.append)
        self.samples = plan.checks
        return plan

    def _spec(self, environments, model=None, **changes):
        if (self.folder / "code").exists():
            changes.setdefault("code", {"path": "code"})
        return jobs.spec(
            model=self.model | (model or {}),
            environments=list(environments),
            **{"sampling": {"maxNewTokens": 8}, **changes},
        )

    def rows(self, name, rows):
        """Writes the rows as a JSONL file, and returns its name."""
        self.write(name, "".join(json.dumps(row) + "\n" for row in rows).encode())
        return name

    def scored(self, kind="reference", environment="sums"):
        """Returns the scores that the last preflight gave to one kind of probe reply, one for each sampled task."""
        return [probe.scored for probe in self.samples[environment].rewards.of_kind(kind)]

    def score(self, environment, *replies, **changes):
        """Scores replies as `rljob score` does. Each is a text for the first task, or a pair (text, task index)."""
        given_replies = [GivenReply(reply, 0) if isinstance(reply, str) else GivenReply(*reply) for reply in replies]
        spec = self._spec([environment], **changes)
        workspace = Workspace(self.folder, local=True)
        return [
            result.scored for result in score_replies.score(spec, workspace, None, given_replies, self.notices.append)
        ]

    def gym(self, *environments, **changes):
        """Runs the preflight of a Gymnasium job with these environments, and returns its plan."""
        code = {"code": {"path": "code"}} if (self.folder / "code").exists() else {}
        spec = jobs.spec(model=None, environments=list(environments), **code, **changes)
        return preflight.check(spec, Workspace(self.folder, local=True), self.notices.append)
