"""Models of an RLJob's `spec`, the part that a user writes.

The docstrings of the fields become the descriptions in the CRD and in docs/reference.md.
"""

from rljob_api.spec.agents import AgentSpec, Sandboxes, SandboxSpec
from rljob_api.spec.algorithm import Algorithm
from rljob_api.spec.entrypoint import Entrypoint
from rljob_api.spec.environments import Code, DatasetSpec, EnvironmentSpec, Example, Reward, TextEnvSpec
from rljob_api.spec.gym import Gymnasium, NetworkSpec, PettingZoo
from rljob_api.spec.job import GymSpec, LanguageSpec, RLJobSpec
from rljob_api.spec.learning import Checkpoint, Evaluation, Lora, Model, Sampling
from rljob_api.spec.origin import From
from rljob_api.spec.pods import Driver, Inference, PodSettings, Resources, Storage, TrainerSpec, Workers

__all__ = [
    "AgentSpec",
    "Algorithm",
    "Checkpoint",
    "Code",
    "DatasetSpec",
    "Driver",
    "Entrypoint",
    "EnvironmentSpec",
    "Evaluation",
    "Example",
    "From",
    "GymSpec",
    "Gymnasium",
    "Inference",
    "LanguageSpec",
    "Lora",
    "Model",
    "NetworkSpec",
    "PettingZoo",
    "PodSettings",
    "RLJobSpec",
    "Resources",
    "Reward",
    "Sampling",
    "SandboxSpec",
    "Sandboxes",
    "Storage",
    "TextEnvSpec",
    "TrainerSpec",
    "Workers",
]
