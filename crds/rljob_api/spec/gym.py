"""Gymnasium and PettingZoo environments, and the network that acts in them."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Count, Json, PythonObject, Rule, Settings, Text

MOST_TURNS = 10_000


class Gymnasium(Settings):
    id: Text | None = None
    """A registered environment, such as CartPole-v1. With module: in front, that module is imported first."""
    class_: PythonObject | None = Field(None, alias="class")
    """Your own class, or a function that makes one, as module:attribute."""
    config: Json = Field(default_factory=dict)
    """Keyword arguments for it, or the one dict that an environment for RLlib takes."""
    max_turns: Count | None = None
    """An episode is cut off after this many steps. By default at its registered limit, or else after 10,000."""
    concurrency: int | None = Field(None, ge=1, le=4096)
    """Instances in each rollout worker. By default one for every 256 transitions that it plays in a step, up to 64."""

    rules = (
        Rule(
            "an environment takes exactly one of id and class",
            "has(self.id) != has(self.class)",
            lambda self: (self.id is None) != (self.class_ is None),
        ),
    )


class PettingZoo(Gymnasium):
    id: Text | None = None
    """A module that has parallel_env, such as pettingzoo.butterfly.pistonball_v6."""
    policies: Literal["shared", "separate"] = "shared"
    """Whether agents with the same spaces share a network, or each has its own."""


class NetworkSpec(Settings):
    hidden: list[Annotated[int, Field(ge=1, le=65536)]] = Field(default_factory=lambda: [64, 64], max_length=32)
    """The widths of the layers after the features, in the policy and in the critic. By default [64, 64]."""
    activation: Literal["tanh", "relu"] = "tanh"
    """What follows each of those layers."""
    normalize_observations: bool = True
    """Whether numbers other than images are standardised by their running mean and deviation."""
    class_: PythonObject | None = Field(None, alias="class")
    """Your own nn.Module from a batch of observations to features, as module:attribute. It is given their space."""
    config: Json = Field(default_factory=dict)
    """Further keyword arguments for the class."""

    rules = (
        Rule(
            "config applies only to a class",
            "!has(self.config) || has(self.class)",
            lambda self: "config" not in self.model_fields_set or self.class_ is not None,
        ),
    )
