"""A program of the user's own in place of the trainer, and the fields that it leaves without a meaning."""

from collections.abc import Iterator

from pydantic import Field

from rljob_api.base import Rule, Settings
from rljob_api.spec import kinds
from rljob_api.spec.agents import AgentSandbox, AgentSpec, AgentTasks
from rljob_api.spec.environments import EnvironmentSpec

NAME = "entrypoint"
FOR_OUR_TRAINER = (
    *("from", "model", "network", "environments", "algorithm", "sampling", "evaluation"),
    *(f"trainer.{name}" for name in ("deepspeed", "microBatchTokens", "gradientCheckpointing")),
    *(f"inference.{name}" for name in ("engine", "colocate", "gpuMemoryUtilization", "engineArgs")),
)


class Entrypoint(Settings):
    command: list[str] = Field(min_length=1, max_length=1024)
    """A program and its arguments, without a shell. It starts in the code's folder, and ray.init() connects it."""
    mount_storage: bool = False
    """Whether the workers mount the job's claim too. Across nodes, that claim must be ReadWriteMany."""
    sandbox: AgentSandbox | None = None
    """Lets the program ask for sandboxes, with these settings."""

    @property
    def environment(self) -> EnvironmentSpec:
        """To whatever makes sandboxes, the program is an agent's environment that brings its own tasks."""
        return EnvironmentSpec(
            name=NAME, agent=AgentSpec(tasks=AgentTasks(path=NAME), sandbox=self.sandbox or AgentSandbox())
        )


def rules() -> Iterator[Rule]:
    yield Rule(
        "an entrypoint decides for itself what it does: remove mode",
        "!has(self.entrypoint) || self.mode == 'train'",
        lambda self: not self.entrypoint or self.mode == "train",
    )
    yield Rule(
        "inference.tensorParallel applies only to a job without an entrypoint",
        "!has(self.entrypoint) || !has(self.inference) || self.inference.tensorParallel == 1",
        lambda self: not self.entrypoint or self.inference.tensor_parallel == 1,
    )
    for path in FOR_OUR_TRAINER:
        yield kinds.barred(path, "has(self.entrypoint)", "entrypoint", "a job without an entrypoint")
