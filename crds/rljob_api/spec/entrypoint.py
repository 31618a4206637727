"""Settings for an entrypoint, the user's own program that replaces the built-in trainer."""

from collections.abc import Iterator

from pydantic import Field

from rljob_api.base import StrictModel, ValidationRule
from rljob_api.spec import kinds
from rljob_api.spec.agents import AgentSpec, AgentTasksSpec
from rljob_api.spec.environments import EnvironmentSpec
from rljob_api.spec.sandboxes import AgentSandboxSpec

# The name of the placeholder environment to which an entrypoint's sandboxes belong.
ENTRYPOINT_ENVIRONMENT = "entrypoint"
# Fields that only the built-in training loop reads.
BUILTIN_TRAINER_FIELDS = (
    "from",
    "model",
    "modelCache",
    "teacher",
    "rewardModels",
    "network",
    "environments",
    "algorithm",
    "sampling",
    "evaluation",
    "trainer.deepspeed",
    "trainer.microBatchTokens",
    "trainer.gradientCheckpointing",
    "trainer.routingReplay",
    "trainer.sequenceParallel",
    "trainer.mountStorage",
    "trainer.expertParallel",
    "inference.engine",
    "inference.colocate",
    "inference.gpuMemoryUtilization",
    "inference.engineArgs",
)


class EntrypointSpec(StrictModel):
    """A Ray program that the job runs instead of the built-in training loop."""

    command: list[str] = Field(min_length=1, max_length=1024)
    """The program and its arguments, run without a shell in the driver's pod. It starts in the folder of `spec.code` if
    there is one, and ray.init() connects it to the job's Ray cluster.
    """
    mount_storage: bool = False
    """Whether the worker pods also mount the job's PersistentVolumeClaim. If they run on several nodes, the claim must
    be ReadWriteMany.
    """
    sandbox: AgentSandboxSpec | None = None
    """Allows the entrypoint to request sandboxes, which get these settings."""

    @property
    def environment(self) -> EnvironmentSpec:
        """A placeholder agent environment, so that the code that creates sandboxes needs no case for entrypoints."""
        return EnvironmentSpec(
            name=ENTRYPOINT_ENVIRONMENT,
            agent=AgentSpec(
                tasks=AgentTasksSpec(path=ENTRYPOINT_ENVIRONMENT), sandbox=self.sandbox or AgentSandboxSpec()
            ),
        )


def rules() -> Iterator[ValidationRule]:
    """Yields the rules that reject fields which have no meaning with an entrypoint."""
    yield ValidationRule(
        "mode applies only to a job without an entrypoint: remove mode",
        "!has(self.entrypoint) || self.mode == 'train'",
        lambda self: not self.entrypoint or self.mode == "train",
    )
    yield ValidationRule(
        "inference.tensorParallel applies only to a job without an entrypoint",
        "!has(self.entrypoint) || !has(self.inference) || self.inference.tensorParallel == 1",
        lambda self: not self.entrypoint or self.inference.tensor_parallel == 1,
    )
    for path in BUILTIN_TRAINER_FIELDS:
        yield kinds.forbid_field(
            path, "has(self.entrypoint)", lambda spec: bool(spec.entrypoint), "a job without an entrypoint"
        )
