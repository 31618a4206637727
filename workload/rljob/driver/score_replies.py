"""Scores replies that a person gives, as a run would score the model's. It is for `rljob score`."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rljob.envs.dataset import reward_checks
from rljob.envs.dataset.environment import DatasetEnvironment
from rljob.envs.dataset.scoring import CombinedScore, Completion
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.rules import CURRENT_RULES
from rljob.envs.splitting import LoadContext
from rljob.envs.tasks import Task, TaskSplits
from rljob.jobs.inputs import fork
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.registry import kind_of
from rljob.models import files
from rljob.models.chat import ChatTokenizer
from rljob.sandboxes import broker
from rljob.sandboxes.client import SandboxClient
from rljob.usercode.base import CodeLocation
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec, LanguageSpec, RLJobSpec

# Tasks whose replies are scored at the same time.
CONCURRENT_TASKS = 64


@dataclass(frozen=True)
class GivenReply:
    text: str
    task: int
    """Its task's position in the data, from 0. Held-out tasks in files of their own come last."""
    stop_reason: str = "stop"


@dataclass(frozen=True)
class ReplyScore:
    row_id: str | int | None
    reference: str | None
    scored: CombinedScore


def score(
    written: RLJobSpec,
    workspace: Workspace,
    name: str | None,
    replies: Sequence[GivenReply],
    notice: Callable[[str], None],
) -> list[ReplyScore]:
    with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
        origin = fork.find_origin(written, workspace, None)
        spec = kind_of(written, origin).complete(written, origin, Path(scratch, "inherited"))
        environment = _environment(spec, name)
        field = f"spec.environments[{spec.environments.index(environment)}]"
        chat = ChatTokenizer(files.locate(spec.model, workspace.base, None).without_weights(), spec.model)
        context = LoadContext(chat, sys.maxsize, 0, workspace.base, workspace.resolve, notice, CURRENT_RULES)
        supply = DatasetEnvironment(environment, spec).tasks(context, field)
        for reply in replies:
            if not 0 <= reply.task < len(supply.all_tasks) + len(supply.separate_held_out):
                last = len(supply.all_tasks) + len(supply.separate_held_out) - 1
                raise Refusal(
                    Reason.INVALID_OPTION,
                    f"There is no task {reply.task}: those of {environment.name} are 0 to {last}.",
                )
        home = workspace.bundle(spec).resolve(Path(scratch)).install(Path(scratch))
        place = EnvironmentLocation(environment.name, field, workspace.describe_search_path(spec.code))
        session = _Session(spec.updated(environments=[environment]), supply, chat, place)
        return asyncio.run(session.score(replies, home, workspace.base))


def _environment(spec: RLJobSpec, name: str | None) -> EnvironmentSpec:
    datasets = {
        environment.name: environment for environment in spec.environments if DatasetEnvironment.handles(environment)
    }
    if not datasets:
        raise Refusal(Reason.INVALID_SPEC, "Only a job with a data set has rewards that score a reply.")
    if name is None and len(datasets) == 1:
        return next(iter(datasets.values()))
    if name not in datasets:
        problem = f"has no data set named {name}" if name else "has several data sets"
        raise Refusal(Reason.INVALID_OPTION, f"The job {problem}. Give --environment one of: {', '.join(datasets)}.")
    return datasets[name]


@dataclass(frozen=True)
class _Session:
    spec: LanguageSpec
    """With only the environment whose rewards score."""
    supply: TaskSplits
    chat: ChatTokenizer
    place: EnvironmentLocation

    async def score(self, replies: Sequence[GivenReply], home: CodeLocation, base: Path) -> list[ReplyScore]:
        async with contextlib.AsyncExitStack() as stack:
            lender = None
            if lending := broker.start(self.spec, base):
                stack.push_async_callback(asyncio.to_thread, lending.close)
                stack.callback((lender := SandboxClient(lending.address)).close)
            player = DatasetEnvironment(self.spec.environments[0], self.spec, home, lender)
            stack.push_async_callback(player.close)
            await player.import_code(self.place)
            verdicts = await self._score_by_task(player, replies)
            scorer = player.scorer
            if (
                scorer.dataset.success_is_assumed
                and (await reward_checks.check_rewards(scorer, self.supply, self.chat, self.place)).pays_only_for_form
            ):
                return [replace(verdict, scored=replace(verdict.scored, success=None)) for verdict in verdicts]
            return verdicts

    async def _score_by_task(self, player: DatasetEnvironment, replies: Sequence[GivenReply]) -> list[ReplyScore]:
        """The replies to one task form a group, as a reward with TRL's signature expects."""
        places: dict[int, list[int]] = {}
        for place, reply in enumerate(replies):
            places.setdefault(reply.task, []).append(place)
        verdicts: dict[int, ReplyScore] = {}
        room = asyncio.Semaphore(CONCURRENT_TASKS)

        async def score_group(position: int, members: list[int]) -> None:
            async with room:
                beyond = position - len(self.supply.all_tasks)
                task = self.supply.all_tasks[position] if beyond < 0 else self.supply.separate_held_out[beyond]
                attempts = [self._attempt(task, replies[member]) for member in members]
                scores = await player.scorer.score(task, attempts, {"global_step": 0, "max_steps": self.spec.steps})
            for member, scored in zip(members, scores, strict=True):
                verdicts[member] = ReplyScore(task.row_id, player.scorer.reference(task), scored)

        await asyncio.gather(*(score_group(position, members) for position, members in places.items()))
        return [verdicts[place] for place in range(len(replies))]

    def _attempt(self, task: Task, reply: GivenReply) -> Completion:
        """Ends the reply at a stop string, and gives it its end token, as an engine would."""
        stops = self.spec.sampling.stop
        ends = [reply.text.find(stop) + len(stop) for stop in stops if stop in reply.text]
        text = reply.text[: min(ends, default=None)]
        stop_reason = "stop" if ends else reply.stop_reason
        end_token = self.chat.end_tokens[:1] if stop_reason == "stop" and not ends else ()
        tokens = [*self.chat.encode_continuation(text), *end_token]
        return Completion([*task.messages, {"role": "assistant", "content": text}], stop_reason, tokens, stops)
