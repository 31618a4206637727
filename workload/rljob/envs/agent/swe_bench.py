"""Reads a row as ROLL has them for SWE-bench, with the folder that holds its tests."""

from pathlib import Path

from pydantic import ValidationError

from rljob.envs.agent import task
from rljob.envs.agent.task import AgentPhase, AgentTask, BadTask, Preparation, TaskScript, TaskStep, files_under, packed
from rljob_api.base import Json
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import AgentSpec

COLUMNS = ("task_name", "prompt", "sandbox_image")
# Such an image is often a full clone, in which a later commit holds the fix.
FORGET_THE_FUTURE = Preparation(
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
    for column in COLUMNS[:2]:
        if not (isinstance(row.get(column), str) and row[column].strip()):
            raise BadTask(f"has no text in a column {column}. Its columns are: {', '.join(row)}")
    if not (folder := tests / row["task_name"]).is_dir():
        raise BadTask(f"has no folder of tests: {folder} is not there")
    files = files_under(folder / "tests") | {each.name: each for each in folder.glob("run-tests.sh")}
    if not (script := next((name for name in ("run-tests.sh", "test.sh") if name in files), None)):
        raise BadTask(f"has neither run-tests.sh nor tests/test.sh in {folder}")
    single = folder / "solution.sh"
    solution = {"solve.sh": single} if single.exists() else files_under(folder / "solution")
    egress = agent.sandbox.egress
    try:
        image = row.get("sandbox_image") or agent.tasks.image
        shape = SandboxTemplate(
            environment=environment, image=image, folder=row.get("workdir") or None, egress=egress.setup
        )
    except ValidationError as error:
        raise BadTask(f"has a sandbox_image or workdir that cannot be used: {error.errors()[0]['msg']}") from None
    start = [Preparation("the row's start_script", str(row["start_script"]))] if row.get("start_script") else []
    step = TaskStep(
        prompt=row["prompt"],
        agent=AgentPhase(task.limit(agent.timeout, None, task.AGENT_SECONDS), egress.agent),
        verifier=AgentPhase(
            task.limit(agent.verifier.timeout, None, task.VERIFIER_SECONDS),
            egress.verifier,
            env={"TEST_DIR": "/tests"},
        ),
        tests=TaskScript(packed(files), script),
        solution=TaskScript(packed(solution), "solve.sh") if "solve.sh" in solution else None,
        preparations=(*start, *task.setup_of(agent), FORGET_THE_FUTURE),
        setup_egress=egress.setup,
        verdict="swebench" if script == "run-tests.sh" else "file",
        apart=shape.but(egress=egress.verifier) if agent.verifier.separate else None,
        carried=tuple(agent.verifier.paths),
    )
    return AgentTask(row["task_name"], shape, (step,), keep_processes=agent.verifier.keep_processes)
