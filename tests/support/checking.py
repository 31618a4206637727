"""The preflight, in this process."""

import json
import textwrap

from rljob.driver import preflight, score_replies
from rljob.driver.score_replies import GivenReply
from rljob.jobs.inputs.workspace import Workspace
from tests.support import jobs


class Checker:
    def __init__(self, folder, model):
        self.folder, self.model, self.notices = folder, {"name": str(model)}, []

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return path

    def __call__(self, *environments, **changes):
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
        self.write(name, "".join(json.dumps(row) + "\n" for row in rows).encode())
        return name

    def scored(self, kind="reference", environment="sums"):
        """What the last check's rewards gave to that kind of reply, on each sampled task."""
        return [trial.scored for trial in self.samples[environment].rewards.of_kind(kind)]

    def score(self, environment, *replies, **changes):
        """As `rljob score` does. A reply is text for the first task, or that and a task's position."""
        given = [GivenReply(reply, 0) if isinstance(reply, str) else GivenReply(*reply) for reply in replies]
        spec, workspace = self._spec([environment], **changes), Workspace(self.folder, local=True)
        return [verdict.scored for verdict in score_replies.score(spec, workspace, None, given, self.notices.append)]

    def control(self, *environments, **changes):
        code = {"code": {"path": "code"}} if (self.folder / "code").exists() else {}
        spec = jobs.spec(model=None, environments=list(environments), **code, **changes)
        return preflight.check(spec, Workspace(self.folder, local=True), self.notices.append)
