"""The parts that measure one trainer rank, with RLJob's defaults, on a random model with Qwen3-0.6B's architecture.

A rehearsal uses 2 of its 28 layers, a smaller vocabulary, and rows of 512 tokens instead of 16,384.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import released
from benchmarks.gpu_offline.part import GPU
from benchmarks.turns import measure as measure_turns
from rljob import machine
from rljob.actors.in_process import LOOPBACK
from rljob.episodes import Row, Trajectory
from rljob.jobs.language import memory, plan
from rljob.models import network
from rljob.models.shape import shape_of
from rljob.training.backends.choice import load_backend
from rljob.training.checkpoints import loading
from rljob.training.rank import TrainerRank
from rljob.weights.rendezvous import GroupRank, Rendezvous
from tests.support import checkpoints, jobs, model_configs, reference, tiny
from tests.support.recipes import algorithm

CONFIG = model_configs.config("Qwen3-0.6B", **({} if GPU else {"num_hidden_layers": 2, "vocab_size": 8192}))
LENGTH = 16384 if GPU else 512
ROWS = 4 if GPU else 2
DEVICE = "cuda" if GPU else "cpu"
ROUNDS = 3
# The target on the GPUs in PEAK_FLOPS: twice what prime-rl has published for this model and length on an H100.
TARGET_TOKENS_PER_SECOND = 23_800
# Peak FLOP/s for dense bf16, from NVIDIA's data sheets.
PEAK_FLOPS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}


def timed(action):
    """Returns the seconds that `action` takes, including the GPU work that it queues."""
    if GPU:
        torch.cuda.synchronize()
    started = time.perf_counter()
    action()
    if GPU:
        torch.cuda.synchronize()
    return round(time.perf_counter() - started, 4)


def gib(size):
    return round(size / 2**30, 3)


def save_model(folder):
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)


@contextlib.contextmanager
def started_rank(folder):
    """Starts a rank and rehearses it. Yields the rank, its config, and the preflight's size estimates for the job."""
    save_model(folder)
    machine.use_interface_of(LOOPBACK)
    host = machine.describe(GPU)
    spec = jobs.spec(trainer={"gpus": int(GPU)}, inference={"gpus": int(GPU)})
    job = plan.make_memory_inputs(spec, shape_of(network.build_on_meta(folder, False)), LENGTH)
    # At this learning rate no weight changes, so every step runs on the same model.
    config = dataclasses.replace(
        reference.config(folder, algorithm(advantage={"baseline": "none"}, learningRate=1e-30)),
        backend_settings=dataclasses.replace(job.backend_settings, bf16=host.native_bf16),
        max_length=LENGTH,
        gpu=GPU,
        threads=machine.thread_counts([host])[0],
    )
    with contextlib.closing(Rendezvous(LOOPBACK)) as rendezvous:
        rank = TrainerRank(config, GroupRank(rendezvous.address, 0, 1))
        print(*rank.rehearse(), sep="\n")
        yield rank, config, job
        load_backend().end_process_group()


def learn(rank, rows=ROWS):
    """Takes one optimizer step on rows without shared prefixes. Every token except a row's first is trained."""
    tokens = np.random.default_rng(0).integers(CONFIG.vocab_size, size=(rows, LENGTH))
    group = [Trajectory("a", (Row.with_sampled_suffix(row, LENGTH - 1),), (LENGTH - 1,), (1.0,)) for row in tokens]
    assert rank.learn([group], 1).metrics["rowsTrained"] == rows


def trainer(folder):
    """Measures the trainer's tokens per second, its peak memory beside the estimate, and its FLOP utilization."""
    with started_rank(folder) as (rank, config, job):
        yield {"device": torch.cuda.get_device_name() if GPU else "cpu", "rowTokens": LENGTH}
        policy = rank.trainers["policy"].network
        yield {"packsRows": policy.packs_rows, "chunksLogits": policy.chunks_logits}
        yield {"kernels": sorted({kernel.name for kernel in policy.kernels})}
        if GPU:
            torch.cuda.reset_peak_memory_stats()
        learn(rank, rows=1)
        seconds = statistics.median(timed(lambda: learn(rank)) for _ in range(ROUNDS))

        dtype = torch.bfloat16 if config.backend_settings.bf16 else torch.float32
        estimate = job.rank_memory(dtype.itemsize).device
        yield {
            "tokensPerSecond": round(ROWS * LENGTH / seconds),
            "peakAllocatedGiB": gib(torch.cuda.max_memory_allocated()) if GPU else None,
            "peakReservedGiB": gib(torch.cuda.max_memory_reserved()) if GPU else None,
            "estimateGiB": gib(estimate),
            "estimateWithBuffersGiB": gib(estimate + memory.GPU_OVERHEAD),
        }
        policy.use_kernels([])
        learn(rank, rows=1)
        yield {"tokensPerSecondWithoutKernels": round(ROWS * LENGTH / timed(lambda: learn(rank)))}

    flops = ROWS * model_configs.row_flops(CONFIG, LENGTH) / seconds
    size = 8192 if GPU else 1024
    matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
    product_flops = 2 * size**3 / min(timed(lambda: matrix @ matrix) for _ in range(10))
    peak = PEAK_FLOPS.get(torch.cuda.get_device_name()) if GPU else None
    share_of_peak = round(flops / peak, 3) if peak else None
    yield {"shareOfPeak": share_of_peak, "shareOfMatrixProduct": round(flops / product_flops, 3)}
    if peak:
        yield {"targetTokensPerSecond": TARGET_TOKENS_PER_SECOND}
        assert ROWS * LENGTH / seconds >= TARGET_TOKENS_PER_SECOND, "the target was missed"


def turns(folder):
    """Measures offloading the trainer and coming back, and sending weights to an engine in another process.

    The last release then does the same. See `benchmarks.turns`.
    """

    def median_seconds(side, tree):
        seconds = measure_turns(side, tree, folder, ("offloading", "sending"), ranks=1, gpu=GPU)
        return {case: round(statistics.median(rounds), 4) for case, rounds in seconds.items()}

    save_model(folder)
    ours = median_seconds("checkout", released.CHECKOUT)
    yield {f"{case}Seconds": seconds for case, seconds in ours.items()}
    with released.unpacked(Path(os.environ["RLJOB_GPU_WHEELS"], "release.tar.gz")) as release:
        for case, seconds in median_seconds("release", release).items():
            yield {f"{case}SecondsOfRelease": seconds, f"{case}Speedup": round(seconds / ours[case], 1)}


def saving(folder):
    """Measures saving checkpoints to the local disk, and resuming from the last.

    Training pauses while the state is copied to host memory, which is fresh in the first save and reused later.
    """
    with started_rank(folder) as (rank, *_):
        learn(rank, rows=1)
        optimizer_steps = {"policy": 1}
        driver = checkpoints.Driver(lambda _, method, *arguments: method(rank.state, *arguments), 1, folder / "run")
        for step, prefix in enumerate(("first", "later"), 1):
            shutil.rmtree(folder / "run/checkpoints", ignore_errors=True)
            pause_seconds = timed(functools.partial(driver.start_save, optimizer_steps, step))
            save_seconds = round(pause_seconds + timed(driver.finish_save), 4)
            yield {f"{prefix}PauseSeconds": pause_seconds, f"{prefix}SaveSeconds": save_seconds}
        [checkpoint] = driver.manager.store.all()

        def resume():
            rank.start_restore(optimizer_steps, 1.0)
            loading.load(driver.ranks, checkpoint, optimizer_steps)
            rank.finish_restore()

        size = sum(checksum.bytes for checksum in checkpoint.manifest.files.values())
        yield {"GiB": gib(size), "resumeSeconds": timed(resume)}
