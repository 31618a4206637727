"""Finds an agent's tasks, and reads each to see that it can run. Their files stay on disk until they are played."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from rljob import seeds
from rljob.envs import splitting
from rljob.envs.agent import harbor, swe_bench
from rljob.envs.agent.task import AgentTask, BadTask, LoadedAgentTask
from rljob.envs.dataset import loading, sources
from rljob.envs.dataset.columns import BadRow
from rljob.envs.dataset.options import ReadOptions
from rljob.envs.splitting import LoadContext
from rljob.envs.tasks import TaskSplits
from rljob_api import paths
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import AgentSpec, EnvironmentSpec

PROMPT = r"(--?[\w-]+=)?\{prompt\}"
Reader = Callable[[], AgentTask]


@dataclass(frozen=True)
class AgentTaskList:
    environment: str
    readers: list[Reader]

    def __len__(self) -> int:
        return len(self.readers)

    def __getitem__(self, index: int) -> LoadedAgentTask:
        work = self.readers[index]()
        messages = [{"role": "user", "content": work.steps[0].prompt}]
        return LoadedAgentTask(self.environment, work.name, messages, definition=work)


def load(environment: EnvironmentSpec, agent: AgentSpec, field: str, context: LoadContext) -> TaskSplits:
    check_command(agent.command, f"{field}.command")
    tasks = agent.tasks
    main = _read(environment.name, agent, tasks.path, f"{field}.tasks.path", context)
    untrained = replace(context, trains=False)
    other = tasks.eval_path and _read(environment.name, agent, tasks.eval_path, f"{field}.tasks.evalPath", untrained)
    return splitting.split(environment, main, other or None, context)


def check_command(command: list[str], field: str) -> None:
    for before, word in zip(["", *command], command, strict=False):
        is_line = re.fullmatch(r"-[a-z]*c", before) and re.search(r"(^|/)(ba|da|z|a)?sh$", command[0])
        if "{prompt}" in word and (is_line or not re.fullmatch(PROMPT, word)):
            raise Refusal(
                Reason.INVALID_SPEC,
                f"{field}: {{prompt}} must be an argument of its own, and never part of a shell's line, where a task's "
                "text would run as commands. Use {promptFile} there.",
            )


def _read(name: str, agent: AgentSpec, path: str, field: str, context: LoadContext) -> splitting.Table:
    tasks, digest, lengths, keys = AgentTaskList(name, []), hashlib.sha256(), [], []
    for place, reader in _readers(name, agent, path, field, context):
        tasks.readers.append(reader)
        try:
            lengths.append(loading.length_of(task := tasks[-1], context, exact=True))
        except (BadTask, BadRow) as error:
            raise Refusal(Reason.INVALID_TASK, f"The task {place} {error}.") from None
        except OSError as error:
            raise Refusal(Reason.INVALID_TASK, f"The task {place} cannot be read: {error}.") from None
        content = repr([(step.prompt, step.tests.files) for step in task.definition.steps])
        keys += [seeds.derive(task.id, task.definition.steps[0].prompt), seeds.derive(task.id, content)]
        digest.update(repr((task.id, task.definition.shape.image, content)).encode())
    if not tasks:
        raise Refusal(Reason.INVALID_TASK, f"{field}: there are no tasks in {sources.shown(path)}.")
    return splitting.table_of(tasks, lengths, keys, digest.hexdigest(), sources.shown(path), context)


def _readers(name: str, agent: AgentSpec, path: str, field: str, context: LoadContext) -> Iterator[tuple[str, Reader]]:
    if agent.tasks.tests:
        tests = context.resolve(agent.tasks.tests, field.rpartition(".")[0] + ".tests")
        found = sources.find(path, None, field, context.resolve, context.rules)
        if context.trains:
            found.require_trainable(path, field)
        for source in found.main or found.held_out:
            for number, row in enumerate(
                source.rows(swe_bench.COLUMNS, context.notice, ReadOptions(rules=context.rules)), 1
            ):
                yield f"in {source.name}, row {number},", partial(swe_bench.read, row, tests, name, agent)
        return
    resolved = context.resolve(path, field)
    if not (folders := paths.task_folders(resolved.parents[-1], str(resolved))):
        problem = "holds no folder with a task.toml" if resolved.exists() else "is not there"
        raise Refusal(
            Reason.DATA_NOT_FOUND,
            f"{field}: {sources.shown(path)} {problem}. For rows of SWE-bench, also give tasks.tests.",
        )
    top = os.path.commonpath([folder.parent for folder in folders])
    for folder in folders:
        yield (own := os.path.relpath(folder, top)), partial(harbor.read, folder, own, name, agent)
