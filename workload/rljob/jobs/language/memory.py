"""Estimates the GPU memory, host memory and disk that a language-model job needs, from the model's configuration.

Sizes are in bytes. `dtype_bytes` is the size of the numbers that the model computes with: 2 for bf16, 4 for fp32.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from rljob.inference import vllm_arguments
from rljob.models import image_reader
from rljob.models.shape import ModelShape
from rljob.training.messages import BackendSettings
from rljob_api.spec import LanguageSpec
from rljob_api.status import ResourceEstimate
from rljob_api.worker_groups import WorkerGroup, common_groups

MIB = 2**20
GIB = 2**30
BF16_BYTES = 2
FP32_BYTES = 4
# The fp32 master weight and Adam's two moments, for each trained parameter.
OPTIMIZER_BYTES = 3 * FP32_BYTES
# The model's files, for each parameter: bf16 weights, and a margin of 10%.
DISK_BYTES_PER_PARAMETER = 2.2

# Overheads are what the formulas do not count: libraries, buffers for sending and saving, and a chunk of logits.
GPU_OVERHEAD = 4 * GIB
# The overhead in host memory, for each GPU and each role that uses it.
HOST_OVERHEAD_PER_GPU = 4 * GIB
# The overhead of each role in a pod without GPUs.
CPU_OVERHEAD = {"trainer": GIB, "inference": 3 * GIB, "rollout": GIB}


@dataclass(frozen=True)
class MemoryUse:
    """An amount of memory, on the device that computes (a GPU or the CPU) and additionally on the host."""

    device: float = 0
    host: float = 0


@dataclass(frozen=True)
class MemoryInputs:
    """The settings and model dimensions that determine a job's memory use, with the formulas that estimate it."""

    spec: LanguageSpec
    model_shape: ModelShape
    backend_settings: BackendSettings
    max_length: int
    ranks: int
    """The number of trainer ranks."""
    tensor_parallel: int
    """The number of devices that each engine is split across."""
    adapter_parameters: float
    """The number of parameters in one LoRA adapter, or 0 without LoRA."""
    teacher_shape: ModelShape | None = None
    """The dimensions of a teacher that the trainer's ranks hold."""
    loss_reads_reference: bool = False
    """Whether the user's loss function asks for the reference model's log-probabilities."""
    warm_reference: bool = False
    """Whether the reference model is an sft checkpoint, and so a copy of its own even with a new adapter."""

    @property
    def trained_networks(self) -> int:
        """The number of networks that are trained: the policy, and any critic."""
        return 2 if self.spec.full_algorithm.critic else 1

    @property
    def needs_reference(self) -> bool:
        """Whether training needs the reference model's log-probabilities."""
        return self.spec.algorithm.needs_reference or self.loss_reads_reference

    @property
    def trained_parameters(self) -> int:
        tower = self.model_shape.tower
        frozen = tower.parameters if tower and not tower.is_trained else 0
        return self.trained_networks * int(self.adapter_parameters or self.model_shape.parameters - frozen)

    @property
    def gpu_memory_utilization(self) -> float:
        """The fraction of each of its GPUs that an engine may use: spec.inference's value, or else the default."""
        return self.spec.inference.gpu_memory_utilization or (0.75 if self.spec.colocated else 0.85)

    def activation_bytes(self, dtype_bytes: int) -> float:
        """Returns the peak size of the activations in the largest pass, without its chunk of logits."""
        shape = self.model_shape
        # These three count elements per token. Most of what a layer saves for the backward pass is in its norms (the
        # `width` term) and its gated feed-forward network (the `inner_width` term).
        saved_per_layer = 8 * shape.width + shape.attention_width + 4 * shape.inner_width + 2 * shape.routed_width
        if self.backend_settings.gradient_checkpointing:
            # Only each layer's input is kept, plus the activations of the one layer that is being recomputed.
            saved = shape.layers * shape.width + saved_per_layer
        else:
            saved = shape.layers * saved_per_layer
        backward_temporaries = shape.width + max(2 * shape.inner_width, 3 * shape.routed_width)
        group_size = self.backend_settings.sequence_parallel
        if group_size > 1:
            saved += self._exchanged_width * (1 if self.backend_settings.gradient_checkpointing else shape.layers)
        # A rank's slice of the longest row can exceed the size of a micro-batch.
        tokens = max(self.max_length / group_size, self.backend_settings.micro_batch_tokens)
        elements = (saved + backward_temporaries) * tokens
        if shape.tower and shape.tower.is_trained:
            elements += shape.tower.kept_elements(tokens, self.backend_settings.gradient_checkpointing)
        return dtype_bytes * elements + self._encoding_bytes(dtype_bytes)

    def gathered_expert_bytes(self, dtype_bytes: int) -> float:
        """Returns the size of one layer's experts and of their gradient, which ZeRO-3 holds whole during a pass.

        With expert parallelism, a rank holds only its own range of them.
        """
        if self.backend_settings.zero < 3 or self.ranks == 1:
            return 0
        group_size = self.backend_settings.expert_parallel or 1
        weights = 1 if group_size < self.ranks else 0  # Otherwise the rank's shard is its whole range.
        gradients = 0 if self.adapter_parameters else 1
        return (weights + gradients) * dtype_bytes * self.model_shape.layer_expert_parameters / group_size

    def teacher_pass_bytes(self, dtype_bytes: int) -> float:
        """Returns the peak size of a pass of the teacher, in which only one layer's activations exist at a time."""
        shape = self.teacher_shape
        if shape is None:
            return 0
        tokens = max(self.max_length, self.backend_settings.micro_batch_tokens)
        activations = tokens * (3 * shape.width + 3 * shape.inner_width + 2 * shape.routed_width)
        is_sharded = self.backend_settings.zero == 3 and self.ranks > 1
        return dtype_bytes * (activations + (shape.layer_expert_parameters if is_sharded else 0))

    def rank_memory(self, dtype_bytes: int) -> MemoryUse:
        """Returns the memory that one trainer rank needs, without overheads."""
        parameters = self.model_shape.parameters
        zero = self.backend_settings.zero
        # Every ZeRO stage shards the optimizer's state. Stage 2 also shards the gradients, and stage 3 the weights too.
        weight_shards = self.ranks if zero == 3 else 1
        gradient_shards = self.ranks if zero > 1 else 1
        model_copies = self.trained_networks
        lora = self.spec.model.lora
        # With a new adapter, the policy without it serves as the reference model.
        if self.needs_reference and (not self.adapter_parameters or (lora and lora.adapter) or self.warm_reference):
            model_copies += 1

        teacher_parameters = self.teacher_shape.parameters if self.teacher_shape else 0
        weights = dtype_bytes * (model_copies * parameters + teacher_parameters) / weight_shards
        gradients = FP32_BYTES * self.trained_parameters / gradient_shards
        optimizer = OPTIMIZER_BYTES * self.trained_parameters / self.ranks
        activations = self.activation_bytes(dtype_bytes)
        persistent = weights + gradients + optimizer
        offloaded = 0.0
        if self.backend_settings.offload:
            # The optimizer's state moves to the host. Only ZeRO-3 also keeps no gradients on the GPU.
            persistent -= optimizer + (gradients if zero == 3 else 0)
            # For each parameter the host holds that state (12 bytes), and copies of the gradient (4) and of the new
            # weight (2). ZeRO-3 takes 2 bytes more.
            offloaded = (20 if zero == 3 else 18) * self.trained_parameters / self.ranks
        policy_pass = activations + self.gathered_expert_bytes(dtype_bytes)
        while_training = persistent + max(policy_pass, self.teacher_pass_bytes(dtype_bytes))
        if not self._shares_gpus:
            return MemoryUse(device=while_training, host=offloaded)

        # During a weight transfer, the GPU holds both the weights being sent and the engine's share of the model.
        sent_weights = dtype_bytes * (self.adapter_parameters or parameters) / weight_shards
        while_sending = sent_weights + dtype_bytes * parameters / self.tensor_parallel
        # The rank keeps host buffers for what it offloads while the engine samples. It drops its gradients instead.
        buffers = weights if self.backend_settings.offload else weights + optimizer
        return MemoryUse(device=max(while_training, while_sending), host=offloaded + buffers)

    def engine_memory(self, dtype_bytes: int) -> MemoryUse:
        """Returns the memory that an engine needs for each of its devices, with a KV cache for only one episode."""
        shape = self.model_shape
        weights = dtype_bytes * shape.parameters / self.tensor_parallel
        kv_cache = dtype_bytes * shape.cache.elements(self.max_length, self.tensor_parallel)
        # A colocated engine's weights are on the host during its first sleep, and in any sleep that cannot drop them.
        return MemoryUse(
            device=weights + kv_cache + self._encoding_bytes(dtype_bytes), host=weights if self._shares_gpus else 0
        )

    def pod_memory(self, group: WorkerGroup, lower_bound: bool) -> MemoryUse:
        """Returns the memory of one pod of a worker group: `device` for each of its GPUs, and `host` in total.

        With `lower_bound`, the result is what the pod certainly needs, and has no overheads. Otherwise it is what the
        pod should request. Whether a CPU supports bf16 is unknown until the pod runs, so only the bound assumes it.
        """
        dtype_bytes = BF16_BYTES if group.gpus or lower_bound else FP32_BYTES
        roles = [group.role]
        if group.role == "trainer" and self.spec.colocated:
            roles.append("inference")
        use_by_role = {
            "trainer": self.rank_memory(dtype_bytes),
            "inference": self.engine_memory(dtype_bytes),
            "rollout": MemoryUse(),
        }
        uses = [use_by_role[role] for role in roles]
        buffers = 0 if lower_bound else self.routing_bytes(group) + self._image_cache_bytes(group)
        if not group.gpus:
            overhead = 0 if lower_bound else sum(CPU_OVERHEAD[role] for role in roles)
            return MemoryUse(device=0, host=sum(use.device + use.host for use in uses) + overhead + buffers)

        device = max(use.device for use in uses)  # Colocated roles take turns on the GPU.
        if lower_bound:
            return MemoryUse(device, host=group.gpus * sum(use.host for use in uses))
        host_per_gpu = sum(use.host + HOST_OVERHEAD_PER_GPU for use in uses)
        if "inference" in roles and self._engine_pins_with_torch:
            host_per_gpu += use_by_role["inference"].host  # torch rounds each buffer up to a power of two.
        host = group.gpus * host_per_gpu + self._loading_bytes(group, dtype_bytes) + buffers
        return MemoryUse(device + GPU_OVERHEAD, host)

    def routing_bytes(self, group: WorkerGroup) -> float:
        """Returns the routing that one pod holds for replay, if every episode is a row of the maximum length."""
        spec = self.spec
        shape = self.model_shape
        if group.role == "inference" or not spec.ranks or spec.trainer.routing_replay is False or spec.is_supervised:
            return 0
        token_bytes = shape.layers * (shape.routed_width // shape.width) * (2 if shape.experts > 256 else 1)
        step_bytes = spec.full_algorithm.episodes * self.max_length * token_bytes
        if group.role == "trainer":
            return step_bytes  # A pod's ranks share one copy, in Ray's object store.
        steps_in_flight = (spec.full_algorithm.max_staleness or 0) + 1
        return steps_in_flight * step_bytes / group.settings.replicas

    def with_backend_settings(self, **changes: object) -> Self:
        """Returns a copy in which the given fields of `backend_settings` are changed."""
        return replace(self, backend_settings=replace(self.backend_settings, **changes))  # type: ignore[arg-type]

    @property
    def _exchanged_width(self) -> int:
        """The elements per token that a layer also saves with sequence parallelism.

        Those are a second copy of the attention's output, and of each key-value head that several ranks need.
        """
        shape = self.model_shape
        key_copies = max(self.backend_settings.sequence_parallel // shape.key_heads, 1)
        return shape.heads * (shape.head_width or 0) + (key_copies - 1) * shape.cache.heads * shape.cache.head_width

    @property
    def _shares_gpus(self) -> bool:
        """Whether the trainer and the engines take turns on the same GPUs."""
        return self.spec.colocated and self.spec.engines_have_gpus

    @property
    def _engine_pins_with_torch(self) -> bool:
        """Whether a sleeping engine has its weights in torch's pinned memory, as vLLM has at sleep level 1."""
        inference = self.spec.inference
        drops_weights = vllm_arguments.can_drop_weights(bool(self.spec.model.lora), inference.engine_args)
        return inference.engine != "transformers" and not drops_weights

    def _encoding_bytes(self, dtype_bytes: int) -> float:
        """Returns the size of the vision tower's activations while it encodes the largest image."""
        return dtype_bytes * self.model_shape.tower.encoding_elements if self.model_shape.tower else 0

    def _image_cache_bytes(self, group: WorkerGroup) -> int:
        """Returns the host memory in which one pod's networks and engines keep recent images."""
        if not self.model_shape.tower or group.role == "rollout":
            return 0
        # vLLM has its cache in two processes. A rank has one for each network.
        caches = 2 if group.role == "inference" or self.spec.colocated else 0
        if group.role == "trainer":
            caches += self.trained_networks + self.needs_reference + bool(self.teacher_shape)
        return max(group.gpus, 1) * caches * image_reader.CACHE_BYTES

    def _loading_bytes(self, group: WorkerGroup, dtype_bytes: int) -> int:
        """Returns the host memory that a GPU pod takes to load the model. Memory-mapped weights take none."""

        def loading_bytes(shape: ModelShape) -> int:
            copies = 1 if shape.dequantised else 0
            if group.role == "trainer" and shape.copied:
                copies = 1 if self.backend_settings.zero == 3 else group.gpus
            return copies * dtype_bytes * shape.parameters

        # The trainer loads a teacher once the policy has left the host.
        teacher_bytes = loading_bytes(self.teacher_shape) if self.teacher_shape and group.role == "trainer" else 0
        return max(loading_bytes(self.model_shape), teacher_bytes)


def estimate_pods(inputs: MemoryInputs, downloads: bool) -> dict[str, ResourceEstimate]:
    """Returns the resources of one pod of each role. `downloads` says whether the model goes to the pod's own disk."""
    shape = inputs.model_shape
    # Quantised files are at most half the size of their dequantised copy.
    copies = (1.5 if shape.dequantised else 1) if downloads else 0
    disk_mib = math.ceil(copies * DISK_BYTES_PER_PARAMETER * shape.parameters / MIB)
    estimates = {}
    for group in common_groups(inputs.spec):
        use = inputs.pod_memory(group, lower_bound=False)
        estimates[group.role] = ResourceEstimate(
            gpu_mib=math.ceil(use.device / MIB),
            memory_mib=math.ceil(use.host / MIB),
            disk_mib=0 if group.role == "rollout" else disk_mib,
        )
    return estimates
