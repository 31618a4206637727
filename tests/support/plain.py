"""Training written out with plain torch and transformers, one row at a time: what the trainer is compared with."""

import dataclasses

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row, Trajectory
from rljob.models.files import ModelFiles
from rljob.training.messages import Sharding, TrainerConfig
from tests.support.recipes import algorithm

TEMPERATURE = 0.7
load = AutoModelForCausalLM.from_pretrained


def config(folder, recipe=None, lora=None, **sharding):
    """By default, an episode's reward is its advantage."""
    recipe = recipe or algorithm(advantage={"baseline": "none"})
    return TrainerConfig(ModelFiles(str(folder)), recipe, Distribution(TEMPERATURE), Sharding(**sharding), lora, 32, 10)


def distributions(model, row, temperature=TEMPERATURE):
    logits = model(torch.tensor(row.tokens_T).long()[None]).logits[0, :-1]
    return (logits[torch.tensor(row.sampled_T[1:])] / temperature).log_softmax(-1)


def log_pi(model, row):
    return distributions(model, row)[range(len(row.log_mu_N)), row.tokens_T[row.sampled_T].tolist()]


def episodes(folder, rewards, seed=0, noise=0.5):
    """Of one turn and uneven lengths, sampled by an engine that was a little off."""
    model, chance, found = load(folder), np.random.default_rng(seed), []
    for reward in rewards:
        prompt, reply = chance.integers(2, 20), int(chance.integers(1, 12))
        row = Row.with_sampled_suffix(chance.integers(0, 250, prompt + reply), reply)
        log_mu = log_pi(model, row).detach().numpy() + chance.normal(0, noise, reply).astype(np.float32)
        found.append(Trajectory("a", (dataclasses.replace(row, log_mu_N=log_mu),), (reply,), (reward,)))
    return found


def relatives(folder, rewards, seed=0):
    """Each begins as some earlier one does: for a few tokens, for all of its prompt, into its reply, or to its end."""
    model, chance, rows = load(folder), np.random.default_rng(seed), []
    for number in range(len(rewards)):
        stem = rows[chance.integers(number)].tokens_T if number else chance.integers(0, 250, 18)
        kept = [len(stem), 2, len(stem) - 2, len(stem) // 2][number % 4]
        tokens = [*stem[:kept], *chance.integers(0, 250, [0, 14, 3, 5][number % 4])]
        row = Row.with_sampled_suffix(tokens, int(chance.integers(1, len(tokens) // 2 + 1)))
        rows.append(dataclasses.replace(row, log_mu_N=log_pi(model, row).detach().numpy()))
    return [Trajectory("a", (row,), (len(row.log_mu_N),), (reward,)) for row, reward in zip(rows, rewards, strict=True)]


def loss(model, batch):
    """The default recipe, with one optimizer step."""
    total = 0
    for episode in batch:
        log_p = log_pi(model, episode.rows[0])
        weight = (log_p.detach() - torch.tensor(episode.rows[0].log_mu_N)).exp().clamp(max=2)
        total -= (weight * episode.turn_rewards[0] * log_p).sum()
    return total / tokens(batch)


def tokens(batch):
    return sum(sum(episode.turn_lengths) for episode in batch)


def gradient(model, loss):
    """Clipped, and its norm before that."""
    model.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}, float(norm)


def expected_gradient(folder, batch):
    model = load(folder)
    return gradient(model, loss(model, batch))


def assert_close(found, expected, share=1e-3):
    """Each tensor to within a share of its own size, or of a hundredth of the whole's."""
    assert found.keys() == expected.keys()
    whole = torch.cat([each.flatten() for each in expected.values()]).norm()
    assert whole > 0
    for name, each in expected.items():
        assert (found[name] - each).norm() <= share * max(each.norm(), whole / 100), name
