"""The checkout's side of `benchmarks.turns`: the functions that run in its ranks' and engines' processes."""

import asyncio
import dataclasses
from types import SimpleNamespace

import numpy as np

from benchmarks import checksum
from rljob.episodes import Row, Trajectory
from rljob.inference.engine import EngineConfig
from rljob.inference.transformers_engine import TransformersEngine
from rljob.models.files import ModelFiles
from rljob.training.rank import TrainerRank
from rljob.weights.rendezvous import GroupRank
from tests.support import reference

process = SimpleNamespace()


def start_rank(number, address, ranks, model, gpu):
    config = dataclasses.replace(reference.config(model, zero=2, bf16=True), gpu=gpu)
    process.rank = TrainerRank(config, GroupRank(address, number, ranks))


def start_engine(number, model, gpu):
    process.engine = TransformersEngine(EngineConfig(ModelFiles(str(model)), 32, bf16=True, gpus=int(gpu)))


def connect_rank(number, address, ranks):
    transport = process.rank.connect_engines(GroupRank(address, 1 + number, 1 + ranks, colocated=True))
    assert transport in ("by CUDA IPC", "through shared host memory"), transport


def connect_engine(number, address, ranks):
    asyncio.run(process.engine.join(GroupRank(address, 1 + number, 1 + ranks, colocated=True)))


def step(number):
    rows = [Row.with_sampled_suffix(np.arange(start, start + 8), 4) for start in range(2)]
    process.rank.learn([[Trajectory("a", (row,), (4,), (1.0,)) for row in rows]], 1)


def offload_and_onload(number):
    process.rank.offload(keep_weights=True)
    process.rank.offload(keep_weights=False)
    process.rank.onload()


def send(number):
    process.rank.send_weights(file_layout=False)


def receive(number):
    asyncio.run(process.engine.receive_weights(1))


def rank_checksum(number):
    return checksum.of_model(process.rank.trainers["policy"].network.model)


def engine_checksum(number):
    return checksum.of_model(process.engine._model)
