"""Agents, their tasks, and the sandboxes that they and other untrusted code run in."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import NOT_STORED, Count, Duration, Json, Matching, ObjectName, Rule, Settings, Text
from rljob_api.spec.pods import Resources

Reach = Literal["none", "allowed", "internet"]
Image = Annotated[str, Matching(r"^[A-Za-z0-9][-_.:/@A-Za-z0-9]*$", "the name of an image", 512)]
Range = Annotated[str, Matching(r"^[0-9a-f.:]+/[0-9]{1,3}$", "a range of addresses such as 10.2.0.8/32", 43)]


class Destination(Settings):
    cidr: Range
    """A range of addresses."""
    ports: list[Annotated[int, Field(ge=1, le=65535)]] = Field(default_factory=list, max_length=32)
    """TCP ports there. By default all."""


class Egress(Settings):
    setup: Reach = "none"
    """While the set-up runs. allowed is DNS and the list in allow; internet adds every public address."""
    agent: Reach = "none"
    """While the agent runs. It needs none to call the model."""
    verifier: Reach = "none"
    """While the tests run."""
    allow: list[Destination] = Field(default_factory=list, max_length=32)
    """Further destinations, such as a private mirror."""

    rules = (
        Rule(
            "allowed needs a list in allow, and allow needs a phase with allowed or internet",
            "has(self.allow) && size(self.allow) > 0"
            " ? self.setup != 'none' || self.agent != 'none' || self.verifier != 'none'"
            " : self.setup != 'allowed' && self.agent != 'allowed' && self.verifier != 'allowed'",
            lambda self: bool(self.kinds) if self.allow else "allowed" not in self.kinds,
        ),
    )

    @property
    def kinds(self) -> list[Reach]:
        """Those that let anything out."""
        return sorted({self.setup, self.agent, self.verifier} - {"none"})


class SandboxPod(Settings):
    image_pull_secrets: list[Json] = Field(default_factory=list)
    """As in a pod. Those of spec.pod are added."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """As in a pod."""
    tolerations: list[Json] = Field(default_factory=list)
    """As in a pod."""


class SandboxSpec(Settings):
    resources: Resources = Field(default_factory=Resources)
    """By default a sandbox is limited to what its task asks for, or else to 1 CPU, 2Gi of memory and 10Gi of disk."""
    run_as_user: int = Field(1000, ge=0, le=2**31 - 1)
    """Who runs its commands. 0 is root, which the chart must allow."""
    runtime_class_name: ObjectName | None = None
    """A RuntimeClass, such as one for gVisor or Kata."""
    pod: SandboxPod = Field(default_factory=SandboxPod)
    """Where it runs, and how its images are pulled."""


class ImageSandbox(SandboxSpec):
    image: Image | None = None
    """An image with python3. By default the operator's own, or this machine's files in a local run."""


class AgentSandbox(SandboxSpec):
    egress: Egress = Field(default_factory=Egress)
    """What it may connect to. By default nothing. The chart must allow anything else."""


class AgentTasks(Settings):
    path: Text
    """A Harbor task's folder, a folder of those, or rows as ROLL has them for SWE-bench."""
    eval_path: Text | None = None
    """The held-out tasks. By default some of the training tasks."""
    tests: Text | None = None
    """For rows, a folder in which each task_name has a folder with its tests."""
    image: Image | None = None
    """For tasks that name none. By default the operator's own, or this machine's files in a local run."""


class Setup(Settings):
    command: Text
    """A line for the image's shell. If it fails, the episode is a fault."""
    timeout: Duration = "10m"
    """How long it may take."""


class VerifierSpec(Settings):
    timeout: Duration | None = None
    """How long the tests may take before they count as failed. By default what the task says, or 10m."""
    keep_processes: bool = False
    """Whether what the agent left running, such as a server, lives on while the tests run."""
    separate: bool = False
    """Whether the tests run in a fresh sandbox, which gets only the agent's files."""
    paths: list[Annotated[str, Matching(r"^/.+$", "an absolute path", 1024)]] = Field(
        default_factory=list, max_length=32
    )
    """What a separate verifier gets, beside the task's artifacts. With neither, the working folder."""

    rules = (
        Rule(
            "a separate verifier cannot reach the agent's processes: remove keepProcesses, or separate",
            "!(self.separate && self.keepProcesses)",
            lambda self: not (self.separate and self.keep_processes),
        ),
    )


class AgentSpec(Settings):
    tasks: AgentTasks
    """What the agent is to do, and the tests that score it."""
    command: list[str] = Field(default_factory=list, max_length=256)
    """The agent's command line, in which {prompt} or {promptFile} stands for the task. By default a shell agent."""
    image: Image | None = None
    """An image whose folder /agent every sandbox gets, with /agent/bin on its PATH."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for every command in the sandbox."""
    setup: list[Setup] = Field(default_factory=list, max_length=32)
    """Commands that run before the agent, in order."""
    max_turns: int = Field(50, ge=1, le=10_000)
    """The most calls to the model, in each step of a task."""
    timeout: Duration | None = None
    """How long the agent may work, not counting waits for the model. By default what the task says, or 30m."""
    system_prompt: Text | None = None
    """For the built-in agent, a system message in place of its own."""
    verifier: VerifierSpec = Field(default_factory=VerifierSpec)
    """How the tests are run."""
    sandbox: AgentSandbox = Field(default_factory=AgentSandbox)
    """Its limits and its network."""

    rules = (
        Rule(
            "systemPrompt applies only to the built-in agent: remove it, or command",
            "!has(self.systemPrompt) || !has(self.command) || size(self.command) == 0",
            lambda self: not (self.system_prompt and self.command),
        ),
    )


class Sandboxes(Settings):
    max: Count = Field(64, json_schema_extra=NOT_STORED)
    """The most that the job has at a time, in use or made ahead."""
    check_solutions: Literal["first", "all", "none"] = Field("first", json_schema_extra=NOT_STORED)
    """Whose reference solutions the preflight runs. With none, they are not run when rewards collapse either."""
    allow_unisolated: bool = Field(False, json_schema_extra=NOT_STORED)
    """Go on where the network is not sealed: without enforced NetworkPolicies, or locally with egress or no bwrap."""
    local_images: dict[str, str] = Field(default_factory=dict)
    """For a local run: for each image, or for *, a folder with its unpacked files, or / for this machine's."""
