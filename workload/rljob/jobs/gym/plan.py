"""Plans a Gymnasium job: finds its spaces by probing its environments, and resolves its defaults.

The preflight and every attempt do this.
"""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob import machine
from rljob.gym import policy_mapping
from rljob.gym.policy_mapping import PolicyMapping, PolicySpaces
from rljob.jobs.base import JobInputs, Notice
from rljob.jobs.gym.memory import BatchMemory
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs import input_files
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.usercode.base import UserCodeError
from rljob.usercode.bundle import CodeBundle
from rljob.usercode.pool import UserCodePool
from rljob_api.base import Json, parse_duration
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec, GymSpec
from rljob_api.spec.kinds import LANGUAGE_ONLY_FIELDS
from rljob_api.status import CheckpointRef, Resolved

MAX_PROBE_TRIES = 3
IMPORT_SECONDS = 120
PROBE = "rljob.gym.probe:GymProbe"


@dataclass(frozen=True)
class GymPlan:
    """The `Plan` of a Gymnasium or PettingZoo job."""

    spec: GymSpec
    resolved: Resolved
    bundle: CodeBundle
    policy_mapping: PolicyMapping
    origin: Checkpoint | None
    input_files: InputFiles

    def record(self, name: str) -> FullRecord:
        """Returns the run's record, whose spec has its defaults filled in and omits pod templates and unused fields."""
        evaluation = self.spec.evaluation.updated(episodes=self.spec.evaluation_episodes)
        algorithm = self.spec.algorithm.with_gym_defaults(self.policy_mapping.has_images)
        spec = self.spec.updated(algorithm=algorithm, evaluation=evaluation).to_json()
        unused_fields = [] if self.spec.network.class_ else ["network.config"]
        for path in (*LANGUAGE_ONLY_FIELDS, *unused_fields, "pod", "driver.pod", "trainer.pod", "rollout.pod"):
            *parent_keys, last_key = path.split(".")
            parent = spec
            for key in parent_keys:
                parent = parent[key]
            parent.pop(last_key, None)
        return FullRecord.of(name, spec, self.resolved, self.input_files)


def make_plan(spec: GymSpec, inputs: JobInputs, expected: Resolved | None, paused: Sequence[str]) -> GymPlan:
    """Plans the job.

    An attempt passes what the preflight resolved as `expected`, which skips the checks of the memory and the network.
    For `paused`, see `Resolved.paused`.
    """
    planner = GymPlanner(spec, inputs.workspace, inputs.bundle, inputs.scratch)
    return asyncio.run(planner.plan(inputs.notice, expected, inputs.origin, paused))


class GymPlanner:
    """Makes one `GymPlan`. The user's environments and network are probed in a child process, which can be killed."""

    def __init__(self, spec: GymSpec, workspace: Workspace, bundle: CodeBundle, scratch: Path) -> None:
        self._spec = spec
        self._workspace = workspace
        self._bundle = bundle
        self._timeout = parse_duration(spec.timeouts.call)
        self._pool = UserCodePool(PROBE, PROBE, {}, bundle.install(scratch), 1, IMPORT_SECONDS)

    async def plan(
        self, notice: Notice, expected: Resolved | None, origin: Checkpoint | None, paused: Sequence[str]
    ) -> GymPlan:
        spec = self._spec
        files = input_files.fingerprint(
            spec, self._workspace.base, self._workspace.code_folder(spec.code), paused=paused
        )
        try:
            environment_spaces = [
                (environment, await self._probe_environment(environment, index, notice))
                for index, environment in enumerate(spec.environments)
            ]
            mapping = policy_mapping.assign(environment_spaces)
            _check_policies(spec, mapping)
            _check_metric(spec, mapping)
            memory = BatchMemory.estimate(spec, mapping)
            if expected:
                parameters = expected.parameters
                model_digest = expected.model_digest
            else:
                if self._workspace.local:
                    memory.require_fits(machine.memory_bytes(), "this machine has", "submit the job to a cluster")
                memory.require_fits_in_pod(spec)
                parameters, model_digest = await self._probe_network(mapping)
                if spec.network.class_ and spec.mode == "train":
                    await self._probe_export(mapping, notice)
        finally:
            self._pool.close()
        if origin and origin.manifest.resolved.model_digest != model_digest:
            raise Refusal(
                Reason.INVALID_SPEC,
                "The weights in spec.from fit another network, other spaces or other agents. Leave spec.network out, "
                "and keep the spaces.",
            )
        resolved = Resolved(
            parameters=parameters,
            trained_parameters=parameters,
            needs=memory.needs_by_role(parameters),
            model_digest=model_digest,
            code_digest=self._bundle.digest,
            requirements=list(self._bundle.pins),
            data_digests=[_digest_spaces(spaces_by_agent) for _, spaces_by_agent in environment_spaces],
            paused=list(paused),
            origin=CheckpointRef(step=origin.step, uri=origin.manifest.state["uri"]) if origin else None,
        )
        return GymPlan(spec, resolved, self._bundle, mapping, origin, files)

    async def _probe_environment(
        self, environment: EnvironmentSpec, index: int, notice: Notice
    ) -> dict[str, PolicySpaces]:
        """Takes a few actions in an environment, and returns the spaces of each of its agents.

        It retries after an error, because code that fails only occasionally is no reason to refuse a job. It raises a
        `Refusal` if every try fails, and at once for a timeout, a missing module or a misuse of the interface.
        """
        assert environment.gym
        for try_number in range(1, MAX_PROBE_TRIES + 1):
            try:
                result = await self._pool.call(
                    "environment", self._timeout, settings=environment.to_json(), variant=try_number
                )
                break
            except UserCodeError as error:
                name = environment.gym.class_ or environment.gym.id
                problem = self._describe_error(error)
                message = f"In environment {environment.name}, {name} {problem}. (spec.environments[{index}])"
                if try_number == MAX_PROBE_TRIES or error.kind in ("Misuse", "NoSuchModule", "Timeout"):
                    raise Refusal(Reason.INVALID_ENVIRONMENT, message) from None
        if try_number > 1:
            notice(f"{message} An episode in which this happens is a fault.")
        if result["outside"]:
            notice(f"Environment {environment.name} gives observations outside the bounds of its space.")
        return {agent: PolicySpaces.model_validate(agent_spaces) for agent, agent_spaces in result["roles"].items()}

    async def _probe_network(self, mapping: PolicyMapping) -> tuple[int, str]:
        """Builds and runs the networks once. Returns their number of parameters, and a digest of their architecture."""
        network = self._spec.network
        try:
            result: Json = await self._pool.call(
                "network",
                max(self._timeout, IMPORT_SECONDS),
                mapping=mapping.to_json(),
                settings=network.as_written(),
            )
        except UserCodeError as error:
            raise Refusal(
                Reason.INVALID_NETWORK, f"spec.network: {network.class_ or 'it'} {self._describe_error(error)}."
            ) from None
        return result["parameters"], _digest([result["shapes"], network.activation])

    async def _probe_export(self, mapping: PolicyMapping, notice: Notice) -> None:
        """Warns if torch.export cannot trace the user's network."""
        network = self._spec.network
        try:
            problem = await self._pool.call(
                "tracing",
                max(self._timeout, IMPORT_SECONDS),
                mapping=mapping.to_json(),
                settings=network.as_written(),
            )
        except UserCodeError as error:
            problem = f"it {error}"
        if problem:
            notice(
                f"spec.network: torch.export cannot trace {network.class_}, so the export will have its weights "
                f"and no policy.pt2 ({problem})."
            )

    def _describe_error(self, error: UserCodeError) -> str:
        return (
            f"{error} {self._workspace.describe_search_path(self._spec.code)}"
            if error.kind == "NoSuchModule"
            else str(error)
        )


def _check_policies(spec: GymSpec, mapping: PolicyMapping) -> None:
    """Refuses too many policies, Gymnasium environments with different spaces, and a policy that nothing trains."""
    limit = policy_mapping.MAX_POLICIES
    if len(mapping.policies) > limit:
        raise Refusal(
            Reason.INVALID_ENVIRONMENT,
            f"The agents need {len(mapping.policies)} policies, and a job has at most {limit}. "
            "Let the agents share policies.",
        )
    first_policies = set(mapping.agents[spec.environments[0].name].values())
    trained_policies = {
        policy
        for environment in spec.environments
        if environment.weight
        for policy in mapping.agents[environment.name].values()
    }
    for environment in spec.environments:
        policies = set(mapping.agents[environment.name].values())
        differs_from_first = environment.gymnasium and not policies <= first_policies
        has_untrained_policy = spec.mode == "train" and not policies <= trained_policies
        if differs_from_first or has_untrained_policy:
            raise Refusal(
                Reason.INVALID_ENVIRONMENT,
                f"Environment {environment.name} has other spaces than the rest, so no single network can act in them "
                "all. Give it a job of its own.",
            )


def _check_metric(spec: GymSpec, mapping: PolicyMapping) -> None:
    """Refuses a spec.evaluation.metric that is neither the reward nor the name of a PettingZoo agent."""
    environment_name, _, metric = spec.evaluation.metric.rpartition("/")
    environments = [environment for environment in spec.environments if environment_name in ("", environment.name)]
    valid_metrics = ["reward"]
    for environment in environments:
        if environment.pettingzoo:
            valid_metrics.extend(mapping.agents[environment.name])
    if not environments or metric not in valid_metrics:
        choices = ", ".join(valid_metrics[:20])
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.evaluation.metric: give one of {choices}, perhaps after ENVIRONMENT/."
        )


def _digest_spaces(spaces_by_agent: dict[str, PolicySpaces]) -> str:
    """Returns a digest of an environment's distinct spaces, regardless of which agents have them."""
    return _digest(sorted({agent_spaces.model_dump_json() for agent_spaces in spaces_by_agent.values()}))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
