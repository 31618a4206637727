"""Where tasks come from, and how replies are scored."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Duration, Matching, ObjectName, Rule, Settings, Text

PythonObject = Annotated[
    str, Matching(r"^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$", "of the form module:attribute", 253)
]
EnvironmentName = Annotated[str, Matching(r"^[A-Za-z0-9][-_.A-Za-z0-9]*$", "a name of letters, digits, -, _ and .", 63)]


class Reward(Settings):
    name: Literal["math"] | None = None
    """A built-in reward. `math` gives 1 if the reply's final answer equals the task's, else 0."""
    function: PythonObject | None = None
    """Your own function, as module:attribute."""
    weight: float = 1.0
    """An episode's reward is the sum of its parts, each times its weight."""
    timeout: Duration = "2m"
    """How long one call may take before its process is killed."""
    on_error: float | None = None
    """The score to give if the function raises or times out. Without it, the episode is a fault and is left out."""

    rules = (
        Rule(
            "a reward takes exactly one of name and function",
            "has(self.name) != has(self.function)",
            lambda self: (self.name is None) != (self.function is None),
        ),
    )

    @property
    def label(self) -> str:
        return self.name or self.function or ""


class Example(Settings):
    prompt: Text
    """What the user says."""
    reply: Text
    """What the model should answer."""


class Dataset(Settings):
    path: Text
    """The training tasks: a data file, or builtin://larger. A relative path starts at the manifest's folder."""
    eval_path: Text | None = None
    """The held-out tasks. Without it, some of the training tasks are held out."""
    prompt_column: Text | None = None
    """The column with the prompt, as text or as chat messages. Usual names are recognised without it."""
    answer_column: Text | None = None
    """The column with the reference answer. Usual names are recognised without it."""
    system_prompt: Text | None = None
    """A system message for every task that has none of its own."""
    examples: list[Example] = Field(default_factory=list, max_length=64)
    """Exchanges shown before every prompt."""
    rewards: list[Reward] = Field(min_length=1, max_length=32)
    """How a reply is scored."""

    @property
    def needs_answers(self) -> bool:
        return any(reward.name for reward in self.rewards)


class Environment(Settings):
    name: EnvironmentName
    """Names this environment in metrics and episodes."""
    weight: float = Field(1.0, ge=0)
    """Its share of the training tasks, against the other environments' weights. 0 is for evaluation only."""
    dataset: Dataset
    """Single-turn tasks from a file: a prompt, a reply and a reward."""


class Code(Settings):
    path: Text | None = None
    """A folder of Python modules. A relative path starts at the manifest's folder."""
    config_map: ObjectName | None = None
    """A ConfigMap in the job's namespace whose keys are Python files."""

    rules = (
        Rule(
            "code takes exactly one of path and configMap",
            "has(self.path) != has(self.configMap)",
            lambda self: (self.path is None) != (self.config_map is None),
        ),
    )
