"""An RLJob's `spec`: what a user writes."""

from rljob_api.spec.agents import Agent, Sandbox, Sandboxes
from rljob_api.spec.algorithm import Algorithm
from rljob_api.spec.control import Gymnasium, Network, PettingZoo
from rljob_api.spec.entrypoint import Entrypoint
from rljob_api.spec.environments import Code, Dataset, Environment, Example, Reward, TextEnv
from rljob_api.spec.job import ControlSpec, LanguageSpec, RLJobSpec
from rljob_api.spec.learning import Checkpoint, Evaluation, Lora, Model, Sampling
from rljob_api.spec.origin import From
from rljob_api.spec.pods import Driver, Inference, Pod, Resources, Storage, Trainer, Workers

__all__ = [
    "Agent",
    "Algorithm",
    "Checkpoint",
    "Code",
    "ControlSpec",
    "Dataset",
    "Driver",
    "Entrypoint",
    "Environment",
    "Evaluation",
    "Example",
    "From",
    "Gymnasium",
    "Inference",
    "LanguageSpec",
    "Lora",
    "Model",
    "Network",
    "PettingZoo",
    "Pod",
    "RLJobSpec",
    "Resources",
    "Reward",
    "Sampling",
    "Sandbox",
    "Sandboxes",
    "Storage",
    "TextEnv",
    "Trainer",
    "Workers",
]
