"""Builds DeepSpeed's configuration from RLJob's defaults and the user's overrides, and validates the overrides."""

import textwrap
from collections.abc import Callable

from rljob.telemetry.flatten import leaves
from rljob.training.messages import BackendSettings
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

FIELD = "spec.trainer.deepspeed.config"
_BATCH_REASON = "batches follow from spec.algorithm and spec.trainer.microBatchTokens"
# The keys that a user may not set, each with the reason.
RESERVED_KEYS = {
    "train_batch_size": _BATCH_REASON,
    "train_micro_batch_size_per_gpu": _BATCH_REASON,
    "gradient_accumulation_steps": _BATCH_REASON,
    "managed_gradient_accumulation": _BATCH_REASON,
    "optimizer": "the optimizer is AdamW, with spec.algorithm.learningRate and weightDecay",
    "scheduler": "use spec.algorithm.schedule",
    "fp16": "the precision follows from the hardware",
    "bf16": "the precision follows from the hardware",
    "activation_checkpointing": "use spec.trainer.gradientCheckpointing",
    "zero_optimization.stage": "use spec.trainer.deepspeed.zero",
}
# DeepSpeed's other ways to partition or wrap a model, each with the greatest value that leaves it disabled.
UNSUPPORTED_KEYS = {
    "tensor_parallel.autotp_size": 0,
    "tensor_parallel.tp.tp_size": 1,
    "expert_parallel.enabled": 0,
    "sequence_parallel_size": 1,
    "hybrid_engine.enabled": 0,
}
# The fields that take the place of some of those.
REPLACEMENT_FIELDS = {
    "expert_parallel.enabled": "spec.trainer.expertParallel",
    "sequence_parallel_size": "spec.trainer.sequenceParallel",
}
# ZeRO++'s settings that assume that all ranks shard every parameter, with the same greatest values.
NOT_WITH_EXPERT_PARALLEL = {
    "zero_optimization.zero_hpz_partition_size": 1,
    "zero_optimization.zero_quantized_gradients": 0,
}


def build(backend_settings: BackendSettings, trainable: bool = True) -> Json:
    """Returns the configuration for `deepspeed.initialize`. `trainable` is False for a frozen network."""
    zero: Json = {"stage": backend_settings.zero, "reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000}
    if backend_settings.zero == 3:
        # An optimizer step holds an fp32 copy of this many gradient elements. DeepSpeed's default would take 4 GB.
        zero |= {"sub_group_size": 250_000_000}
    if backend_settings.offload and trainable:
        zero["offload_optimizer"] = {"device": "cpu"}
    defaults = {
        # Required but unused: the trainer makes its own micro-batches, and decides when to call step().
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": backend_settings.bf16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        # torch's fused AdamW is vectorised on a CPU too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 2**31,
    }
    return _deep_merge(defaults, backend_settings.config)


def check(backend_settings: BackendSettings, notice: Callable[[str], None]) -> None:
    """Refuses overrides that are reserved, unsupported or invalid, and gives a notice for each unknown key."""
    overrides = backend_settings.config
    if not overrides:
        return
    nested_keys = [f"{key}.{inner}" for key, value in overrides.items() if isinstance(value, dict) for inner in value]
    for key in (*overrides, *nested_keys):
        if key in RESERVED_KEYS:
            raise Refusal(Reason.INVALID_SPEC, f"{FIELD}: remove {key}, as {RESERVED_KEYS[key]}.")
    for key, value in leaves(overrides, "."):
        if (key, value) == ("zero_optimization.offload_optimizer.device", "nvme"):
            raise Refusal(
                Reason.INVALID_SPEC,
                f"{FIELD}: remove {key}, as checkpoints need the optimizer's state in memory. "
                "Use spec.trainer.deepspeed.offload to keep it in the host's.",
            )
        if backend_settings.expert_parallel and _exceeds(value, NOT_WITH_EXPERT_PARALLEL.get(key)):
            raise Refusal(
                Reason.INVALID_SPEC, f"{FIELD}: remove {key}, as it does not work with spec.trainer.expertParallel."
            )
        if _exceeds(value, UNSUPPORTED_KEYS.get(key)):
            replacement = REPLACEMENT_FIELDS.get(key, "spec.trainer.deepspeed.zero: 3 for a large model")
            raise Refusal(
                Reason.INVALID_SPEC,
                f"{FIELD}: remove {key.partition('.')[0]}, as the trainer partitions the model itself. "
                f"Use {replacement}.",
            )
    from deepspeed.runtime import config, constants

    try:
        parsed = config.DeepSpeedConfig(build(backend_settings))
    except Exception as error:  # DeepSpeed's validation raises many types, including AssertionError.
        raise Refusal(
            Reason.INVALID_SPEC, f"{FIELD}: DeepSpeed refuses it. {textwrap.shorten(str(error), 400)}"
        ) from None
    known_keys = {*build(BackendSettings()), *(value for value in vars(constants).values() if isinstance(value, str))}
    for key in overrides.keys() - known_keys:
        if not any(name.startswith(key) for name in vars(parsed)):
            notice(f"{FIELD}: DeepSpeed may not know {key}, and it ignores what it does not know.")


def _exceeds(value: object, greatest: int | None) -> bool:
    return greatest is not None and isinstance(value, int | float) and value > greatest


def _deep_merge(defaults: Json, overrides: Json) -> Json:
    sections = {key for key in overrides if isinstance(defaults.get(key), dict) and isinstance(overrides[key], dict)}
    return defaults | overrides | {key: _deep_merge(defaults[key], overrides[key]) for key in sections}
