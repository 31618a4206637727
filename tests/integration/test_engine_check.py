"""The checks at the start of an attempt: the trainer and the engine against the model's reference attention."""

import asyncio
import math

import pytest
import torch

from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput, Row
from rljob.inference.engine import Decoding, EngineConfig, SampleRequest
from rljob.inference.transformers_engine import TransformersEngine
from rljob.jobs.language import model_plan
from rljob.models import network
from rljob.training import attention
from rljob.training.networks import Policy
from rljob.weights.broadcast import WeightBroadcast
from rljob_api.errors import Failure
from rljob_api.spec import LoraSpec, ModelSpec
from tests.support import families, reference, runs
from tests.support.families import FAMILIES, load

pytestmark = pytest.mark.usefixtures("in_fp32")


def assert_fails(folder, family, cause, model=None):
    job = families.write_job(folder, FAMILIES[family].save(folder / "source"), model)
    with pytest.raises(Failure, match=cause):
        runs.in_process(job, folder / "run")
    assert runs.status(folder / "run")["reason"] == "ModelMismatch" and runs.steps_done(folder / "run") == 0


@pytest.mark.parametrize(
    ("model", "skipped", "cause"),
    [
        ({"lora": {}}, "", "does not take the trainer's weights"),
        ({}, "layers.1.mlp", "or takes only some of the weights"),
    ],
)
def test_an_engine_that_skips_weights_fails_the_job(tmp_path, monkeypatch, model, skipped, cause):
    receive = WeightBroadcast.receive

    def receive_some(self, targets):
        return receive(self, {name: tensor.clone() if skipped in name else tensor for name, tensor in targets.items()})

    monkeypatch.setattr(WeightBroadcast, "receive", receive_some)
    assert_fails(tmp_path, "Llama 3", cause, model)


def test_a_mistake_that_shows_only_in_long_rows_fails_the_job(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES["Mistral"].text, "sliding_window", 100)
    monkeypatch.setattr(attention, "_sliding_window", lambda module: None)
    assert_fails(tmp_path, "Mistral", r"In a row of 224 tokens, the trainer's .* reference attention")


def test_an_attention_feature_that_the_default_kernel_drops_is_noticed(tmp_path, monkeypatch):
    """The trainer goes back to the model's own code. The engine, which still drops the cap, fails the job."""
    monkeypatch.setattr(network, "_attention_option", lambda config: {})
    assert_fails(tmp_path, "Gemma 2", "an engine's log-probabilities")
    assert "uses its own slower code" in runs.logs(tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "changes"),
    [("Gemma 2", {}), ("Gemma 2", {"attn_logit_softcapping": 50.0, "initializer_range": 0.5}), ("Phi-3", {})],
)
def test_trainer_and_engine_match_the_reference_for_a_short_row_beside_a_long_one(tmp_path, family, changes):
    settings = ModelSpec(name=str(FAMILIES[family].save(tmp_path, **changes)), maxLength=64)
    files = model_plan.read(settings, tmp_path, print, None, None).files
    engine = TransformersEngine(EngineConfig(files, 64))
    prompts = [tuple(range(5, 15)), tuple(range(50, 100))]

    async def sample():
        requests = [SampleRequest(ModelInput(prompt), Decoding(Distribution(), 8), 0) for prompt in prompts]
        return await asyncio.gather(*map(engine.generate, requests))

    replies = asyncio.run(sample())
    rows = [
        Row.with_sampled_suffix([*prompt, *reply.tokens], 8) for prompt, reply in zip(prompts, replies, strict=True)
    ]
    model = load(files.with_weights())
    expected = torch.cat(
        [reference.distributions(model, row, 1.0)[range(8), row.tokens_T[-8:].tolist()] for row in rows]
    )
    policy = Policy(network.load(files, bf16=False), torch.device("cpu"), Distribution(), False)
    policy.chunks_logits = False
    policy.pack(attention.supports_packing(policy.model, policy.device))
    trained = policy(rows) if policy.packs_rows else torch.cat([policy([row]) for row in rows])
    sampled = torch.tensor([value for reply in replies for value in reply.log_probabilities])
    for found in (trained[:, 0], sampled):
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("zero", "bf16", "lora"),
    [(1, False, None), (1, True, None), (2, False, None), (3, False, None), (3, True, None), (3, True, {"rank": 4})],
)
def test_the_trial_update_is_undone_exactly(ranks, tiny_model, zero, bf16, lora):
    settings = lora and LoraSpec.model_validate(lora | {"targetModules": ["q_proj", "down_proj"]})
    ranks(2).start(reference.config(tiny_model, lora=settings, zero=zero, bf16=bf16))
    [part] = ranks(2).call("export_parts")
    before = ranks(2).dump(), ranks(2).call("dump", part)
    ranks(2).call("start_trial_update")
    assert ranks(2).call("dump", part) != before[1]
    measured = ranks(2).call("finish_trial_update", [Row.with_sampled_suffix(range(30), 20)])
    assert (ranks(2).dump(), ranks(2).call("dump", part)) == before
    assert math.dist(measured.updated, measured.reference) < math.dist(measured.updated, measured.original) / 5
