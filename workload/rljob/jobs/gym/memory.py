"""Estimates the memory that a Gymnasium job needs, and refuses a batch that does not fit."""

import math
from dataclasses import dataclass

from rljob.gym import spaces
from rljob.gym.policy_mapping import PolicyMapping
from rljob_api.errors import Refusal
from rljob_api.quantities import parse_quantity
from rljob_api.reasons import Reason
from rljob_api.spec import GymSpec
from rljob_api.status import ResourceEstimate

MIB = 2**20
GIB = 2**30
PROCESS_BYTES = GIB
# What one agent's transition takes besides its observation.
TRANSITION_OVERHEAD_BYTES = 256
# For each parameter: its weight, its gradient, Adam's moments, and copies for sending and saving.
PARAMETER_BYTES = 40
# A job that needs more memory than this is refused unless spec.trainer.resources asks for it, by which the user
# confirms that the cluster has such a node.
TYPICAL_NODE_BYTES = 64 * GIB


@dataclass(frozen=True)
class BatchMemory:
    """The size of a step's batch. The learner holds every observation once, as the environment returned it."""

    transitions: int
    transition_bytes: int
    """The size of one transition with all of its agents, in the environment where that is largest."""

    @classmethod
    def estimate(cls, spec: GymSpec, mapping: PolicyMapping) -> "BatchMemory":
        bytes_by_policy = {
            name: TRANSITION_OVERHEAD_BYTES + spaces.size_in_bytes(spaces.from_json(policy_spaces.observations))
            for name, policy_spaces in mapping.policies.items()
        }
        transition_bytes = max(
            sum(bytes_by_policy[policy] for policy in policy_by_agent.values())
            for policy_by_agent in mapping.agents.values()
        )
        transitions = spec.algorithm.with_gym_defaults(images=False).transitions_per_step or 0
        return cls(transitions if spec.mode == "train" else 0, transition_bytes)

    @property
    def batch_bytes(self) -> int:
        return self.transitions * self.transition_bytes

    def require_fits(self, available_bytes: float, limit_phrase: str, alternative: str) -> None:
        """Refuses a batch that does not fit into `available_bytes`.

        In the message, `limit_phrase` precedes that amount, as in "this machine has", and `alternative` is the fix
        other than a smaller batch.
        """
        needed_bytes = self.batch_bytes + PROCESS_BYTES
        if needed_bytes <= available_bytes:
            return
        max_transitions = (0.8 * available_bytes - PROCESS_BYTES) / self.transition_bytes
        if max_transitions >= 2:
            fix = f"Set spec.algorithm.transitionsPerStep to {2 ** int(math.log2(max_transitions))}, or {alternative}"
        else:
            fix = alternative.capitalize()
        raise Refusal(
            Reason.DOES_NOT_FIT,
            f"The learner needs {needed_bytes / GIB:.1f} GiB for a step of {self.transitions:,} "
            f"transitions, and {limit_phrase} {available_bytes / GIB:.1f} GiB. {fix}.",
        )

    def require_fits_in_pod(self, spec: GymSpec) -> None:
        """Refuses a batch that exceeds the trainer's memory limit.

        Without a limit, the bound is the trainer's memory request or `TYPICAL_NODE_BYTES`, whichever is larger.
        """
        limits = spec.trainer.resources.limits
        requests = spec.trainer.resources.requests
        if "memory" in limits:
            self.require_fits(
                parse_quantity(limits["memory"]), "spec.trainer.resources.limits.memory is", "raise that limit"
            )
        else:
            max_bytes = max(TYPICAL_NODE_BYTES, parse_quantity(requests.get("memory", 0)))
            self.require_fits(max_bytes, "it may have", "ask for more in spec.trainer.resources.requests.memory")

    def needs_by_role(self, parameters: int) -> dict[str, ResourceEstimate]:
        """Returns the memory that a trainer pod and a rollout pod need, for networks with this many parameters."""
        trainer_bytes = PROCESS_BYTES + 1.2 * self.batch_bytes + PARAMETER_BYTES * parameters
        # A rollout pod holds a runner, and perhaps the evaluator too.
        rollout_bytes = 1.5 * PROCESS_BYTES + 24 * parameters + 64 * self.transition_bytes
        return {
            "trainer": ResourceEstimate(memory_mib=math.ceil(trainer_bytes / MIB)),
            "rollout": ResourceEstimate(memory_mib=math.ceil(rollout_bytes / MIB)),
        }
