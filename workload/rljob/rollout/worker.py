"""The rollout worker, which runs groups of episodes against the inference engines."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rljob import seeds
from rljob.envs import registry
from rljob.envs.conversation import Sampler
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.supervised.demonstrations import Demonstration, TooLong, to_trajectory
from rljob.envs.tasks import Task
from rljob.episodes import Rollout, Trajectory, to_trajectories
from rljob.inference.engine import Decoding
from rljob.inference.replicas import HostedModel
from rljob.models.chat import ChatTokenizer
from rljob.models.files import ModelFiles
from rljob.models.frozen import FrozenPlan
from rljob.rollout.engine_router import EngineClient, EngineRouter
from rljob.rollout.teacher_scores import TeacherClient
from rljob.sandboxes.broker import BrokerAddress
from rljob.sandboxes.client import SandboxClient
from rljob.usercode.bundle import CodeBundle
from rljob_api import redaction
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec
from rljob_api.spec.teacher import TEACHER_KEY


@dataclass(frozen=True)
class RolloutConfig:
    """Everything that the driver sends a rollout worker to start it."""

    spec: LanguageSpec
    model: ModelFiles
    max_length: int
    """The context length in tokens, for prompt and replies together."""
    bundle: CodeBundle
    """The user's code."""
    broker: BrokerAddress | None = None
    """Where to lease sandboxes, if the job uses any."""
    worker_id: str = ""
    """The worker's actor ID, under which its episodes hold room in the engines' caches."""
    hosted: Mapping[str, FrozenPlan] = field(default_factory=dict)
    """The frozen models that the job hosts, by their keys."""


@dataclass(frozen=True)
class GroupRequest:
    """A request to run one group: `size` episodes of the same task."""

    task: Task
    size: int
    decoding: Decoding
    seed: int
    steps_done: int = 0
    """The number of completed training steps, which reward functions may read."""
    for_training: bool = False
    """Whether the trainer will get the group's trajectories, which a teacher's engines must then score."""


class RolloutWorker:
    """Holds an instance of each of the job's environments, and runs groups in them concurrently."""

    def __init__(self, config: RolloutConfig, engines: Sequence[EngineClient]) -> None:
        redaction.register_secrets(config.spec.as_written())
        self._config = config
        self.engines = EngineRouter(engines, config.worker_id)
        self.hosted = {key: HostedModel(plan) for key, plan in config.hosted.items()}
        self._teacher = TeacherClient(self.hosted[TEACHER_KEY]) if TEACHER_KEY in self.hosted else None
        self._code_folder = tempfile.TemporaryDirectory(prefix="rljob-code-")
        code = config.bundle.install(Path(self._code_folder.name))
        self._chat = ChatTokenizer(config.model.without_weights(), config.spec.model, config.model.reads_images)
        self._sandboxes = SandboxClient(config.broker) if config.broker else None
        self._environments = registry.create_all(config.spec, code, self._sandboxes)

    async def open(self) -> None:
        for name, environment in self._environments.items():
            environment.connect(self.hosted, EnvironmentLocation(name, f"spec.environments[{name}]", ""))
            await environment.open(self._chat)

    async def run_group(self, group: GroupRequest) -> list[Rollout]:
        """Runs and scores a group. Returns `group.size` rollouts, followed by any failed tries that lost a sandbox."""
        trainer_state = {"global_step": group.steps_done, "max_steps": self._config.spec.steps}
        max_length = self._config.max_length
        with self.engines.lease(group.seed, group.size, group.task.environment) as clients:
            samplers = [
                Sampler(
                    self._chat, client.generate, group.decoding, max_length, seeds.derive(group.seed, member), client
                )
                for member, client in enumerate(clients)
            ]
            environment = self._environments[group.task.environment]
            rollouts = await environment.run_group(group.task, samplers, trainer_state)
        # A tool's output may quote a secret, and episodes are stored and shared.
        redacted = redaction.redact_known_secrets([rollout.episode.messages for rollout in rollouts])
        return [
            replace(rollout, episode=replace(rollout.episode, messages=messages))
            for rollout, messages in zip(rollouts, redacted, strict=True)
        ]

    def tokenise(self, tasks: Sequence[Task]) -> list[Trajectory]:
        """Converts the demonstrations of a supervised job's tasks for the trainer."""
        trajectories = []
        for task in tasks:
            demonstration = Demonstration.of(task).with_default_tools(self._environments[task.environment].tool_schemas)
            try:
                rows = demonstration.rows(self._chat, self._config.max_length)
            except TooLong:  # The preflight has only estimated what the tools of dataset.tools add.
                message = f"{task.id} is longer than spec.model.maxLength with its tools. Remove it, or raise that."
                raise Refusal(Reason.PROMPTS_TOO_LONG, message) from None
            trajectories.append(to_trajectory(task.environment, rows))
        return trajectories

    async def to_trajectories(self, group: GroupRequest, rollouts: Sequence[Rollout]) -> list[Trajectory]:
        """Returns the group's training data, with the scores of a teacher that has engines of its own."""
        trajectories = to_trajectories(rollouts)
        return await self._teacher.score(trajectories) if self._teacher and group.for_training else trajectories

    async def close(self) -> None:
        for environment in self._environments.values():
            await environment.close()
        if self._sandboxes:
            self._sandboxes.close()
        self._code_folder.cleanup()
