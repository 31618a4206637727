"""DeepSpeed's configuration: ours, with the user's merged in."""

from collections.abc import Callable

from rljob.telemetry.flatten import leaves
from rljob.training.messages import Sharding
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

FIELD = "spec.trainer.deepspeed.config"
_BATCHES = "batches follow from spec.algorithm and spec.trainer.microBatchTokens"
# What a user may not set, and why.
TAKEN = {
    "train_batch_size": _BATCHES,
    "train_micro_batch_size_per_gpu": _BATCHES,
    "gradient_accumulation_steps": _BATCHES,
    "managed_gradient_accumulation": _BATCHES,
    "optimizer": "the optimizer is AdamW, with spec.algorithm.learningRate and weightDecay",
    "scheduler": "use spec.algorithm.schedule",
    "fp16": "the precision follows from the hardware",
    "bf16": "the precision follows from the hardware",
    "activation_checkpointing": "use spec.trainer.gradientCheckpointing",
    "zero_optimization.stage": "use spec.trainer.deepspeed.zero",
}
# DeepSpeed's other ways to divide or wrap a model, each with the greatest value that leaves it off.
UNSUPPORTED = {
    "tensor_parallel.autotp_size": 0,
    "tensor_parallel.tp.tp_size": 1,
    "expert_parallel.enabled": 0,
    "sequence_parallel_size": 1,
    "hybrid_engine.enabled": 0,
}


def build(sharding: Sharding, trains: bool = True) -> Json:
    zero: Json = {"stage": sharding.zero, "reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000}
    if sharding.zero == 3:
        # An optimizer step holds an fp32 copy of this many gradients, and DeepSpeed's own default is 4 GB of them.
        zero |= {"sub_group_size": 250_000_000}
    if sharding.offload and trains:
        zero["offload_optimizer"] = {"device": "cpu"}
    ours = {
        # Required, but not used: the trainer cuts its own batches, and ends a step by calling step().
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": sharding.bf16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        # torch's fused AdamW is vectorised on a CPU too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 2**31,
    }
    return _merged(ours, sharding.config)


def check(sharding: Sharding, notice: Callable[[str], None]) -> None:
    given = sharding.config
    if not given:
        return
    nested = [f"{key}.{inner}" for key, value in given.items() if isinstance(value, dict) for inner in value]
    for key in (*given, *nested):
        if key in TAKEN:
            raise Refusal(Reason.INVALID_SPEC, f"{FIELD}: remove {key}, as {TAKEN[key]}.")
    for key, value in leaves(given, "."):
        if key in UNSUPPORTED and isinstance(value, int | float) and value > UNSUPPORTED[key]:
            raise Refusal(
                Reason.INVALID_SPEC,
                f"{FIELD}: remove {key.partition('.')[0]}, as the trainer divides a model only by ZeRO. "
                "Use spec.trainer.deepspeed.zero: 3 for a large one.",
            )
    from deepspeed.runtime import config, constants

    try:
        parsed = config.DeepSpeedConfig(build(sharding))
    except Exception as error:  # It raises whatever its checks happen to, AssertionError among them.
        raise Refusal(
            Reason.INVALID_SPEC, f"{FIELD}: DeepSpeed refuses it. {' '.join(str(error).split())[:400]}"
        ) from None
    known = {*build(Sharding()), *(each for each in vars(constants).values() if isinstance(each, str))}
    for key in given.keys() - known:
        if not any(name.startswith(key) for name in vars(parsed)):
            notice(f"{FIELD}: DeepSpeed may not know {key}, and it ignores what it does not know.")


def _merged(ours: Json, theirs: Json) -> Json:
    both = {key for key in theirs if isinstance(ours.get(key), dict) and isinstance(theirs[key], dict)}
    return ours | theirs | {key: _merged(ours[key], theirs[key]) for key in both}
