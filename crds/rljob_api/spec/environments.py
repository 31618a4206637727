"""Settings for environments, which supply tasks and score replies, and for the user's code."""

import operator
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from rljob_api.base import (
    NO_CRD_DEFAULT,
    Duration,
    Json,
    NonEmptyStr,
    ObjectName,
    PythonObject,
    StrictModel,
    StringPattern,
    ValidationRule,
)
from rljob_api.spec.agents import AgentSpec
from rljob_api.spec.episodes import StoredEpisodesSpec
from rljob_api.spec.frozen import RewardModelId
from rljob_api.spec.gym import GymnasiumEnvSpec, PettingZooEnvSpec
from rljob_api.spec.learning import EnvironmentEvaluationSpec
from rljob_api.spec.openenv import OpenEnvSpec
from rljob_api.spec.sandboxes import EgressSpec, ImageSandboxSpec, SandboxSpec

MetricName = Annotated[str, StringPattern(r"^[A-Za-z0-9][-_.A-Za-z0-9]*$", "a name of letters, digits, -, _ and .", 63)]
Requirement = Annotated[
    str, StringPattern(r"^[^-@:\s][^@:\n]*$", "a package's name, with optional versions, or the path of a wheel", 253)
]


class RewardSpec(StrictModel):
    """One part of a dataset environment's reward."""

    name: Literal["math", "exact", "regex", "choice", "judge", "code", "classifier"] | None = None
    """The name of a built-in reward. `code` runs the dataset row's unit tests in a sandbox."""
    function: PythonObject | None = None
    """Your own reward function, as module:attribute."""
    model: RewardModelId | None = None
    """The `id` of an entry of `spec.rewardModels`. `classifier` needs one, and `judge` takes one in place of a URL. A
    function that names a classifier gets its score as the argument `model_score`.
    """
    label: MetricName | None = None
    """The name of this reward in metrics and stored episodes. Defaults to its `name` or `function`."""
    success: bool | None = None
    """Whether this reward decides if an episode is a success, for pass@k. A success needs a score of at least 1 from
    each reward that decides. By default, the one built-in reward that checks the answer decides, or else the only
    reward.
    """
    weight: float = 1.0
    """The weight of this reward. An episode's reward is the weighted sum of all rewards in the list."""
    config: Json = Field(default_factory=dict)
    """Additional keyword arguments for the reward, such as the judge's `url`."""
    batch: bool = False
    """Whether the function has TRL's signature, and scores a whole group in one call."""
    timeout: Duration | None = None
    """The time limit for one call, after which its process is killed. Defaults to `spec.timeouts.call`, or 10s for the
    `code` reward.
    """
    on_error: float | None = None
    """The score to give if the function raises or times out. If this is not set, such an episode is a fault."""

    rules = (
        ValidationRule(
            "a reward takes exactly one of name and function",
            "has(self.name) != has(self.function)",
            lambda self: (self.name is None) != (self.function is None),
        ),
        ValidationRule(
            "onError does not apply to the code reward: code that fails scores 0, and a lost sandbox is a fault",
            "!has(self.onError) || !has(self.name) || self.name != 'code'",
            lambda self: self.on_error is None or self.name != "code",
        ),
        ValidationRule(
            "batch applies only to a function of your own",
            "!self.batch || has(self.function)",
            lambda self: not self.batch or self.function is not None,
        ),
        ValidationRule(
            "the classifier reward needs model, the id of an entry of spec.rewardModels",
            "has(self.model) || !has(self.name) || self.name != 'classifier'",
            lambda self: self.model is not None or self.name != "classifier",
        ),
        ValidationRule(
            "model applies only to classifier, judge, or a function of your own",
            "!has(self.model) || !has(self.name) || self.name in ['classifier', 'judge']",
            lambda self: self.model is None or self.name in (None, "classifier", "judge"),
        ),
        ValidationRule(
            "timeout does not apply to a hosted model, whose calls wait their turn: spec.timeouts.step limits a hang",
            "!has(self.timeout) || !has(self.model) || !has(self.name)",
            lambda self: not (self.timeout and self.model and self.name),
        ),
    )

    @property
    def needs_answers(self) -> bool:
        """Whether this is a built-in reward that compares the reply with the task's reference answer."""
        if self.name == "regex" and "pattern" in self.config:
            # A pattern with a capturing group extracts an answer to compare. Any other pattern only has to match.
            return bool(re.search(r"(?<!\\)\((?!\?)|\(\?P<", str(self.config["pattern"])))
        return self.name not in (None, "judge", "code", "classifier")

    @property
    def checks_answer(self) -> bool:
        """Whether this is a built-in reward that distinguishes correct replies from wrong ones."""
        return self.needs_answers or self.name == "code"


class ExampleSpec(StrictModel):
    """A few-shot example."""

    prompt: NonEmptyStr
    """The user's message."""
    reply: NonEmptyStr
    """The reply that the model should give."""


class DatasetSpec(StrictModel):
    """An environment whose tasks are the rows of a dataset, and whose replies are scored by reward functions."""

    path: NonEmptyStr
    """The training tasks: a file, a folder or a glob, either local or at a URL such as hf:// or s3://."""
    eval_path: NonEmptyStr | None = None
    """The held-out tasks. Defaults to the validation or test split in `path`. If there is none, up to a fifth of the
    training tasks are held out.
    """
    subset: NonEmptyStr | None = None
    """The subset to read from a folder or Hub dataset that has several, or the sheet to read from a workbook."""
    encoding: Annotated[str, Field(min_length=1, max_length=32)] | None = None
    """The character encoding of text files, such as cp1250. By default it is detected."""
    prompt_column: NonEmptyStr | None = None
    """The column that holds the prompt, as text or as chat messages. Common column names are recognised automatically.
    """
    answer_column: NonEmptyStr | None = None
    """The column that holds the reference answer. Common column names are recognised automatically."""
    completion_column: NonEmptyStr | None = None
    """For sft, the column that holds the reply to train on, as text or as chat messages. Common column names are
    recognised automatically. A conversation that ends with its reply needs none.
    """
    image_column: NonEmptyStr | None = None
    """The column that holds each row's image or list of images, as bytes, data URLs or paths. Common column names, such
    as `image` and `images`, are recognised automatically.
    """
    ignore_columns: list[NonEmptyStr] | None = Field(None, max_length=64)
    """Columns to leave out of the prompt even though their names suggest that they belong in it, such as `system`,
    `tools` or `images`. Otherwise such a column is added to the prompt, or the job is refused if it cannot be.
    """
    prompt_template: NonEmptyStr | None = None
    """A Jinja template that builds the user's message from the dataset row's columns, as in {{ question }}."""
    system_prompt: NonEmptyStr | None = None
    """A system message for every task that does not have its own."""
    examples: list[ExampleSpec] = Field(default_factory=list, max_length=64)
    """Few-shot examples, which are shown before every prompt."""
    rewards: list[RewardSpec] = Field(default_factory=list, min_length=1, max_length=32, exclude_if=operator.not_)
    """The rewards that score each reply. They are required, except for sft and distill. For sft they score only the
    replies that are sampled to evaluate, for which the job then starts an inference engine.
    """
    tools: list[PythonObject] = Field(default_factory=list, max_length=128)
    """Functions that the model can call, each as module:attribute. The episode ends, and is scored, at the first reply
    without a tool call or after `maxTurns` replies.
    """
    max_turns: int = Field(8, ge=1, le=10_000, json_schema_extra=NO_CRD_DEFAULT)
    """With tools, the maximum number of replies in an episode."""
    sandbox: ImageSandboxSpec | None = None
    """The sandbox in which the `code` reward runs the tests."""

    rules = (
        ValidationRule(
            "sandbox applies only to a dataset with the code reward",
            "!has(self.sandbox) || has(self.rewards) && self.rewards.exists(r, has(r.name) && r.name == 'code')",
            lambda self: self.sandbox is None or self.runs_code,
        ),
        ValidationRule(
            "maxTurns applies only to a dataset with tools",
            "!has(self.maxTurns) || (has(self.tools) && size(self.tools) > 0)",
            lambda self: bool(self.tools) or "max_turns" not in self.model_fields_set,
        ),
    )

    @property
    def needs_answers(self) -> bool:
        return any(reward.needs_answers for reward in self.rewards)

    @property
    def runs_code(self) -> bool:
        return any(reward.name == "code" for reward in self.rewards)

    @property
    def reward_labels(self) -> list[str]:
        """The name of each reward in metrics. A repeated name gets a numeric suffix, as in `math-2`."""
        names = [reward.label or reward.name or reward.function or "" for reward in self.rewards]
        labels = []
        for index, name in enumerate(names):
            occurrence = names[: index + 1].count(name)
            labels.append(name if occurrence == 1 else f"{name}-{occurrence}")
        return labels

    @property
    def success_labels(self) -> list[str]:
        """The labels of the rewards that decide whether an episode is a success.

        These are the rewards with `success: true`, or else the one reward that checks the answer, or else the only one,
        unless that uses a classifier, whose scores have no fixed scale.
        """
        parts = dict(zip(self.reward_labels, self.rewards, strict=True))
        if marked := [label for label, reward in parts.items() if reward.success]:
            return marked
        unmarked = [label for label, reward in parts.items() if reward.success is None]
        checkers = [label for label in unmarked if parts[label].checks_answer]
        if len(checkers) == 1:
            return checkers
        return unmarked if self.success_is_assumed else []

    @property
    def success_is_assumed(self) -> bool:
        """Whether a reward decides success merely because it is the only reward."""
        if len(self.rewards) != 1:
            return False
        [only] = self.rewards
        uses_classifier = only.model is not None and only.name != "judge"
        return only.success is None and not only.checks_answer and not uses_classifier


class TextEnvSpec(StrictModel):
    """A multi-turn environment whose observations and actions are text."""

    id: Literal["sokoban", "frozenlake", "webshop"] | None = None
    """The name of a built-in environment."""
    class_: PythonObject | None = Field(None, alias="class")
    """Your own environment class with `reset` and `step` methods, as module:attribute."""
    openenv: OpenEnvSpec | None = None
    """An OpenEnv server, which runs from its own image in a sandbox."""
    config: Json = Field(default_factory=dict)
    """Keyword arguments for the environment. Relative paths among them are resolved from the manifest's folder. With
    `openenv`, they are arguments for the server's `reset`, and are sent as they are.
    """
    max_turns: int = Field(10, ge=1, le=10_000)
    """The maximum number of replies in an episode."""
    system_prompt: NonEmptyStr | None = None
    """A system message that precedes the first observation."""
    on_error: float | None = None
    """The reward to give if an environment step raises, hangs or crashes, which also ends the episode. If this is not
    set, such an episode is a fault.
    """
    concurrency: int = Field(64, ge=1, le=512)
    """The maximum number of episodes that one rollout worker runs at a time. Each episode has its own process and
    environment instance. With `sandbox` or `openenv`, `spec.sandboxes.max` is the limit instead.
    """
    sandbox: ImageSandboxSpec | None = None
    """Runs your class in a sandbox, which can have its own container image. Every episode gets a fresh one. With
    `openenv`, it holds the settings of the server's sandbox.
    """

    rules = (
        ValidationRule(
            "sandbox applies only to a class of your own, or to openenv",
            "!has(self.sandbox) || !has(self.id)",
            lambda self: self.sandbox is None or self.id is None,
        ),
        ValidationRule(
            "the image of an OpenEnv server is openenv.image, not sandbox.image",
            "!has(self.openenv) || !has(self.sandbox) || !has(self.sandbox.image)",
            lambda self: not (self.openenv and self.sandbox and self.sandbox.image),
        ),
        ValidationRule(
            "a text environment takes exactly one of id, class and openenv",
            "[has(self.id), has(self.class), has(self.openenv)].exists_one(given, given)",
            lambda self: [self.id, self.class_, self.openenv].count(None) == 2,
        ),
    )


class DataPath(NamedTuple):
    """A path from which an environment reads its tasks."""

    field: str
    """The field that holds it, within the environment's spec."""
    path: str
    layout: Literal["files", "folder", "taskFolders"]
    """What the path names: data files (`files`), one folder that is read whole (`folder`), or folders that each hold a
    task (`taskFolders`).
    """
    row_format: DatasetSpec | None = None
    """How to read the files' rows, if those may name images, which then belong to the path too."""


class EnvironmentSpec(StrictModel):
    """A named source of tasks and their rewards."""

    name: MetricName
    """The environment's name in metrics and stored episodes."""
    weight: float = Field(1.0, ge=0)
    """The environment's share of the training tasks, or for Gymnasium of the transitions, relative to the other
    environments' weights. An environment with weight 0 is a benchmark, which is only evaluated.
    """
    evaluation: EnvironmentEvaluationSpec | None = None
    """Evaluation settings for this environment, which override `spec.evaluation`."""
    dataset: DatasetSpec | None = None
    """An environment that reads tasks from files, and scores replies with reward functions."""
    text: TextEnvSpec | None = None
    """A multi-turn environment that takes the model's replies as actions, and computes its own rewards."""
    agent: AgentSpec | None = None
    """An environment whose tasks are solved by running commands in a sandbox, and are scored by tests in a sandbox."""
    episodes: StoredEpisodesSpec | None = None
    """For sft, the successful episodes of another run as conversations to train on, which is rejection sampling."""
    gymnasium: GymnasiumEnvSpec | None = None
    """An environment with the Gymnasium interface. It trains a policy network instead of a language model."""
    pettingzoo: PettingZooEnvSpec | None = None
    """A multi-agent environment with PettingZoo's parallel interface or RLlib's multi-agent interface."""

    rules = (
        ValidationRule(
            "an environment takes exactly one of dataset, text, agent, episodes, gymnasium and pettingzoo",
            "[has(self.dataset), has(self.text), has(self.agent), has(self.episodes), has(self.gymnasium),"
            " has(self.pettingzoo)].exists_one(given, given)",
            lambda self: (
                [self.dataset, self.text, self.agent, self.episodes, self.gymnasium, self.pettingzoo].count(None) == 5
            ),
        ),
        ValidationRule(
            "an environment's evaluation applies only to a language model",
            "!has(self.evaluation) || !(has(self.gymnasium) || has(self.pettingzoo))",
            lambda self: self.evaluation is None or self.gym is None,
        ),
    )

    @property
    def gym(self) -> GymnasiumEnvSpec | None:
        """The Gymnasium or PettingZoo settings, or None if this environment is for a language model."""
        return self.gymnasium or self.pettingzoo

    @property
    def has_rewards(self) -> bool:
        """Whether the environment can score a reply."""
        return bool(self.dataset.rewards) if self.dataset else self.episodes is None

    @property
    def sandbox(self) -> SandboxSpec | None:
        """The settings of this environment's sandboxes, or None if it uses no sandboxes."""
        if self.dataset and self.dataset.runs_code:
            return self.dataset.sandbox or ImageSandboxSpec()
        if self.agent:
            return self.agent.sandbox
        if self.text and self.text.openenv:
            return self.text.sandbox or ImageSandboxSpec()
        return self.text.sandbox if self.text else None

    # With the following properties, the operator, the CLI and the sandboxes need no case for each kind of environment.

    @property
    def data_paths(self) -> list[DataPath]:
        """The paths from which this environment reads its tasks."""
        candidates = []
        if self.dataset:
            candidates = [
                DataPath("dataset.path", self.dataset.path, "files", self.dataset),
                DataPath("dataset.evalPath", self.dataset.eval_path or "", "files", self.dataset),
            ]
        elif self.agent:
            tasks = self.agent.tasks
            candidates = [
                DataPath("agent.tasks.path", tasks.path, "taskFolders"),
                DataPath("agent.tasks.evalPath", tasks.eval_path or "", "taskFolders"),
                DataPath("agent.tasks.tests", tasks.tests or "", "folder"),
            ]
        elif self.text and self.text.openenv and (listed := self.text.openenv.tasks):
            candidates = [
                DataPath("text.openenv.tasks.path", listed.path, "files"),
                DataPath("text.openenv.tasks.evalPath", listed.eval_path or "", "files"),
            ]
        return [candidate for candidate in candidates if candidate.path]

    @property
    def configs(self) -> dict[str, Any]:
        """The `config` values of this environment, each under a suffix of its field path for use in messages."""
        if self.dataset:
            return {".dataset.rewards": [reward.config for reward in self.dataset.rewards]}
        if self.text and not self.text.openenv:  # A server's arguments name files of its image, not of the job.
            return {".text.config": self.text.config}
        return {"": self.gym.config} if self.gym else {}

    @property
    def sandbox_egress(self) -> EgressSpec | None:
        """The network access of an agent environment's sandboxes, or None for other environments, which have none."""
        return self.agent.sandbox.egress if self.agent else None

    @property
    def agent_image(self) -> str | None:
        """The image whose /agent folder is mounted into this environment's sandboxes."""
        return self.agent.image if self.agent else None

    @property
    def has_verifiers(self) -> bool:
        """Whether its tasks bring tests and solutions, which need folders such as /tests in each sandbox."""
        return self.agent is not None


class CodeSpec(StrictModel):
    """The user's Python modules and their dependencies."""

    path: NonEmptyStr | None = None
    """A folder of Python modules. A relative path is resolved from the manifest's folder."""
    config_map: ObjectName | None = None
    """The name of a ConfigMap in the job's namespace whose entries are Python files."""
    requirements: list[Requirement] = Field(default_factory=list, max_length=64)
    """Packages to install for your code only: pip requirements with optional versions, or paths of wheels."""

    rules = (
        ValidationRule(
            "code takes one of path and configMap, or only requirements",
            "has(self.path) ? !has(self.configMap) : has(self.configMap) || has(self.requirements)",
            lambda self: (
                not self.config_map if self.path else bool(self.config_map) or "requirements" in self.model_fields_set
            ),
        ),
    )
