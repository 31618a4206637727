"""A Harbor task's task.toml, of schema 1.0 to 1.4. A field that is not here is refused, by name."""

import tomllib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rljob.envs.agent.task import BadTask
from rljob_api.spec.agents import Image

Network = Literal["public", "no-network"]
Nothing = Annotated[list[Any], Field(max_length=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Healthcheck(Section):
    command: str
    interval_sec: float = Field(5, ge=0)
    timeout_sec: float = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class HarborEnvironment(Section):
    docker_image: Image | None = None
    cpus: float | None = Field(None, gt=0)
    memory_mb: int | None = Field(None, gt=0)
    storage_mb: int | None = Field(None, gt=0)
    memory: str | None = Field(None, pattern=r"^[0-9]+(\.[0-9]+)?[GMKgmk]$")
    storage: str | None = Field(None, pattern=r"^[0-9]+(\.[0-9]+)?[GMKgmk]$")
    workdir: str | None = Field(None, pattern="^/")
    env: dict[str, str] = {}
    network_mode: Network | None = None
    allow_internet: bool = True
    healthcheck: Healthcheck | None = None
    build_timeout_sec: float | None = None
    os: Literal["linux"] = "linux"
    gpus: Literal[0] = 0
    gpu_types: Nothing = []
    mcp_servers: Nothing = []
    allowed_hosts: Nothing = []


class HarborAgent(Section):
    timeout_sec: float | None = None
    user: str | int | None = None
    network_mode: Network | None = None
    allowed_hosts: Nothing = []


class HarborVerifier(HarborAgent):
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: HarborEnvironment | None = None
    collect: Nothing = []


class Artifact(Section):
    source: str
    destination: str | None = None
    exclude: Nothing = []
    service: Literal["main"] = "main"


class HarborStep(Section):
    name: str = Field(pattern=r"^[^/.][^/]*$")
    agent: HarborAgent = HarborAgent()
    verifier: HarborVerifier = HarborVerifier()
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: list[str | Artifact] = []


class Solution(Section):
    env: dict[str, str] = {}


class HarborConfig(Section):
    schema_version: Literal["1.0", "1.1", "1.2", "1.3", "1.4"] = "1.4"
    version: str | None = None
    task: dict[str, Any] = {}
    source: str | None = None
    metadata: dict[str, Any] = {}
    environment: HarborEnvironment = HarborEnvironment()
    agent: HarborAgent = HarborAgent()
    verifier: HarborVerifier = HarborVerifier()
    solution: Solution = Solution()
    steps: list[HarborStep] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    artifacts: list[str | Artifact] = []


def read(text: str) -> HarborConfig:
    try:
        return HarborConfig.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise BadTask(f"has a task.toml that is not TOML: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] in ("extra_forbidden", "literal_error", "too_long"):
            raise BadTask(f"has {name} = {problem['input']!r:.60} in task.toml, which is not supported") from None
        raise BadTask(f"has a mistake in task.toml, at {name}: {problem['msg']}") from None
