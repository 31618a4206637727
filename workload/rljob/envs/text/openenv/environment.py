"""The text environment whose `reset` and `step` are those of an OpenEnv server."""

import contextlib
import functools
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

import jinja2
from pydantic import ValidationError

from rljob.envs.base import CheckContext, Environment, EnvironmentCheck
from rljob.envs.conversation import Sampler
from rljob.envs.dataset import sources
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.retries import fault_rollout, run_with_retries
from rljob.envs.splitting import LoadContext
from rljob.envs.tasks import Task, TaskSplits
from rljob.envs.text import checks, outcomes
from rljob.envs.text.openenv import episode, observations, preflight, tasks
from rljob.envs.text.openenv.client import OpenEnvClient
from rljob.envs.text.openenv.episode import OpenEnvEpisode, TurnResult
from rljob.envs.tool_parsing import load_reader
from rljob.episodes import Rollout
from rljob.models.chat import ChatTokenizer
from rljob.sandboxes.errors import Died, Fault
from rljob.usercode.base import UserCodeError
from rljob_api import redaction
from rljob_api.base import Json, parse_duration
from rljob_api.reasons import Reason
from rljob_api.sandboxes import MAX_SERVICE_WAIT_SECONDS, SandboxTemplate, ServiceHealthCheck, ServiceTemplate
from rljob_api.spec import EnvironmentSpec, TextEnvSpec
from rljob_api.spec.openenv import OpenEnvSpec
from rljob_sandbox import WORKSPACE_DIR

DEFAULT_ENV = {
    # Many images turn on a web interface, which takes seconds to start and which nothing can reach here.
    "ENABLE_WEB_INTERFACE": "false",
    # FastMCP, which every server imports, needs this folder, and most images have no home for the sandbox's user.
    "XDG_DATA_HOME": "/tmp/.local/share",
}
PORT_CHECK = """
import socket, sys
try:
    socket.create_connection(("localhost", sys.argv[1]))
except OSError:
    sys.exit("nothing listens on openenv.port, " + sys.argv[1])
"""


class OpenEnvEnvironment(Environment):
    """An environment with `text.openenv` in its spec. A task is a seed for `reset`."""

    spec_field = "text"
    has_finite_tasks = False

    @classmethod
    def handles(cls, settings: EnvironmentSpec) -> bool:
        server = settings.text.openenv if settings.text else None
        return server is not None and (server.tasks is not None) == cls.has_finite_tasks

    @property
    def text(self) -> TextEnvSpec:
        assert self.settings.text
        return self.settings.text

    @property
    def may_give_images(self) -> bool:
        return True

    @property
    def server(self) -> OpenEnvSpec:
        assert self.text.openenv
        return self.text.openenv

    @functools.cached_property
    def _template(self) -> jinja2.Template | None:
        source = self.server.observation_template
        return observations.compile_template(source) if source else None

    def tasks(self, context: LoadContext, field: str) -> TaskSplits:
        return TaskSplits.of_seeds(self.settings.name, context.held_out_limit)

    def sandbox(self, task: Task | None = None) -> SandboxTemplate:
        server = self.server
        health_check = ServiceHealthCheck(
            command=("python3", "-I", "-S", "-c", PORT_CHECK, str(server.port)),
            wait_seconds=min(parse_duration(server.start_timeout), MAX_SERVICE_WAIT_SECONDS),
        )
        service = ServiceTemplate(
            name="openenv",
            image=server.image,
            entrypoint=tuple(server.command) if server.command else None,
            env=tuple((DEFAULT_ENV | server.env).items()),
            health_check=health_check,
        )
        return SandboxTemplate(environment=self.settings.name, folder=WORKSPACE_DIR, services=(service,))

    async def open(self, chat: ChatTokenizer) -> None:
        # Loading a parser takes seconds, and only the server can say whether one is needed.
        self._call_reader = functools.cache(lambda: load_reader(chat, self.spec.model, self.code))
        self._config = redaction.resolve_config(self.text.config)

    async def run_group(self, task: Task, samplers: Sequence[Sampler], trainer_state: Json) -> list[Rollout]:
        turns_by_seed: dict[int, list[TurnResult]] = {}

        async def run_episode(sampler: Sampler) -> Rollout:
            played = OpenEnvEpisode(self.text, self._template, self._call_reader, sampler)
            turns_by_seed[sampler.seed] = played.turns  # A retry replaces those of the try that was lost.
            return await self._play(played, task)

        rollouts = await run_with_retries(run_episode, samplers)
        penalty = self.server.invalid_action_reward
        if penalty is None:  # In an environment that charges for each move, making none must not be the better choice.
            penalty = min([0.0, *(sum(turn.rewards) for turns in turns_by_seed.values() for turn in turns)])
        for member, sampler in enumerate(samplers):
            rollouts[member] = _with_penalties(rollouts[member], turns_by_seed[sampler.seed], penalty)
        return rollouts

    async def _play(self, played: OpenEnvEpisode, task: Task) -> Rollout:
        """Plays an episode. Its rollout has the server's rewards, and nothing yet for invalid actions."""
        try:
            async with self._connect() as client:
                stop_reason = await played.play(client, self._reset_arguments(task))
        except (UserCodeError, Fault, Died) as error:
            if not (isinstance(error, UserCodeError) and played.turns and self.text.on_error is not None):
                return fault_rollout(played.conversation, task, error)
            stop_reason = "error"
        has_failed = stop_reason in ("error", "timeout", "sandboxDied")
        rewards = [sum(turn.rewards, 0.0) for turn in played.turns]
        if has_failed and self.text.on_error is not None:
            rewards[-1] = self.text.on_error
            played.turns[-1].is_invalid = False
        success = False if has_failed else None
        return outcomes.scored_rollout(played.conversation, task, stop_reason, rewards, self.spec, success)

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[OpenEnvClient]:
        """Yields a session with a new server."""
        assert self.sandboxes
        timeout = parse_duration(self.spec.timeouts.call)
        async with (
            self.sandboxes.lease(self.sandbox()) as sandbox,
            OpenEnvClient.connect(sandbox, self.server.port, timeout) as client,
        ):
            yield client

    def _reset_arguments(self, task: Task) -> Json:
        return self._config | {"seed": task.row["seed"]}

    async def import_code(self, location: EnvironmentLocation) -> Sequence[Json]:
        """Refuses the settings that are wrong whatever the server is, which needs no sandbox."""
        try:
            _ = self._template
            re.compile(self.server.action_pattern or "")
            self.sandbox()
        except jinja2.TemplateSyntaxError as error:
            problem = f"openenv.observationTemplate, line {error.lineno}: {error.message}"
        except re.error as error:
            problem = f"openenv.actionPattern is no regular expression: {error}"
        except ValidationError as error:
            problem = f"openenv.env or command cannot be used: {error.errors()[0]['msg']}"
        else:
            if "seed" not in self.text.config:
                return ()
            problem = "text.config must not have a seed, because each task brings its own"
        raise location.refusal(Reason.INVALID_SPEC, problem)

    async def check(self, context: CheckContext) -> EnvironmentCheck:
        async def try_task(task: Task) -> preflight.ServerTrial:
            async with self._connect() as client:
                images = observations.ObservedImages(context.chat.takes_images)
                opening = await episode.start(client, self.text, self._template, self._reset_arguments(task), images)
                return await preflight.try_action(client, opening, self._template)

        await self.open(context.chat)
        opening = await preflight.check_server(try_task, context)
        parser = self._call_reader().parser_name if opening.tools else None
        return replace(checks.first_prompt(opening.messages, context, opening.tools), tool_parser=parser)


class ListedOpenEnvEnvironment(OpenEnvEnvironment):
    """An environment with `text.openenv.tasks` in its spec. A task is a row of arguments for `reset`."""

    has_finite_tasks = True

    def tasks(self, context: LoadContext, field: str) -> TaskSplits:
        assert self.server.tasks
        return tasks.load(self.settings, self.server.tasks, f"{field}.text.openenv.tasks", context)

    def _reset_arguments(self, task: Task) -> Json:
        return self._config | task.row

    def stored_settings(self) -> Json:
        stored = super().stored_settings()
        sources.hide_credentials_in_paths(stored["text"]["openenv"]["tasks"])
        return stored


def _with_penalties(rollout: Rollout, turns: Sequence[TurnResult], penalty: float) -> Rollout:
    """Returns the rollout with `penalty` added to each invalid turn, and with the number of those as a metric."""
    if rollout.episode.reward is None:
        return rollout
    rewards = list(rollout.episode.turn_rewards)
    invalid = [index for index, turn in enumerate(turns) if turn.is_invalid]
    for index in invalid:
        rewards[index] += penalty
    logged = [("invalidActions", float(len(invalid)))]
    scored = replace(rollout.episode, reward=sum(rewards), turn_rewards=tuple(rewards), logged=logged)
    return replace(rollout, episode=scored)
