"""Compares a colocated job's turns with the last release's: offloading and coming back, and sending weights.

Two ZeRO-2 ranks train a random model of 313 million parameters in bf16, each beside a transformers engine in a process
of its own. With a GPU there is one of each. The rank's methods are called directly, so the trainer is offloaded even
though both sides fit, and a job would move nothing. An optimizer step before each round changes all of its state.

The two sides do not fit in memory together, so the release's rounds come after the checkout's.
"""

import contextlib
import tempfile
import time
from pathlib import Path

from benchmarks import comparison, released

RANKS = 1 if comparison.GPU else 2
MODULES = {"checkout": "benchmarks.turns_processes", "release": "benchmarks.peers.released_turns"}
TARGETS = {"offloading": 10, "sending": 3}


def seconds_of(*submissions):
    """Returns the time from the first of the submissions until all of their calls have returned."""
    started = time.perf_counter()
    released.wait([future for submit in submissions for future in submit()])
    return time.perf_counter() - started


def measure(side, tree, model, cases, ranks=RANKS, gpu=comparison.GPU):
    """Returns each case's seconds in every round. The first round, which allocates the kept buffers, is left out."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        trainer = stack.enter_context(contextlib.closing(released.Processes(tree, MODULES[side], ranks, gpu)))
        starting = trainer.submit("start_rank", f"{folder}/ranks", ranks, model, gpu)
        if "sending" in cases:
            engines = stack.enter_context(contextlib.closing(released.Processes(tree, MODULES[side], ranks, gpu)))
            starting += engines.submit("start_engine", model, gpu)
            starting += trainer.submit("connect_rank", f"{folder}/weights", ranks)
            starting += engines.submit("connect_engine", f"{folder}/weights", ranks)
        released.wait(starting)

        seconds = {case: [] for case in cases}
        for number in range(comparison.ROUNDS + 1):
            trainer.run("step")
            expected = trainer.run("rank_checksum")
            if "sending" in cases:
                assert engines.run("engine_checksum") != expected
                seconds["sending"].append(seconds_of(lambda: engines.submit("receive"), lambda: trainer.submit("send")))
                assert engines.run("engine_checksum") == expected
            if "offloading" in cases:
                seconds["offloading"].append(seconds_of(lambda: trainer.submit("offload_and_onload")))
                assert trainer.run("rank_checksum") == expected
            print(
                f"  round {number}, {side}:", {case: round(times[-1], 3) for case, times in seconds.items()}, flush=True
            )
        return {case: times[1:] for case, times in seconds.items()}


def run(*cases):
    cases = cases or tuple(TARGETS)
    with tempfile.TemporaryDirectory() as folder, released.unpacked() as release:
        model = Path(folder)
        print(f"The model has {released.make_model(model):,} parameters.")
        ours = measure("checkout", released.CHECKOUT, model, cases)
        theirs = measure("release", release, model, cases)
    for case in cases:
        name = f"turns, {case}: the release's seconds, over ours"
        yield comparison.median_ratio(name, theirs[case], ours[case], TARGETS[case])
