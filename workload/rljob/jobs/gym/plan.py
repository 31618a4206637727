"""Finds a job's spaces by trying its environments, and resolves its defaults. The preflight and every attempt do so."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob import machine
from rljob.gym import policy_mapping as rosters
from rljob.gym.policy_mapping import PolicyMapping, PolicySpaces
from rljob.jobs.base import JobInputs, Notice
from rljob.jobs.gym.memory import BatchMemory
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs import input_files
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.usercode.base import UserCodeError
from rljob.usercode.bundle import Bundle
from rljob.usercode.pool import UserCodePool
from rljob_api.base import Json, seconds
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec, GymSpec
from rljob_api.spec.kinds import FOR_LANGUAGE
from rljob_api.status import Resolved, Saved

TRIES, IMPORT_SECONDS = 3, 120


@dataclass(frozen=True)
class GymPlan:
    spec: GymSpec
    resolved: Resolved
    bundle: Bundle
    roster: PolicyMapping
    origin: Checkpoint | None
    input_files: InputFiles

    def record(self, name: str) -> FullRecord:
        evaluation = self.spec.evaluation.but(episodes=self.spec.held_out)
        spec = self.spec.but(
            algorithm=self.spec.algorithm.for_control(self.roster.has_images), evaluation=evaluation
        ).to_json()
        idle = [] if self.spec.network.class_ else ["network.config"]
        for path in (*FOR_LANGUAGE, *idle, "pod", "driver.pod", "trainer.pod", "rollout.pod"):
            *outer, last = path.split(".")
            part = spec
            for each in outer:
                part = part[each]
            part.pop(last, None)
        return FullRecord.of(name, spec, self.resolved, self.input_files)


def read(spec: GymSpec, inputs: JobInputs, expected: Resolved | None, paused: Sequence[str]) -> GymPlan:
    """Plans the job. With what the preflight `expected`, the network is not checked again. See `Resolved.paused`."""
    probes = Probes(spec, inputs.workspace, inputs.bundle, inputs.scratch)
    return asyncio.run(probes.plan(inputs.notice, expected, inputs.origin, paused))


class Probes:
    def __init__(self, spec: GymSpec, workspace: Workspace, bundle: Bundle, scratch: Path) -> None:
        self._spec, self._workspace, self._bundle = spec, workspace, bundle
        self._timeout = seconds(spec.timeouts.call)
        probe = "rljob.gym.probe:Probe"
        self._pool = UserCodePool(probe, probe, {}, bundle.install(scratch), 1, IMPORT_SECONDS)

    async def plan(
        self, notice: Notice, earlier: Resolved | None, origin: Checkpoint | None, paused: Sequence[str]
    ) -> GymPlan:
        spec = self._spec
        files = input_files.of(spec, self._workspace.base, self._workspace.code_folder(spec.code), paused=paused)
        try:
            found = [(each, await self._roles(each, index, notice)) for index, each in enumerate(spec.environments)]
            _check_roster(spec, roster := rosters.assign(found))
            size = BatchMemory.of(spec, roster)
            if not earlier:
                if self._workspace.local:
                    size.require(machine.memory_bytes(), "this machine has", "submit the job to a cluster")
                size.require_in_pod(spec)
            parameters, digest = (earlier.parameters, earlier.model_digest) if earlier else await self._network(roster)
            if not earlier and spec.network.class_ and spec.mode == "train":
                await self._try_export(roster, notice)
        finally:
            self._pool.close()
        if origin and origin.manifest.resolved.model_digest != digest:
            raise Refusal(
                Reason.INVALID_SPEC,
                "The weights in spec.from fit another network, other spaces or other agents. Leave spec.network out, "
                "and keep the spaces.",
            )
        resolved = Resolved(
            parameters=parameters,
            trained_parameters=parameters,
            needs=size.needs(parameters),
            model_digest=digest,
            code_digest=self._bundle.digest,
            requirements=list(self._bundle.pins),
            data_digests=[_digest(sorted({each.model_dump_json() for each in roles.values()})) for _, roles in found],
            paused=list(paused),
            origin=Saved(step=origin.step, uri=origin.manifest.state["uri"]) if origin else None,
        )
        return GymPlan(spec, resolved, self._bundle, roster, origin, files)

    async def _roles(self, environment: EnvironmentSpec, index: int, notice: Notice) -> dict[str, PolicySpaces]:
        """Code that fails now and then is no reason to refuse a job."""
        assert environment.control
        for tried in range(1, TRIES + 1):
            try:
                found = await self._pool.call(
                    "environment", self._timeout, settings=environment.to_json(), variant=tried
                )
                break
            except UserCodeError as error:
                name = environment.control.class_ or environment.control.id
                message = (
                    f"In environment {environment.name}, {name} {self._explained(error)}. (spec.environments[{index}])"
                )
                if tried == TRIES or error.kind in ("Misuse", "NoSuchModule", "Timeout"):
                    raise Refusal(Reason.INVALID_ENVIRONMENT, message) from None
        if tried > 1:
            notice(f"{message} An episode in which this happens is a fault.")
        if found["outside"]:
            notice(f"Environment {environment.name} gives observations outside the bounds of its space.")
        return {agent: PolicySpaces.model_validate(role) for agent, role in found["roles"].items()}

    async def _network(self, roster: PolicyMapping) -> tuple[int, str]:
        network = self._spec.network
        try:
            found: Json = await self._pool.call(
                "network", max(self._timeout, IMPORT_SECONDS), cast=roster.to_json(), settings=network.as_written()
            )
        except UserCodeError as error:
            raise Refusal(
                Reason.INVALID_NETWORK, f"spec.network: {network.class_ or 'it'} {self._explained(error)}."
            ) from None
        return found["parameters"], _digest([found["shapes"], network.activation])

    async def _try_export(self, roster: PolicyMapping, notice: Notice) -> None:
        network = self._spec.network
        try:
            problem = await self._pool.call(
                "tracing", max(self._timeout, IMPORT_SECONDS), cast=roster.to_json(), settings=network.as_written()
            )
        except UserCodeError as error:
            problem = f"it {error}"
        if problem:
            notice(
                f"spec.network: torch.export cannot trace {network.class_}, so the export will have its weights "
                f"and no policy.pt2 ({problem})."
            )

    def _explained(self, error: UserCodeError) -> str:
        return f"{error} {self._workspace.searched(self._spec.code)}" if error.kind == "NoSuchModule" else str(error)


def _check_roster(spec: GymSpec, roster: PolicyMapping) -> None:
    if len(roster.policies) > rosters.MOST_POLICIES:
        message = f"The agents need {len(roster.policies)} policies, and a job has at most {rosters.MOST_POLICIES}."
        raise Refusal(Reason.INVALID_ENVIRONMENT, f"{message} Let them share.")
    first = set(roster.agents[(spec.environments[0]).name].values())
    trained = {name for each in spec.environments if each.weight for name in roster.agents[each.name].values()}
    for each in spec.environments:
        own = set(roster.agents[each.name].values())
        if (each.gymnasium and not own <= first) or (spec.mode == "train" and not own <= trained):
            raise Refusal(
                Reason.INVALID_ENVIRONMENT,
                f"Environment {each.name} has other spaces than the rest, so no one network can act in them all. "
                "Give it a job of its own.",
            )
    environment, _, name = spec.evaluation.metric.rpartition("/")
    among = [each for each in spec.environments if environment in ("", each.name)]
    known = ["reward", *(agent for each in among if each.pettingzoo for agent in roster.agents[each.name])]
    if not among or name not in known:
        choices = ", ".join(known[:20])
        raise Refusal(
            Reason.INVALID_SPEC, f"spec.evaluation.metric: give one of {choices}, perhaps after ENVIRONMENT/."
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
