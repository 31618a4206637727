"""Does a step's batch fit? The learner holds every observation once, as the environment gave it."""

import math
from dataclasses import dataclass

from rljob_api.reasons import Reason

from rljob.gym import spaces
from rljob.gym.policy_mapping import PolicyMapping
from rljob_api.errors import Refusal
from rljob_api.quantities import amount
from rljob_api.spec import GymSpec
from rljob_api.status import Need

MIB, GIB = 2**20, 2**30
PROCESS_BYTES, ROW_BYTES = GIB, 256
# Weights, gradients, Adam's moments, and copies for sending and saving.
PARAMETER_BYTES = 40
# Past this, the job must say that such a node exists.
USUAL_NODE_BYTES = 64 * GIB


@dataclass(frozen=True)
class BatchMemory:
    transitions: int
    transition_bytes: int
    """With all of its agents."""

    @classmethod
    def of(cls, spec: GymSpec, roster: PolicyMapping) -> "BatchMemory":
        row = {
            name: ROW_BYTES + spaces.size_in_bytes(spaces.from_json(each.observations))
            for name, each in roster.policies.items()
        }
        largest = max(sum(row[name] for name in own.values()) for own in roster.agents.values())
        return cls((spec.algorithm.for_control(False).transitions_per_step or 0) * (spec.mode == "train"), largest)

    @property
    def batch_bytes(self) -> int:
        return self.transitions * self.transition_bytes

    def require(self, memory: float, whose: str, otherwise: str) -> None:
        if self.batch_bytes + PROCESS_BYTES <= memory:
            return
        fitting = (0.8 * memory - PROCESS_BYTES) / self.transition_bytes
        fix = f"Set spec.algorithm.transitionsPerStep to {2 ** int(math.log2(fitting))}, or " if fitting >= 2 else ""
        raise Refusal(
            Reason.DOES_NOT_FIT,
            f"The learner needs {(self.batch_bytes + PROCESS_BYTES) / GIB:.1f} GiB for a step of {self.transitions:,} "
            f"transitions, and {whose} {memory / GIB:.1f} GiB. {fix + otherwise if fix else otherwise.capitalize()}.",
        )

    def require_in_pod(self, spec: GymSpec) -> None:
        limits, requests = spec.trainer.resources.limits, spec.trainer.resources.requests
        if "memory" in limits:
            self.require(amount(limits["memory"]), "spec.trainer.resources.limits.memory is", "raise that limit")
        else:
            most = max(USUAL_NODE_BYTES, amount(requests.get("memory", 0)))
            self.require(most, "it may have", "ask for more in spec.trainer.resources.requests.memory")

    def needs(self, parameters: int) -> dict[str, Need]:
        learner = PROCESS_BYTES + 1.2 * self.batch_bytes + PARAMETER_BYTES * parameters
        # A runner, and perhaps the evaluator.
        runner = 1.5 * PROCESS_BYTES + 24 * parameters + 64 * self.transition_bytes
        return {
            role: Need(memory_mib=math.ceil(size / MIB)) for role, size in (("trainer", learner), ("rollout", runner))
        }
