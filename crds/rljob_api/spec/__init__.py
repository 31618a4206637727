"""Models of an RLJob's `spec`, the part that a user writes.

The docstrings of the fields become the descriptions in the CRD and in docs/reference.md.
"""

from rljob_api.spec.agents import AgentSpec
from rljob_api.spec.algorithm import AlgorithmSpec
from rljob_api.spec.entrypoint import EntrypointSpec
from rljob_api.spec.environments import CodeSpec, DatasetSpec, EnvironmentSpec, ExampleSpec, RewardSpec, TextEnvSpec
from rljob_api.spec.episodes import StoredEpisodesSpec
from rljob_api.spec.gym import GymnasiumEnvSpec, NetworkSpec, PettingZooEnvSpec
from rljob_api.spec.job import GymSpec, LanguageSpec, RLJobSpec
from rljob_api.spec.learning import CheckpointSpec, EvaluationSpec, LoraSpec, ModelSpec, SamplingSpec
from rljob_api.spec.model_cache import ModelCacheSpec
from rljob_api.spec.origin import FromSpec
from rljob_api.spec.pods import (
    InferenceSpec,
    PodSettings,
    ResourcesSpec,
    RoleSpec,
    StorageSpec,
    TrainerSpec,
    WorkersSpec,
)
from rljob_api.spec.sandboxes import SandboxesSpec, SandboxSpec

__all__ = [
    "AgentSpec",
    "AlgorithmSpec",
    "CheckpointSpec",
    "CodeSpec",
    "DatasetSpec",
    "EntrypointSpec",
    "EnvironmentSpec",
    "EvaluationSpec",
    "ExampleSpec",
    "FromSpec",
    "GymSpec",
    "GymnasiumEnvSpec",
    "InferenceSpec",
    "LanguageSpec",
    "LoraSpec",
    "ModelCacheSpec",
    "ModelSpec",
    "NetworkSpec",
    "PettingZooEnvSpec",
    "PodSettings",
    "RLJobSpec",
    "ResourcesSpec",
    "RewardSpec",
    "RoleSpec",
    "SamplingSpec",
    "SandboxSpec",
    "SandboxesSpec",
    "StorageSpec",
    "StoredEpisodesSpec",
    "TextEnvSpec",
    "TrainerSpec",
    "WorkersSpec",
]
