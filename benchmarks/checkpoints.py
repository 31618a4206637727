"""Compares the pause of a save with the last release's, and counts the bytes that a resume moves.

Two bf16 ranks train a random model of 313 million parameters. Our pause includes the slowdown from the writes that
start during it, while the release's ranks write nothing. The kernel counts the bytes. The cases are `zero2` and
`zero3`.
"""

import contextlib
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import released
from rljob.episodes import Row, Trajectory
from tests.support import checkpoints, ranks, reference

RANKS = 2
SAVES = 3
ZERO_STAGES = {"zero2": 2, "zero3": 3}
MAX_RECEIVED_SHARE = 1.2
# The driver and the ranks also read the manifest and each other's messages.
MAX_READ_SHARE = 1.001


def released_pauses(folder, zero):
    """Returns the seconds of each of the release's pauses, and the size of its checkpoint."""
    with (
        released.unpacked() as tree,
        contextlib.closing(released.Processes(tree, "benchmarks.peers.released_saving", RANKS)) as processes,
    ):
        processes.run("start", str(folder / f"rendezvous-{zero}"), RANKS, folder / "model", zero)
        saves = [processes.run("pause") for _ in range(SAVES)]
    return [max(seconds for seconds, _ in save) for save in saves], sum(size for _, size in saves[0])


def our_pauses(trainer, location):
    """Returns the seconds of each pause, and the last checkpoint."""
    driver = checkpoints.driver_of(trainer, location)
    pauses = []
    for step in range(1, SAVES + 1):
        shutil.rmtree(location / "checkpoints", ignore_errors=True)  # This bounds the disk that the benchmark needs.
        started = time.perf_counter()
        driver.start_save({"policy": 1}, step)
        pauses.append(time.perf_counter() - started)
        checkpoint = driver.finish_save()
        print(f"A save took {time.perf_counter() - started:.1f} s, with its writes.")
    return pauses, checkpoint


def measure(folder, zero):
    theirs, their_size = released_pauses(folder, zero)
    with contextlib.closing(ranks.Ranks(RANKS)) as trainer:
        trainer.start(reference.config(folder / "model", zero=zero, bf16=True))
        rows = [Row.with_sampled_suffix(np.arange(start, start + 8), 4) for start in range(RANKS)]
        trainer.learn([Trajectory("a", (row,), (4,), (1.0,)) for row in rows])
        ours, checkpoint = our_pauses(trainer, folder / f"run-{zero}")
        started = time.perf_counter()
        read_by_driver, by_rank = checkpoints.count_bytes_of_restore(trainer, checkpoint)
        resume_seconds = time.perf_counter() - started
    size = sum(checksum.bytes for checksum in checkpoint.manifest.files.values())
    assert abs(size / their_size - 1) < 0.001, "both must save the same state"
    read = (read_by_driver + sum(read for read, _ in by_rank)) / size
    received = max(map(sum, by_rank)) / (size / RANKS)
    print(
        f"ZeRO-{zero}, {size / 1e9:.2f} GB. Pauses: ours {np.round(ours, 2)} s, the release's {np.round(theirs, 2)} s."
    )
    print(f"A resume took {resume_seconds:.1f} s and read {read:.5f} of it. A rank got {received:.4f} of its share.")
    yield {
        "name": f"pause of a save, ZeRO-{zero}: the release's, over ours",
        "ratio": statistics.median(theirs) / statistics.median(ours),
        "spread": (min(theirs) / max(ours), max(theirs) / min(ours)),
        "target": 5,
    }
    yield {
        "name": f"resume, ZeRO-{zero}: {MAX_READ_SHARE} times the checkpoint, over the bytes read",
        "ratio": MAX_READ_SHARE / read,
        "target": 1,
    }
    yield {
        "name": f"resume, ZeRO-{zero}: {MAX_RECEIVED_SHARE} times a rank's share, over the bytes it gets",
        "ratio": MAX_RECEIVED_SHARE / received,
        "target": 1,
    }


def run(*cases):
    with tempfile.TemporaryDirectory() as folder:
        released.make_model(Path(folder, "model"))
        for case in cases or ZERO_STAGES:
            yield from measure(Path(folder), ZERO_STAGES[case])
