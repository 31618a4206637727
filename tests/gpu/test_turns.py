"""Taking turns on a real GPU: pinned offloading, and the handover of weights by CUDA IPC."""

import asyncio
import contextlib
import dataclasses
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import rljob
from rljob.inference.engine import EngineConfig
from rljob.inference.transformers_engine import TransformersEngine
from rljob.weights import cpu_offload, handover, receivers
from rljob.weights.rendezvous import GroupRank
from tests.support import jobs, reference, runs, tiny, turns
from tests.support import ranks as processes

pytestmark = pytest.mark.gpu
GPU = not os.environ.get("RLJOB_GPU_REHEARSAL")
needs_gpu = pytest.mark.skipif(not GPU, reason="this needs a GPU")
MIB = 2**20


@pytest.fixture(scope="module")
def rank():
    with contextlib.closing(processes.Ranks(1, gpus=GPU)) as started:
        yield started


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """On a GPU, about 50 million parameters, so that they outweigh CUDA's workspaces."""
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "initializer_range": 0.02} if GPU else {}
    folder = tiny.make_random(tmp_path_factory.mktemp("model"), "llama", **sizes)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def start(rank, model, zero):
    config = dataclasses.replace(reference.config(model, bf16=True, zero=zero), gpu=GPU)
    rank.start(config)
    return config


def reserved_bytes(group_rank=None):
    """Returns what this process has taken from the driver through torch."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def large_buffers_are_pinned(group_rank):
    copies = processes.process_state["rank"]._cpu_offload._host_copies.values()
    return {copy.buffer.is_pinned() for copy in copies if copy.buffer.nbytes() >= cpu_offload.MIN_PINNED_BYTES}


def use_small_buckets(group_rank):
    handover.GPU_BUCKET_BYTES = 3 * MIB


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_offloading_frees_the_gpu_and_leaves_training_unchanged(rank, model, zero):
    batches = [reference.episodes(model, [0.5, -0.5], seed) for seed in range(2)]
    start(rank, model, zero)
    for batch in batches:
        rank.learn(batch)
    expected = rank.state("exp_avg")

    start(rank, model, zero)
    for batch in batches:
        rank.learn(batch)
        weights = rank.state()
        before = rank.run(reserved_bytes) if GPU else 0
        copied_bytes = rank.call("offload", False)
        if GPU:
            assert before - rank.run(reserved_bytes) > 0.9 * copied_bytes > 500 * MIB
            assert rank.run(large_buffers_are_pinned) == {True}
        rank.call("onload")
        torch.testing.assert_close(rank.state(), weights, rtol=0, atol=0)
    # A GPU adds up some gradients in any order.
    reference.assert_close(rank.state("exp_avg"), expected, 0.02)


def test_an_engine_in_another_process_gets_each_update_by_cuda_ipc_after_dropping_its_weights(rank, model, tmp_path):
    config = start(rank, model, zero=3)
    rank.run(use_small_buckets)
    member = GroupRank(str(tmp_path / "store"), 1, 2, colocated=True)
    engine = TransformersEngine(EngineConfig(config.model, 32, bf16=True, gpus=int(GPU), sleeps=True))
    with contextlib.closing(engine):
        [connecting] = rank.submit(processes.call, "connect_engines", member)
        asyncio.run(engine.join(member))
        assert connecting.result() == ("by CUDA IPC" if GPU else "through shared host memory")
        model_bytes = sum(parameter.nbytes for parameter in engine._model.parameters())
        for version in range(3):
            before = reserved_bytes() if GPU else 0
            asyncio.run(engine.sleep())
            assert not GPU or before - reserved_bytes() > 0.8 * model_bytes
            rank.call("onload")
            rank.learn(reference.episodes(model, [1, -1], version))
            [part] = rank.call("export_parts")
            expected = safetensors.torch.load(rank.call("dump", part))

            rank.call("offload", True)
            asyncio.run(engine.wake(only_weights=True))
            [sending] = rank.submit(processes.call, "send_weights", False)
            asyncio.run(engine.receive_weights(version))
            sending.result()
            rank.call("offload", False)
            received = engine._model.state_dict()
            assert all(torch.equal(received[name].cpu(), weight) for name, weight in expected.items())


SENDER = """
import sys, torch
from rljob.weights.handover import HandoverSender
from rljob.weights.rendezvous import GroupRank
sender = HandoverSender(GroupRank(sys.argv[1], 1, 2, colocated=True), torch.device("cuda", 0))
sender.send([("weight", torch.arange(50_000_000, device="cuda"))])
print(sender.transport)
"""


@needs_gpu
@pytest.mark.timeout(120)
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_weights_arrive_from_an_allocator_that_hinders_cuda_ipc(tmp_path, allocator):
    member = GroupRank(str(tmp_path / "store"), 1, 2, colocated=True)
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    command = [sys.executable, "-c", SENDER, member.address]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as sender:
        with contextlib.closing(receivers.join(member, torch.device("cuda"))) as receiver:
            received = dict(receiver.receive({}))
        transport = sender.stdout.read()
    assert torch.equal(received["weight"], torch.arange(50_000_000, device="cuda"))
    # Whether expandable segments can be shared depends on the kernel and the container's rights.
    assert "expandable" in allocator or "CUDA IPC does not work here" in transport


@needs_gpu
def test_a_buffer_that_cannot_be_pinned_does_not_fail_the_next_kernel():
    buffer = cpu_offload._host_buffer(2 * MIB, pinned=True)
    assert not cpu_offload._pin(buffer), "it is pinned already"
    assert torch.ones(4, device="cuda").sum() == 4


@pytest.mark.parametrize("lora", [None, {"rank": 8}], ids=["whole", "lora"])
def test_a_job_in_one_process_takes_turns(tmp_path, tiny_model, tasks, monkeypatch, lora):
    turns.force(monkeypatch)
    model = {"name": str(tiny_model), "maxLength": 64, "lora": lora}
    layout = {"trainer": {"gpus": int(GPU)}, "inference": {"engine": "transformers", "colocate": True}}
    spec = tiny.spec(tiny_model, tasks, steps=4, model=model, evaluation={"episodes": 8, "every": 2}, **layout)
    rljob.run(jobs.write(tmp_path, spec), tmp_path / "run", in_process=True)
    metrics = runs.lines(tmp_path / "run/metrics.jsonl")
    assert [(line["gradientNorm"] > 0, line["mismatch"] < 0.01) for line in metrics] == [(True, True)] * 4
    assert ("within the GPU" if GPU else "through shared host memory") in runs.logs(tmp_path / "run")
