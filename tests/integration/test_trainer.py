"""The real DeepSpeed, against a gradient worked out with plain torch."""

import dataclasses

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from rljob.algorithms.distribution import Distribution
from rljob.algorithms.losses import on_policy_loss
from rljob.models.files import ModelFiles
from rljob.training.messages import TrainerConfig
from rljob.training.rows import Row
from rljob_api.errors import Failure
from tests.support.ranks import Ranks

TEMPERATURE = 0.7
ADAM_BETA = 0.9


@pytest.fixture(scope="module")
def ranks():
    started = {size: Ranks(size) for size in (1, 3)}
    yield started
    for each in started.values():
        each.close()


@pytest.fixture(scope="module")
def config(tiny_model):
    return TrainerConfig(ModelFiles(str(tiny_model)), on_policy_loss, Distribution(TEMPERATURE), learning_rate=1e-3)


def log_pi(model, row):
    tokens = torch.tensor(row.tokens_T).long()
    every = (model(tokens[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)
    return every[torch.arange(len(tokens) - 1), tokens[1:]][torch.tensor(row.sampled_T[1:])]


def make_rows(tiny_model, advantages, seed=0):
    """Of uneven lengths, sampled by an engine that was a little off."""
    model, chance, rows = AutoModelForCausalLM.from_pretrained(tiny_model), np.random.default_rng(seed), []
    for advantage in advantages:
        prompt, reply = chance.integers(2, 20), chance.integers(1, 12)
        tokens, sampled = chance.integers(0, 250, prompt + reply, np.int32), np.arange(prompt + reply) >= prompt
        row = Row(tokens, sampled, np.zeros(reply, np.float32), np.full(reply, advantage, np.float32))
        log_mu = log_pi(model, row).detach().numpy() + chance.normal(0, 0.5, reply).astype(np.float32)
        rows.append(dataclasses.replace(row, log_mu_N=log_mu))
    return rows


def expected_gradient(tiny_model, rows):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    total = 0
    for row in rows:
        log_p = log_pi(model, row)
        weight = (log_p.detach() - torch.tensor(row.log_mu_N)).exp().clamp(max=2)
        total -= (weight * torch.tensor(row.advantages_N) * log_p).sum()
    (total / sum(len(row.log_mu_N) for row in rows)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return {name: parameter.grad for name, parameter in model.named_parameters()}, float(norm)


def tensors(files, kind):
    return {
        name: each
        for part, file in files.items()
        if part.kind == kind
        for name, each in safetensors.torch.load(file).items()
    }


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(("size", "micro_batch_tokens"), [(1, 4096), (1, 1), (3, 1)])
def test_gradient_is_the_same_however_the_step_is_split(ranks, config, tiny_model, zero, size, micro_batch_tokens):
    rows = make_rows(tiny_model, [0.05, -0.02, 0.0, 0.03, 0.0, -0.04, 0.01])
    expected, norm = expected_gradient(tiny_model, rows)
    assert 0 < norm < 1, "clipping would hide a wrong scale"

    ranks[size].start(dataclasses.replace(config, zero=zero, micro_batch_tokens=micro_batch_tokens))
    stats = ranks[size].call("learn", rows)

    # After one step, Adam's first moment is the gradient times 1 - beta.
    found = {name: moment / (1 - ADAM_BETA) for name, moment in tensors(ranks[size].dump(), "exp_avg").items()}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
    assert stats.gradient_norm == pytest.approx(norm, rel=1e-3)
    assert (stats.rows_trained, stats.tokens) == (5, sum(len(row.log_mu_N) for row in rows))


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_bf16_keeps_fp32_master_weights_and_clips(ranks, config, tiny_model, zero):
    rows = make_rows(tiny_model, [5, -2, 3, -4])
    expected, norm = expected_gradient(tiny_model, rows)
    assert norm > 2
    ranks[3].start(dataclasses.replace(config, zero=zero, bf16=True, learning_rate=1e-6, micro_batch_tokens=1))
    before = tensors(ranks[3].dump(), "weights")
    ranks[3].call("learn", rows)
    after = ranks[3].dump()

    found = torch.cat([tensors(after, "exp_avg")[name].flatten() for name in expected]) / (1 - ADAM_BETA)
    assert (found - torch.cat([each.flatten() for each in expected.values()])).norm() < 0.1
    # bf16 alone could not hold so small a change of a weight near 1.
    moved = (tensors(after, "weights")["model.norm.weight"] - before["model.norm.weight"]).abs()
    assert 0 < moved.max() < 2e-6


@pytest.mark.parametrize(
    ("first", "second", "bf16"),
    [
        ((1, 2), (3, 3), False),
        ((3, 3), (1, 1), False),
        ((3, 1), (3, 2), False),
        ((3, 1), (3, 1), True),
        ((3, 2), (3, 2), True),
        ((3, 3), (3, 3), True),
    ],
)
def test_state_resumes_on_other_ranks_and_stages(ranks, config, tiny_model, first, second, bf16):
    batches = [make_rows(tiny_model, [0.5, -0.5, 0.2, -0.1], seed) for seed in range(3)]
    old, new = ranks[first[0]], ranks[second[0]]
    old.start(dataclasses.replace(config, zero=first[1], bf16=bf16))
    old.call("learn", batches[0])
    updates = old.call("learn", batches[1]).updates
    saved = old.dump()
    old.call("learn", batches[2])
    expected = old.dump()

    new.start(dataclasses.replace(config, zero=second[1], bf16=bf16))
    for part, file in saved.items():
        new.call("load", part.kind, file)
        if part.kind == "weights":
            new.call("weights_loaded", updates)
    new.call("learn", batches[2])

    found = new.dump()
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(tensors(found, kind), tensors(expected, kind), rtol=1e-3, atol=2e-6)


def test_a_step_with_nothing_to_learn_changes_no_weight_and_still_measures(ranks, config, tiny_model):
    ranks[3].start(dataclasses.replace(config, zero=3))
    ranks[3].call("learn", make_rows(tiny_model, [1, -1]))
    before = ranks[3].dump()
    stats = ranks[3].call("learn", make_rows(tiny_model, [0, 0]))
    assert ranks[3].dump() == before
    assert (stats.updates, stats.rows_trained, stats.gradient_norm) == (1, 0, 0)
    assert stats.mismatch > 0
    assert ranks[3].call("learn", []).tokens == 0
    assert ranks[3].call("learn", make_rows(tiny_model, [1, -1])).updates == 2


def test_a_loss_that_is_not_finite_never_reaches_the_weights(ranks, config, tiny_model):
    ranks[1].start(config)
    before = ranks[1].dump()
    with pytest.raises(Failure, match="not finite"):
        ranks[1].call("learn", make_rows(tiny_model, [np.inf, 1]))
    assert ranks[1].dump() == before
