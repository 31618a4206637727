"""Where tasks come from, and how replies are scored."""

import re
from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import NOT_STORED, Duration, Json, Matching, ObjectName, PythonObject, Rule, Settings, Text
from rljob_api.spec.agents import AgentSpec, ImageSandbox, SandboxSpec
from rljob_api.spec.gym import Gymnasium, PettingZoo
from rljob_api.spec.learning import EnvironmentEvaluation

MetricName = Annotated[str, Matching(r"^[A-Za-z0-9][-_.A-Za-z0-9]*$", "a name of letters, digits, -, _ and .", 63)]
Requirement = Annotated[
    str, Matching(r"^[^-@:\s][^@:\n]*$", "a package's name, with versions if you like, or the path of a wheel", 253)
]


class Reward(Settings):
    name: Literal["math", "exact", "regex", "choice", "judge", "code"] | None = None
    """A built-in reward. code runs the row's unit tests in a sandbox."""
    function: PythonObject | None = None
    """Your own function, as module:attribute."""
    label: MetricName | None = None
    """This part's name in metrics and episodes. By default its name or function."""
    success: bool | None = None
    """Whether 1 or more from this part is a success, for pass@k. By default the one that checks the answer decides."""
    weight: float = 1.0
    """An episode's reward is the sum of its parts, each times its weight."""
    config: Json = Field(default_factory=dict)
    """Further keyword arguments for the function, such as the judge's url."""
    batch: bool = False
    """Whether the function has TRL's signature, and scores a whole group in one call."""
    timeout: Duration | None = None
    """How long one call may take before its process is killed. By default timeouts.call; 10s for code."""
    on_error: float | None = None
    """The score to give if the function raises or times out. Without it, the episode is a fault."""

    rules = (
        Rule(
            "a reward takes exactly one of name and function",
            "has(self.name) != has(self.function)",
            lambda self: (self.name is None) != (self.function is None),
        ),
        Rule(
            "onError does not apply to the code reward: code that fails scores 0, and a lost sandbox is a fault",
            "!has(self.onError) || !has(self.name) || self.name != 'code'",
            lambda self: self.on_error is None or self.name != "code",
        ),
        Rule(
            "batch applies only to a function of your own",
            "!self.batch || has(self.function)",
            lambda self: not self.batch or self.function is not None,
        ),
    )

    @property
    def needs_answers(self) -> bool:
        if self.name == "regex" and "pattern" in self.config:
            return bool(re.search(r"(?<!\\)\((?!\?)|\(\?P<", str(self.config["pattern"])))
        return self.name not in (None, "judge", "code")

    @property
    def checks_answer(self) -> bool:
        """Whether it is a built-in reward that tells a right reply from a wrong one."""
        return self.needs_answers or self.name == "code"


class Example(Settings):
    prompt: Text
    """What the user says."""
    reply: Text
    """What the model should answer."""


class DatasetSpec(Settings):
    path: Text
    """The training tasks: a file, a folder or a glob, here or at an address such as hf:// or s3://."""
    eval_path: Text | None = None
    """The held-out tasks. By default the validation or test split of a folder, or else some of the training tasks."""
    subset: Text | None = None
    """Which subset to take from a folder or a hub data set that has several, or which sheet of a workbook."""
    encoding: Annotated[str, Field(min_length=1, max_length=32)] | None = None
    """The encoding of text files, such as cp1250. By default it is detected."""
    prompt_column: Text | None = None
    """The column with the prompt, as text or as chat messages. Usual names are recognised without it."""
    answer_column: Text | None = None
    """The column with the reference answer. Usual names are recognised without it."""
    ignore_columns: list[Text] | None = Field(None, max_length=64)
    """Columns that the model is not to see, though their names suggest it, such as system, tools or images."""
    prompt_template: Text | None = None
    """A Jinja template that makes the user's message from the row's columns, as in {{ question }}."""
    system_prompt: Text | None = None
    """A system message for every task that has none of its own."""
    examples: list[Example] = Field(default_factory=list, max_length=64)
    """Exchanges shown before every prompt."""
    rewards: list[Reward] = Field(min_length=1, max_length=32)
    """How a reply is scored."""
    tools: list[PythonObject] = Field(default_factory=list, max_length=128)
    """Functions that the model may call, each as module:attribute. The first reply that calls none is scored."""
    max_turns: int = Field(8, ge=1, le=10_000, json_schema_extra=NOT_STORED)
    """With tools, the most replies in an episode."""
    sandbox: ImageSandbox | None = None
    """Where the code reward runs the tests."""

    rules = (
        Rule(
            "sandbox applies only to a data set with the code reward",
            "!has(self.sandbox) || self.rewards.exists(r, has(r.name) && r.name == 'code')",
            lambda self: self.sandbox is None or self.runs_code,
        ),
        Rule(
            "maxTurns applies only to a data set with tools",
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
        """What each reward is called in metrics. A second of the same name gets a number."""
        names = [reward.label or reward.name or reward.function or "" for reward in self.rewards]
        return [f"{name}-{names[: n + 1].count(name)}" if name in names[:n] else name for n, name in enumerate(names)]

    @property
    def success_labels(self) -> list[str]:
        """The rewards that decide success: those marked so, else the one that checks the answer, else the only one."""
        parts = dict(zip(self.reward_labels, self.rewards, strict=True))
        if marked := [label for label, reward in parts.items() if reward.success]:
            return marked
        unmarked = [label for label, reward in parts.items() if reward.success is None]
        checkers = [label for label in unmarked if parts[label].checks_answer]
        if len(checkers) == 1:
            return checkers
        return unmarked if len(parts) == 1 else []

    @property
    def success_is_assumed(self) -> bool:
        """Whether a reward decides success for no better reason than that it is the only one."""
        first = self.rewards[0]
        return len(self.rewards) == 1 and first.success is None and not first.checks_answer


class TextEnvSpec(Settings):
    id: Literal["sokoban", "frozenlake", "webshop"] | None = None
    """A built-in environment."""
    class_: PythonObject | None = Field(None, alias="class")
    """Your own class with reset and step, as module:attribute."""
    config: Json = Field(default_factory=dict)
    """Keyword arguments for it. A relative path among them starts at the manifest's folder."""
    max_turns: int = Field(10, ge=1, le=10_000)
    """The most replies in an episode."""
    system_prompt: Text | None = None
    """A system message before the first observation."""
    on_error: float | None = None
    """The reward of a step that raises, hangs or crashes, which then ends the episode. Without it, that is a fault."""
    concurrency: int = Field(64, ge=1, le=512)
    """The most episodes that a rollout worker plays at a time. Each has a process and an instance to itself."""
    sandbox: ImageSandbox | None = None
    """Runs your class in an image of its own, with a fresh sandbox for every episode."""

    rules = (
        Rule(
            "sandbox applies only to a class of your own",
            "!has(self.sandbox) || has(self.class)",
            lambda self: self.sandbox is None or self.class_ is not None,
        ),
        Rule(
            "a text environment takes exactly one of id and class",
            "has(self.id) != has(self.class)",
            lambda self: (self.id is None) != (self.class_ is None),
        ),
    )


class EnvironmentSpec(Settings):
    name: MetricName
    """Names this environment in metrics and episodes."""
    weight: float = Field(1.0, ge=0)
    """Its share of the training tasks, against the other environments' weights. 0 makes it a benchmark."""
    evaluation: EnvironmentEvaluation | None = None
    """How this environment is evaluated, where that differs from spec.evaluation."""
    dataset: DatasetSpec | None = None
    """Tasks from files, and rewards for the replies."""
    text: TextEnvSpec | None = None
    """An environment that takes replies as actions over several turns, and gives its own rewards."""
    agent: AgentSpec | None = None
    """Tasks that are solved by commands in a sandbox, and scored by tests there."""
    gymnasium: Gymnasium | None = None
    """An environment with Gymnasium's interface, for a network in place of a language model."""
    pettingzoo: PettingZoo | None = None
    """One with several agents: PettingZoo's parallel interface, or RLlib's."""

    rules = (
        Rule(
            "an environment takes exactly one of dataset, text, agent, gymnasium and pettingzoo",
            "[has(self.dataset), has(self.text), has(self.agent), has(self.gymnasium), has(self.pettingzoo)]"
            ".exists_one(given, given)",
            lambda self: [self.dataset, self.text, self.agent, self.gymnasium, self.pettingzoo].count(None) == 4,
        ),
        Rule(
            "an environment's evaluation applies only to a language model",
            "!has(self.evaluation) || !(has(self.gymnasium) || has(self.pettingzoo))",
            lambda self: self.evaluation is None or self.control is None,
        ),
    )

    @property
    def control(self) -> Gymnasium | None:
        return self.gymnasium or self.pettingzoo

    @property
    def sandbox(self) -> SandboxSpec | None:
        """Its settings, if it uses any."""
        if self.dataset and self.dataset.runs_code:
            return self.dataset.sandbox or ImageSandbox()
        return self.agent.sandbox if self.agent else self.text.sandbox if self.text else None


class Code(Settings):
    path: Text | None = None
    """A folder of Python modules. A relative path starts at the manifest's folder."""
    config_map: ObjectName | None = None
    """A ConfigMap in the job's namespace whose keys are Python files."""
    requirements: list[Requirement] = Field(default_factory=list, max_length=64)
    """Packages for your code alone: names with versions as for pip, or paths of wheels."""

    rules = (
        Rule(
            "code takes one of path and configMap, or only requirements",
            "has(self.path) ? !has(self.configMap) : has(self.configMap) || has(self.requirements)",
            lambda self: (
                not self.config_map if self.path else bool(self.config_map) or "requirements" in self.model_fields_set
            ),
        ),
    )
