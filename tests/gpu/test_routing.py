"""Routing replay on a GPU, from the transformers engine to a trainer with bf16 and fused kernels."""

import contextlib
import dataclasses
import os

import pytest

from rljob.inference.engine import EngineConfig
from rljob.inference.transformers_engine import TransformersEngine
from rljob.models.files import ModelFiles
from tests.support import ranks, reference, routing

pytestmark = pytest.mark.gpu
GPU = not os.environ.get("RLJOB_GPU_REHEARSAL")


def test_the_trainer_picks_the_engines_experts_after_its_router_is_perturbed(tmp_path):
    folder = routing.make_model(tmp_path)
    engine = TransformersEngine(EngineConfig(ModelFiles(str(folder)), 64, bf16=True, gpus=int(GPU)))
    batch = routing.episodes(engine, [0.05, -0.02, 0.03, -0.04])
    engine.close()
    with contextlib.closing(ranks.Ranks(1, gpus=GPU)) as rank:
        rank.start(dataclasses.replace(reference.config(folder, bf16=True, gradient_checkpointing=True), gpu=GPU))
        assert rank.call("start_routing_replay", routing.rows_of(batch)) is None
        model = routing.perturb_the_trainers_routers(rank, folder)
        metrics, passes = rank.run(routing.learn_and_observe, batch)
        gradient = rank.gradient()
    assert routing.share_routed_as_the_engine_did(passes) == 1
    assert metrics["routingMismatch"] > 0.2
    reference.assert_close(gradient, routing.expected_gradient(model, batch), 0.15)
