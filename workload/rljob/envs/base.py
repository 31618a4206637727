"""The interface of every kind of environment for a language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rljob.envs.conversation import Sampler
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.splitting import LoadContext
from rljob.envs.tasks import Task, TaskSplits
from rljob.episodes import Rollout
from rljob.inference.replicas import HostedModel
from rljob.models.chat import ChatTokenizer
from rljob.sandboxes.client import SandboxClient
from rljob.storage.folder import RunFolder
from rljob.usercode.base import CodeLocation
from rljob_api.base import Json
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import EnvironmentSpec, LanguageSpec
from rljob_api.spec.sandboxes import ImageSandboxSpec
from rljob_sandbox import WORKSPACE_DIR


@dataclass(frozen=True)
class CheckContext:
    """What the preflight gives an environment to check itself with."""

    splits: TaskSplits
    chat: ChatTokenizer
    max_length: int
    max_new_tokens: int
    location: EnvironmentLocation
    notice: Callable[[str], None]
    """Shows the user a warning that does not stop the job."""
    already_accepted: bool
    """Whether a resumed run's earlier preflight accepted this environment, and it is unchanged.

    A loophole in its rewards then gives a notice instead of a refusal, because a run cannot edit its rewards.
    """


@dataclass(frozen=True)
class EnvironmentCheck:
    """The result of an environment's check."""

    messages: Sequence[Json]
    """The messages that the first task starts with."""
    rendered: str
    """The same messages as the chat template renders them."""
    rewards_decide_success: bool = True
    """False if the check found that the rewards pay only for form or length, and not for a right answer."""
    tool_parser: str | None = None
    """The name of the parser that reads the model's tool calls, if the environment is known to have tools."""
    trained_rows: Sequence[Sequence[Json]] | None = None
    """For sft, which tokens of the first task are trained. See `rljob.envs.supervised.preview`."""


class Environment(ABC):
    """One entry of spec.environments: its tasks, and how episodes are run and scored.

    A kind of environment implements `tasks`, `run_group` and `check`, and is listed in `registry.KINDS`. The other
    methods have defaults. Creating an instance is cheap and starts nothing, so the driver can use one to read tasks and
    settings. Running or checking episodes also needs `code`, and `sandboxes` if the environment uses any.
    """

    spec_field: ClassVar[str]
    """The field of an environment's spec that selects this kind."""
    has_finite_tasks: ClassVar[bool] = True
    """False if tasks are generated from seeds without end."""

    def __init__(
        self,
        settings: EnvironmentSpec,
        spec: LanguageSpec,
        code: CodeLocation | None = None,
        sandboxes: SandboxClient | None = None,
    ) -> None:
        self.settings = settings
        self.spec = spec
        self.code = code or CodeLocation()
        self.sandboxes = sandboxes

    @classmethod
    def handles(cls, settings: EnvironmentSpec) -> bool:
        """Whether `settings` describe an environment of this kind."""
        return getattr(settings, cls.spec_field) is not None

    @property
    def has_single_replies(self) -> bool:
        """Whether every episode is one reply to its task's prompt."""
        return False

    @property
    def may_give_images(self) -> bool:
        """Whether an episode may show the model an image that is not in its task."""
        return False

    @property
    def tool_schemas(self) -> Sequence[Json]:
        """The tools that every prompt shows. They are known once the environment is open."""
        return ()

    # Tasks and episodes

    @abstractmethod
    def tasks(self, context: LoadContext, field: str) -> TaskSplits:
        """Reads the training and held-out tasks. `field` is the environment's path in the spec, for messages."""

    def connect(self, models: Mapping[str, HostedModel], location: EnvironmentLocation) -> None:  # noqa: B027 (optional)
        """Gives the environment the job's hosted models, by their keys. Refuses one that does not suit its use."""

    def copy_inputs(self, splits: TaskSplits, folder: RunFolder) -> None:  # noqa: B027 (optional)
        """Stores in the run's folder whatever `tasks` has read that an attempt may not be able to read again."""

    async def open(self, chat: ChatTokenizer) -> None:  # noqa: B027 (optional)
        """Prepares a rollout worker for `run_group`."""

    @abstractmethod
    async def run_group(self, task: Task, samplers: Sequence[Sampler], trainer_state: Json) -> list[Rollout]:
        """Runs and scores one episode of `task` for each sampler.

        The result starts with one rollout for each sampler. Any failed tries that lost their sandbox follow those.
        """

    async def close(self) -> None:  # noqa: B027 (optional)
        """Ends the processes that the environment has started."""

    def sandbox(self, task: Task | None = None) -> SandboxTemplate | None:
        """Returns the template of the sandbox that an episode of `task` starts with, if it needs one."""
        if isinstance(self.settings.sandbox, ImageSandboxSpec):
            return SandboxTemplate(
                environment=self.settings.name, image=self.settings.sandbox.image, folder=WORKSPACE_DIR
            )
        return None

    def all_sandboxes(self, splits: TaskSplits) -> set[SandboxTemplate]:
        """Returns every template that any of the tasks needs."""
        template = self.sandbox()
        return {template} if template else set()

    # The preflight

    async def import_code(self, location: EnvironmentLocation) -> Sequence[Json]:
        """Imports the user's code before the tasks are read. Returns the schemas of the tools in every prompt."""
        return ()

    @abstractmethod
    async def check(self, context: CheckContext) -> EnvironmentCheck:
        """Exercises the environment without a model, and raises a `Refusal` if it cannot work."""

    def report(self, check: EnvironmentCheck, splits: TaskSplits, common: Json) -> Json:
        """Returns the environment's entry in `rljob check --json`, given the fields that all kinds have."""
        return common

    def report_lines(self, report: Json) -> list[str]:
        """Returns the lines that `rljob check` prints for the fields that `report` added."""
        return []

    # Scoring

    def reward_names(self) -> Sequence[str] | None:
        """Returns the names of the reward's parts, or None if they are known only once episodes have run."""
        return ()

    def why_no_success(self) -> str | None:
        """Returns why the environment does not define success, and so has no pass@k, or None if it does."""
        return None

    def without_success(self) -> EnvironmentSpec:
        """Returns the settings to run with after a check has found `rewards_decide_success` false."""
        return self.settings

    def shares_training_data(self) -> bool:
        """Whether an environment that is trained on reads the same data as this one."""
        return False

    # Stored runs. `rljob.envs.rules` explains the editions of the rules.

    def stored_settings(self) -> Json:
        """Returns the settings for the run's record, with their defaults filled in.

        A fork inherits them as if the user had written them. So a default is left out if writing it would be refused,
        or would override the job's own settings.
        """
        stored = self.settings.to_json()
        if self.settings.evaluation:
            stored["evaluation"]["sampling"] = self.settings.evaluation.sampling.as_written()
        return stored

    def settings_under_first_rules(self) -> EnvironmentSpec:
        """Returns the settings that score as the first edition of the rules did, for a run that started under it."""
        return self.settings

    def changes_since_first_rules(self) -> list[str]:
        """Describes the changes in scoring since the first edition that `settings_under_first_rules` cannot undo."""
        return []
