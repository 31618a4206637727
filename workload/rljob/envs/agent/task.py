"""A task with all its files, as it travels to a worker. Every format is read into this."""

import io
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rljob.envs.tasks import Task
from rljob_api import archive
from rljob_api.base import seconds
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import AgentSpec
from rljob_api.spec.agents import Reach

MAX_FILES_BYTES = 128 * 2**20
AGENT_SECONDS, VERIFIER_SECONDS, SETUP_SECONDS = 1800.0, 600.0, 600.0


class BadTask(Exception):
    """The message reads on from the task's place."""


@dataclass(frozen=True)
class AgentPhase:
    """How the agent, or the verifier, gets the sandbox."""

    seconds: float
    egress: Reach = "none"
    user: str | int | None = None
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskScript:
    files: bytes
    name: str
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Preparation:
    """One thing to do before the agent starts."""

    what: str
    command: str = ""
    seconds: float = SETUP_SECONDS
    files: bytes | None = None
    """For the working folder."""
    tries: int = 1
    pause: float = 0


@dataclass(frozen=True)
class TaskStep:
    prompt: str
    agent: AgentPhase
    verifier: AgentPhase
    tests: TaskScript
    solution: TaskScript | None = None
    preparations: tuple[Preparation, ...] = ()
    setup_egress: Reach = "none"
    least: Mapping[str, float] = field(default_factory=dict)
    """Below any of these rewards, no further step is taken."""
    verdict: Literal["file", "swebench"] = "file"
    apart: SandboxTemplate | None = None
    """Where a separate verifier runs."""
    carried: tuple[str, ...] = ()


@dataclass(frozen=True)
class AgentTask:
    name: str
    shape: SandboxTemplate
    steps: tuple[TaskStep, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    last_step_counts: bool = False
    keep_processes: bool = False

    @property
    def has_solution(self) -> bool:
        return all(step.solution for step in self.steps)


def setup_of(agent: AgentSpec) -> tuple[Preparation, ...]:
    return tuple(
        Preparation(f"setup[{index}], {each.command!r:.100},", each.command, seconds(each.timeout))
        for index, each in enumerate(agent.setup)
    )


def with_shell(script: str) -> str:
    """A line that runs it with bash where there is one. A script that was saved on Windows is mended first."""
    path = shlex.quote(script)
    mend = f"[ \"$(tr -dc '\\r' <{path})\" ] && sed -i 's/\\r$//' {path}"
    return f'{{ {mend}; }} 2>/dev/null; exec "${{BASH:-/bin/sh}}" {path}'


def limit(given: str | None, of_task: float | None, usual: float) -> float:
    return seconds(given) if given else of_task or usual


def files_under(*folders: Path) -> dict[str, Path]:
    """A later folder's take the place of an earlier one's."""
    return {str(file.relative_to(folder)): file for folder in folders for file in archive.everything_in(folder)}


def packed(files: Mapping[str, Path]) -> bytes:
    if sum(file.stat().st_size for file in files.values()) > MAX_FILES_BYTES:
        raise BadTask(f"has over {MAX_FILES_BYTES // 2**20} MiB of files for its sandbox. Put them in its image")
    archive.pack(files, data := io.BytesIO())
    return data.getvalue()


@dataclass(frozen=True, kw_only=True)
class LoadedAgentTask(Task):
    """A `Task` that carries an agent task's steps and files to the rollout worker."""

    definition: AgentTask


def definition_of(task: Task) -> AgentTask:
    """Returns the steps and files of a task of an agent environment."""
    assert isinstance(task, LoadedAgentTask)
    return task.definition
