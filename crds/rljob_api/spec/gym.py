"""Settings for Gymnasium and PettingZoo environments, and for the policy network that acts in them."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Count, Json, NonEmptyStr, PythonObject, StrictModel, ValidationRule

# The step limit of an episode, if neither `maxTurns` nor the environment's registration sets one.
DEFAULT_MAX_TURNS = 10_000


class GymnasiumEnvSpec(StrictModel):
    """An environment with the Gymnasium interface."""

    id: NonEmptyStr | None = None
    """The ID of a registered environment, such as CartPole-v1. With the form module:ID, the module is imported first.
    """
    class_: PythonObject | None = Field(None, alias="class")
    """Your own environment class, or a function that creates an environment, as module:attribute."""
    config: Json = Field(default_factory=dict)
    """Keyword arguments for the environment. An environment written for RLlib receives them as a single dict."""
    max_turns: Count | None = None
    """The number of environment steps after which an episode is truncated. Defaults to the environment's registered
    limit, or else 10,000.
    """
    concurrency: int | None = Field(None, ge=1, le=4096)
    """The number of environment instances in each rollout worker. Defaults to one for every 256 transitions that the
    worker collects in a training step, up to 64.
    """

    rules = (
        ValidationRule(
            "an environment takes exactly one of id and class",
            "has(self.id) != has(self.class)",
            lambda self: (self.id is None) != (self.class_ is None),
        ),
    )


class PettingZooEnvSpec(GymnasiumEnvSpec):
    """A multi-agent environment."""

    id: NonEmptyStr | None = None
    """The name of a module that has a `parallel_env` function, such as pettingzoo.butterfly.pistonball_v6."""
    policies: Literal["shared", "separate"] = "shared"
    """Whether agents with the same observation and action spaces share one network, or each agent has its own."""


class NetworkSpec(StrictModel):
    """The actor-critic network of a Gymnasium job."""

    hidden: list[Annotated[int, Field(ge=1, le=65536)]] = Field(default_factory=lambda: [64, 64], max_length=32)
    """The widths of the hidden layers that follow the feature extractor, in both the policy and the critic. Defaults to
    [64, 64].
    """
    activation: Literal["tanh", "relu"] = "tanh"
    """The activation function after each hidden layer."""
    normalize_observations: bool = True
    """Whether observations other than images are standardised by their running mean and standard deviation."""
    class_: PythonObject | None = Field(None, alias="class")
    """Your own feature extractor, as module:attribute: an nn.Module that maps a batch of observations to features. Its
    constructor receives the observation space.
    """
    config: Json = Field(default_factory=dict)
    """Additional keyword arguments for `class`."""

    rules = (
        ValidationRule(
            "config applies only to a class",
            "!has(self.config) || has(self.class)",
            lambda self: "config" not in self.model_fields_set or self.class_ is not None,
        ),
    )
