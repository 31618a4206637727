"""Reads a SWE-bench task in the layout of the ROLL framework: a dataset row, and a folder with the task's tests."""

from pathlib import Path

from pydantic import ValidationError

from rljob.envs.agent.task import (
    DEFAULT_AGENT_SECONDS,
    DEFAULT_VERIFIER_SECONDS,
    AgentTask,
    BadTask,
    PhaseSettings,
    SetupAction,
    TaskScript,
    TaskStep,
    files_under,
    pack_files,
    resolve_timeout,
    setup_from_spec,
)
from rljob_api.base import Json
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import AgentSpec

REQUIRED_COLUMNS = ("task_name", "prompt")
EXPECTED_COLUMNS = (*REQUIRED_COLUMNS, "sandbox_image")
# A SWE-bench image often holds a full clone, in which the agent could find the fix in a later commit.
REMOVE_LATER_COMMITS = SetupAction(
    "removing later commits from git's history",
    """
export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=safe.directory GIT_CONFIG_VALUE_0='*'
git rev-parse --verify --quiet HEAD >/dev/null 2>&1 || exit 0
set -e
git for-each-ref --format='delete %(refname)' --no-merged HEAD | git update-ref --no-deref --stdin
rm -f "$(git rev-parse --git-dir)/ORIG_HEAD" "$(git rev-parse --git-dir)/FETCH_HEAD"
git reflog expire --expire=now --all
git gc --quiet --prune=now
""",
)


def read(row: Json, tests: Path, environment: str, agent: AgentSpec) -> AgentTask:
    """Reads the task of `row`, whose files are in the folder `tests`/TASK_NAME. Raises `BadTask` if it cannot run."""
    for column in REQUIRED_COLUMNS:
        if not (isinstance(row.get(column), str) and row[column].strip()):
            raise BadTask(f"has no text in a column {column}. Its columns are: {', '.join(row)}")
    folder = tests / row["task_name"]
    if not folder.is_dir():
        raise BadTask(f"has no folder of tests: {folder} is not there")
    test_files = files_under(folder / "tests") | {file.name: file for file in folder.glob("run-tests.sh")}
    test_script = next((name for name in ("run-tests.sh", "test.sh") if name in test_files), None)
    if test_script is None:
        raise BadTask(f"has neither run-tests.sh nor tests/test.sh in {folder}")
    solution_script = folder / "solution.sh"
    solution_files = {"solve.sh": solution_script} if solution_script.exists() else files_under(folder / "solution")
    egress = agent.sandbox.egress
    try:
        image = row.get("sandbox_image") or agent.tasks.image
        template = SandboxTemplate(
            environment=environment, image=image, folder=row.get("workdir") or None, egress=egress.setup
        )
    except ValidationError as error:
        raise BadTask(f"has a sandbox_image or workdir that cannot be used: {error.errors()[0]['msg']}") from None
    row_setup = [SetupAction("the row's start_script", str(row["start_script"]))] if row.get("start_script") else []
    step = TaskStep(
        prompt=row["prompt"],
        agent=PhaseSettings(resolve_timeout(agent.timeout, None, DEFAULT_AGENT_SECONDS), egress.agent),
        verifier=PhaseSettings(
            resolve_timeout(agent.verifier.timeout, None, DEFAULT_VERIFIER_SECONDS),
            egress.verifier,
            env={"TEST_DIR": "/tests"},
        ),
        tests=TaskScript(pack_files(test_files), test_script),
        solution=TaskScript(pack_files(solution_files), "solve.sh") if "solve.sh" in solution_files else None,
        setup=(*row_setup, *setup_from_spec(agent), REMOVE_LATER_COMMITS),
        setup_egress=egress.setup,
        reward_format="swebench" if test_script == "run-tests.sh" else "file",
        verifier_sandbox=template.updated(egress=egress.verifier) if agent.verifier.separate else None,
        verifier_paths=tuple(agent.verifier.paths),
    )
    return AgentTask(row["task_name"], template, (step,), keep_processes=agent.verifier.keep_processes)
