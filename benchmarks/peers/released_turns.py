"""The release's side of `benchmarks.turns`. It imports the release's packages."""

import asyncio
from types import SimpleNamespace

import numpy as np
import torch
from rljob.inference.with_transformers import TransformersEngine
from rljob.training.rows import Row, Trajectory
from rljob.training.transfer import Seat

from benchmarks import checksum
from benchmarks.peers import released_rank
from rljob.inference.engine import EngineConfig
from rljob.models.files import ModelFiles

process = SimpleNamespace()


def start_rank(number, address, ranks, model, gpu):
    process.rank = released_rank.start(address, number, ranks, model, gpu, zero=2, bf16=True)


def start_engine(number, model, gpu):
    process.engine = TransformersEngine(EngineConfig(ModelFiles(str(model)), 32, bf16=True, gpus=int(gpu)))


def connect_rank(number, address, ranks):
    process.rank.open_channel(Seat(address, 0, 1 + ranks))


def connect_engine(number, address, ranks):
    asyncio.run(process.engine.join(Seat(address, 1 + number, 1 + ranks)))


def step(number):
    rows = [Row.ending_in(np.arange(start, start + 8), 4) for start in range(2)]
    process.rank.learn([[Trajectory("a", (row,), (4,), (1.0,)) for row in rows]], 1)


def offload_and_onload(number):
    process.rank.park(but_weights=True)
    process.rank.park(but_weights=False)
    process.rank.fetch()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def send(number):
    process.rank.send_weights(as_in_files=False)


def receive(number):
    asyncio.run(process.engine.receive_weights(1))


def rank_checksum(number):
    return checksum.of_model(process.rank.trainers["policy"].network.model)


def engine_checksum(number):
    return checksum.of_model(process.engine._model)
