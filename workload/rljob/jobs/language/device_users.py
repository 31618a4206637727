"""Says which devices of a language-model job are tested in which actor, and how much of their memory must be free."""

from collections.abc import Sequence

from rljob.actors.base import Handle
from rljob.actors.hardware_check import DeviceUser
from rljob.hardware.messages import DeviceNeeds
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.memory import GPU_OVERHEAD, MIB
from rljob.jobs.language.plan import LanguagePlan
from rljob.jobs.language.trainer_actor import TrainerActor


def of(
    plan: LanguagePlan, ranks: Sequence[Handle[TrainerActor]], engines: Sequence[Handle[EngineActor]]
) -> list[DeviceUser]:
    """Returns one user for each device. The devices of colocated engines are tested by their ranks."""
    spec = plan.spec
    uses_vllm = plan.resolved.engine == "vllm"
    # vLLM does not start unless its whole share of a GPU is free.
    engine_fraction = plan.memory_inputs.gpu_memory_utilization if uses_vllm else 0

    def needs(role: str, gpus: int, free_fraction: float) -> DeviceNeeds:
        least_bytes = max(plan.resolved.needs[role].gpu_mib * MIB - GPU_OVERHEAD, 0)
        return DeviceNeeds(gpus=gpus, free_bytes=least_bytes, free_fraction=free_fraction)

    rank_gpus = min(spec.trainer.gpus, 1)
    users = [DeviceUser(rank, needs("trainer", rank_gpus, engine_fraction if spec.colocated else 0)) for rank in ranks]
    if spec.colocated or not engines:
        return users
    gpus = min(spec.inference.gpus, spec.inference.tensor_parallel)
    engine_needs = needs("inference", gpus, engine_fraction)
    return users + [DeviceUser(engine, engine_needs, in_child=uses_vllm and gpus > 0) for engine in engines]
