"""Compares vLLM with and without admission by KV room, on a cache that holds two episodes of the maximum length.

Long episodes overfill the cache if all start at once. Short ones all fit, and must not be held back. Each side first
runs a step that is not counted, from which admission learns how far episodes grow, and whose figures are only printed.
"""

import asyncio
import functools
import tempfile
import time
from pathlib import Path

from benchmarks import comparison
from rljob import machine
from rljob.inference.admission import Admission
from rljob.inference.engine import EngineConfig
from rljob.inference.vllm_engine import VllmEngine
from rljob.models.files import ModelFiles
from tests.support import crowding, needs, tiny
from tests.support.ranks import LOOPBACK

MAX_LENGTH = 4096
BLOCK_TOKENS = 32
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64}
LONG = crowding.Workload(8, 4, prompt=128, reply=8, observation=120, min_turns=4, max_turns=8, tool_seconds=0.02)
SHORT = {
    "short episodes": crowding.Workload(16, 8, prompt=32, reply=8, observation=4, min_turns=2, max_turns=3),
    "single replies": crowding.Workload(16, 8, prompt=32, reply=24),
}
# A single step of short episodes is too brief to time.
SHORT_STEPS = 4


async def start_engine(folder):
    arguments = {"block_size": BLOCK_TOKENS, "num_gpu_blocks_override": 2 * MAX_LENGTH // BLOCK_TOKENS + 1}
    config = EngineConfig(ModelFiles(str(folder)), MAX_LENGTH, gpus=int(comparison.GPU), arguments=arguments)
    engine = VllmEngine(config)
    return engine, await engine.describe_cache()


def compare(runner, engine, cache, workload, steps=1):
    """Returns each round's figures without admission, and those with it. A round has `steps` steps."""

    def measure(admission, seed, steps=steps):
        runner.run(engine.sleep())  # This empties the cache, so that neither side finds the other's prompts.
        runner.run(engine.wake(only_weights=False))
        cache.meter.pop_usage()
        started = time.monotonic()
        for step in range(steps):
            runner.run(crowding.run_step(crowding.client(engine.generate, admission), workload, steps * seed + step))
        usage = cache.meter.pop_usage()
        return {
            "seconds": round(time.monotonic() - started, 2),
            "computed": usage.prompt_tokens - usage.cached_tokens,
            "preemptions": usage.preemptions,
            "waited": round(usage.wait_seconds / max(usage.admitted, 1), 3),
        }

    sides = []
    for name, admission in (("without admission", None), ("with admission", Admission(cache, MAX_LENGTH))):
        print(f"  first step, {name}: {measure(admission, seed=-1, steps=1)}", flush=True)
        side = functools.partial(measure, admission)
        side.__name__ = name
        sides.append(side)
    return comparison.alternate(*sides)


def ratio(name, sides, figure, target):
    return comparison.median_ratio(f"kv_cache: {name}", *([line[figure] for line in side] for side in sides), target)


def run():
    if not comparison.GPU:
        needs.vllm()
    machine.use_interface_of(LOOPBACK)
    with tempfile.TemporaryDirectory() as path, asyncio.Runner() as runner:
        tiny.make_tokenizer().save_pretrained(path)
        folder = tiny.make_random(Path(path), "llama", max_position_embeddings=MAX_LENGTH, **SIZES)
        engine, cache = runner.run(start_engine(folder))
        try:
            sides = compare(runner, engine, cache, LONG)
            yield ratio("long episodes' computed prompt tokens without admission, over with it", sides, "computed", 2)
            yield ratio("long episodes' seconds without admission, over with it", sides, "seconds", 1)
            for name, workload in SHORT.items():
                sides = compare(runner, engine, cache, workload, SHORT_STEPS)
                yield ratio(f"seconds for {name} without admission, over with it", sides, "seconds", 0.9)
        finally:
            engine.close()
