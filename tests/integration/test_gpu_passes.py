"""The trainer's GPU path at real sizes, on tensors that hold no data."""

import multiprocessing
import weakref
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from rljob import gpu
from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row
from rljob.jobs.language import fit_checks, memory, plan
from rljob.models import network
from rljob.models.shape import shape_of
from rljob.training import chunked_head, networks
from rljob_api.errors import Refusal
from tests.support import jobs, model_configs


def model_without_data(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def move_to_fake_gpu(model):
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="cuda:0")))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device="cuda:0"))


def group(size, prompt, reply):
    rng = np.random.default_rng(0)
    stem = rng.integers(1000, size=prompt)
    return [Row.with_sampled_suffix([*stem, *rng.integers(1000, size=reply)], reply) for _ in range(size)]


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-30B-A3B"])
def test_a_forward_pass_keeps_every_tensor_on_the_gpu(name, monkeypatch):
    """Fake tensors refuse to mix devices. Autograd needs a real GPU, so there is no backward pass."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(gpu, "packed_attention", attention := mock.Mock(wraps=gpu.packed_attention))
    model = model_without_data(model_configs.config(name, num_hidden_layers=1))
    with FakeTensorMode(allow_non_fake_inputs=True):
        move_to_fake_gpu(model)
        policy = networks.Policy(model, torch.device("cuda:0"), Distribution(0.7, 50, 0.9), entropy_gradient=False)
        policy.recompute_activations()
        policy.pack(True, share=True)
        scores = policy(group(4, prompt=64, reply=600))
    assert (scores.device.type, scores.shape, scores.dtype) == ("cuda", (4 * 600, 2), torch.float32)
    *tensors, starts = attention.call_args.args[:4]
    assert {tensor.device.type for tensor in (*tensors, *starts)} == {"cuda"}


class PeakMemory(TorchDispatchMode):
    """Follows the bytes of the meta tensors that operations make, for as long as those live."""

    def __init__(self, existing):
        super().__init__()
        self.sizes = {tensor.untyped_storage()._cdata: 0 for tensor in existing}
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage._cdata not in self.sizes:
                    self.sizes[storage._cdata] = storage.nbytes()
                    weakref.finalize(storage, self.sizes.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def memory_inputs(folder, config, length, **trainer):
    config.save_pretrained(folder)
    spec = jobs.spec(trainer=trainer, inference={"gpus": 8})
    return plan.make_memory_inputs(spec, shape_of(network.build_on_meta(folder, False)), length)


def peak_of_a_pass(config, length, checkpointing, rows=1, sequence_group=None):
    """Returns the most bytes that a forward and backward pass holds, without weights and their gradients."""
    policy = networks.Policy(model_without_data(config), torch.device("meta"), Distribution(1.0), False)
    if checkpointing:
        policy.recompute_activations()
    policy.pack(True)
    policy.sequence_group = sequence_group
    for weight in policy.parameters():  # The estimate counts gradients apart.
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    chunk_sizes = mock.patch.dict(chunked_head.CHUNK_LOGITS, meta=chunked_head.CHUNK_LOGITS["cuda"])
    with chunk_sizes, PeakMemory(policy.parameters()) as measured:
        policy(group(rows, prompt=length - 2048, reply=2048))[:, 0].sum().backward()
    return measured.peak


def peak_of_a_split_pass(config, length, rows, group_size):
    """Returns `peak_of_a_pass` for the last rank of a group, whose other ranks do not exist."""
    import deepspeed

    from rljob.training.backends.deepspeed import ulysses

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=group_size - 1, world_size=group_size)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    return peak_of_a_pass(config, length, True, rows, ulysses.form_groups(group_size))


def in_new_process(function, *arguments):
    """Calls a function that sets up a process group, which would otherwise outlive the test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize(
    ("name", "length", "layers", "checkpointing"),
    [
        ("Qwen3-0.6B", 16384, 8, True),
        ("Qwen3-0.6B", 16384, 8, False),
        ("Qwen2.5-7B", 32768, 2, True),
        ("Qwen2.5-7B", 32768, 4, False),
        ("Qwen3-32B", 65536, 2, True),
        ("Qwen3-32B", 65536, 8, True),
        ("Qwen3-30B-A3B", 65536, 2, True),
    ],
)
def test_the_estimate_covers_the_peak_of_a_pass(tmp_path, name, length, layers, checkpointing):
    config = model_configs.config(name, num_hidden_layers=layers)
    estimate = memory_inputs(tmp_path, config, length, gpus=1, gradientCheckpointing=checkpointing).activation_bytes(2)
    peak = peak_of_a_pass(config, length, checkpointing)
    print(f"Peak {peak / memory.GIB:.1f} GiB, estimated {estimate / memory.GIB:.1f}")
    # A job is refused by the estimate alone, and its pods are sized by that and the allowance for buffers.
    assert estimate <= peak <= estimate + memory.GPU_OVERHEAD


@pytest.mark.parametrize("group_size", [4, *(pytest.param(size, marks=pytest.mark.long) for size in (2, 8, 16))])
def test_qwen3_32b_at_65k_tokens_fits_32_gpus_with_its_rows_split(tmp_path, group_size):
    config = model_configs.config("Qwen3-32B")
    gpu_bytes = 81559 * memory.MIB
    layout = {"replicas": 4, "gpus": 8}
    with pytest.raises(Refusal, match=r"It would fit with spec.trainer.sequenceParallel: 2\.$"):
        fit_checks.require_fit_on_gpu(memory_inputs(tmp_path, config, 65536, **layout), "trainer", gpu_bytes)
    inputs = memory_inputs(tmp_path, config, 65536, **layout, sequenceParallel=group_size)
    fit_checks.require_fit_on_gpu(inputs, "trainer", gpu_bytes)
    assert not inputs.backend_settings.offload

    # The last rank has the sampled tokens. Micro-batches of several rows can be longer than one row.
    rows = max(1, group_size * inputs.backend_settings.micro_batch_tokens // 65536)
    peak = in_new_process(peak_of_a_split_pass, config, 65536, rows, group_size)
    estimate = inputs.activation_bytes(2)
    print(f"Peak {peak / memory.GIB:.1f} GiB, estimated {estimate / memory.GIB:.1f}")
    assert estimate <= peak <= 1.1 * estimate
    assert inputs.rank_memory(2).device - estimate + peak + memory.GPU_OVERHEAD < gpu_bytes
