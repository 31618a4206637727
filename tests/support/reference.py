"""A reference implementation of training in plain torch and transformers, to compare the trainer with.

It processes one row at a time, without packing or sharding.
"""

import dataclasses
import functools

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row, Trajectory
from rljob.models.files import ModelFiles
from rljob.models.lora import Adapter
from rljob.training.messages import BackendSettings, TrainerConfig
from tests.support.recipes import algorithm

TEMPERATURE = 0.7
load = functools.partial(AutoModelForCausalLM.from_pretrained, attn_implementation="eager")


def config(folder, recipe=None, lora=None, **backend_settings):
    """Returns a `TrainerConfig` for the model in `folder`. By default, an episode's advantage is its reward."""
    recipe = recipe or algorithm(advantage={"baseline": "none"})
    adapter = Adapter(lora) if lora else None
    return TrainerConfig(
        ModelFiles(str(folder)), recipe, Distribution(TEMPERATURE), BackendSettings(**backend_settings), adapter, 32, 10
    )


def distributions(model, row, temperature=TEMPERATURE):
    """Returns the log-probabilities over the vocabulary at each sampled position of the row."""
    logits = model(torch.tensor(row.tokens_T).long()[None]).logits[0, :-1]
    return (logits[torch.tensor(row.sampled_T[1:])] / temperature).log_softmax(-1)


def log_pi(model, row):
    """Returns the log-probability of each sampled token of the row."""
    return distributions(model, row)[range(len(row.log_mu_N)), row.tokens_T[row.sampled_T].tolist()]


def episodes(folder, rewards, seed=0, noise=0.5):
    """Returns a random single-turn trajectory for each reward. Their lengths vary.

    The engine's log-probabilities differ from the model's by Gaussian noise, with `noise` as its standard deviation.
    """
    model = load(folder)
    rng = np.random.default_rng(seed)
    trajectories = []
    for reward in rewards:
        prompt_length = rng.integers(2, 20)
        reply_length = int(rng.integers(1, 12))
        row = Row.with_sampled_suffix(rng.integers(0, 250, prompt_length + reply_length), reply_length)
        log_mu = log_pi(model, row).detach().numpy() + rng.normal(0, noise, reply_length).astype(np.float32)
        trajectories.append(Trajectory("a", (dataclasses.replace(row, log_mu_N=log_mu),), (reply_length,), (reward,)))
    return trajectories


def episodes_with_shared_prefixes(folder, rewards, seed=0):
    """Returns a random trajectory for each reward, each of which shares a prefix with an earlier one.

    The shared prefix is a few tokens, the whole prompt, part of the reply, or the whole row.
    """
    model = load(folder)
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(len(rewards)):
        earlier_tokens = rows[rng.integers(number)].tokens_T if number else rng.integers(0, 250, 18)
        shared_length = [len(earlier_tokens), 2, len(earlier_tokens) - 2, len(earlier_tokens) // 2][number % 4]
        added_length = [0, 14, 3, 5][number % 4]
        tokens = [*earlier_tokens[:shared_length], *rng.integers(0, 250, added_length)]
        row = Row.with_sampled_suffix(tokens, int(rng.integers(1, len(tokens) // 2 + 1)))
        rows.append(dataclasses.replace(row, log_mu_N=log_pi(model, row).detach().numpy()))
    return [Trajectory("a", (row,), (len(row.log_mu_N),), (reward,)) for row, reward in zip(rows, rewards, strict=True)]


def loss(model, batch):
    """Returns the default algorithm's loss, for a batch that gets a single optimizer step."""
    total = 0
    for episode in batch:
        log_p = log_pi(model, episode.rows[0])
        weight = (log_p.detach() - torch.tensor(episode.rows[0].log_mu_N)).exp().clamp(max=2)
        total -= (weight * episode.turn_rewards[0] * log_p).sum()
    return total / tokens(batch)


def tokens(batch):
    """Returns the number of sampled tokens in the batch."""
    return sum(sum(episode.turn_lengths) for episode in batch)


def gradient(model, loss):
    """Returns the clipped gradient of `loss` by parameter name, and its norm before clipping."""
    model.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return gradients, float(norm)


def expected_gradient(folder, batch):
    """Returns the result of `gradient` for the default loss and the model in `folder`."""
    model = load(folder)
    return gradient(model, loss(model, batch))


def assert_close(actual, expected, tolerance=1e-3):
    """Asserts that each tensor is within a relative tolerance of the expected one.

    The tolerance is relative to the tensor's norm, or to a hundredth of the norm of all tensors if that is larger.
    """
    assert actual.keys() == expected.keys()
    total_norm = torch.cat([tensor.flatten() for tensor in expected.values()]).norm()
    assert total_norm > 0
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= tolerance * max(tensor.norm(), total_norm / 100), name
