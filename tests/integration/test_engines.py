"""One suite for both engines."""

import asyncio
import dataclasses
import os
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from rljob import machine
from rljob.algorithms.distribution import Distribution
from rljob.algorithms.losses import on_policy_loss
from rljob.inference.engine import Decoding, EngineConfig, Request
from rljob.inference.with_transformers import TransformersEngine
from rljob.inference.with_vllm import VllmEngine
from rljob.models.chat import Chat
from rljob.models.files import ModelFiles
from rljob.rollout.episodes import Turn, rows_of
from rljob.training import forward
from rljob.training.messages import TrainerConfig
from rljob_api.spec import Model
from tests.support import needs
from tests.support.ranks import LOOPBACK, Ranks, call


class Bench:
    def __init__(self, kind, folder, runner):
        self.kind, self.runner = kind, runner
        self.chat = Chat(folder, Model(name="tiny"))
        self.model = AutoModelForCausalLM.from_pretrained(folder)

        async def start():
            return (VllmEngine if kind == "vllm" else TransformersEngine)(EngineConfig(ModelFiles(str(folder)), 256))

        self.engine = runner.run(start())

    def prompt(self, text):
        return tuple(self.chat.encode(self.chat.render([{"role": "user", "content": text}])))

    def sample(self, prompts, decoding, seeds=None):
        requests = [
            Request(prompt, decoding, seed) for prompt, seed in zip(prompts, seeds or range(len(prompts)), strict=True)
        ]

        async def together():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return [Turn(prompt, reply) for prompt, reply in zip(prompts, self.runner.run(together()), strict=True)]

    def largest_gap(self, turns, distribution):
        """Between the engine's log-probabilities and the trainer's."""
        rows = [row for turn in turns for row in rows_of([turn], 1.0)]
        with torch.no_grad():
            log_pi = forward.log_probabilities(self.model, rows, distribution, torch.device("cpu"))
        return np.abs(log_pi.numpy() - np.concatenate([row.log_mu_N for row in rows])).max()


@pytest.fixture(scope="module", params=["transformers", "vllm"])
def bench(request, tiny_model):
    if request.param == "vllm":
        needs.vllm()
    with mock.patch.dict(os.environ), asyncio.Runner() as runner:
        machine.use_interface_of(LOOPBACK)
        started = Bench(request.param, tiny_model, runner)
        yield started
        if request.param == "vllm":
            started.engine.close()


@pytest.mark.parametrize(
    "distribution",
    [
        Distribution(),
        Distribution(0.7),
        Distribution(1.3, top_k=3),
        Distribution(1.0, top_p=0.6),
        Distribution(1.5, 6, 0.7),
    ],
)
def test_log_probabilities_are_the_trainers(bench, distribution):
    prompts = [bench.prompt("7" * length + " aaaa") for length in (1, 1, 9, 30, 4)]
    turns = bench.sample(prompts, Decoding(distribution, 12))
    assert bench.largest_gap(turns, distribution) < 2e-3


def test_a_groups_members_differ_and_a_seed_repeats(bench):
    prompts, decoding = [bench.prompt("100 aaaa")] * 32, Decoding(Distribution(), 1)
    first, again = bench.sample(prompts, decoding), bench.sample(prompts, decoding)
    # The model's generation_config.json would allow only two.
    assert {bench.chat.decode(turn.reply.tokens) for turn in first} >= set("1234")
    assert [turn.reply.tokens for turn in first] == [turn.reply.tokens for turn in again]


def test_temperature_zero_takes_the_likeliest_token(bench):
    prompt = bench.prompt("123 cccc")
    [turn] = bench.sample([prompt], Decoding(Distribution(0), 1))
    assert turn.reply.tokens == (int(bench.model(torch.tensor([prompt])).logits[0, -1].argmax()),)


def test_the_second_end_token_stops_a_reply_and_is_kept(bench):
    end = bench.chat.tokenizer.convert_tokens_to_ids("<|end|>")
    [turn] = bench.sample([bench.prompt("100 aaaa")], Decoding(Distribution(0), 2, bench.chat.end_tokens))
    assert (turn.reply.tokens[1:], turn.reply.stop_reason) == ((end,), "stop")
    assert bench.chat.decode(turn.reply.tokens) in list("1234")


def test_a_reply_that_runs_out_gets_no_end_token(bench):
    [turn] = bench.sample([bench.prompt("100 aaaa")], Decoding(Distribution(0), 1, bench.chat.end_tokens))
    assert (len(turn.reply.tokens), turn.reply.stop_reason) == (1, "length")


def test_a_stop_string_ends_a_reply_and_is_kept(bench):
    [turn] = bench.sample([bench.prompt("100 bbbb")], Decoding(Distribution(0), 10, stop=("<|end|>b",)))
    assert (bench.chat.decode(turn.reply.tokens)[1:], turn.reply.stop_reason) == ("<|end|>b", "stop")


def test_replies_of_different_lengths_share_a_batch(bench):
    distribution = Distribution(2.0)
    prompts = [bench.prompt("1" * (number % 7) + " dddd") for number in range(80)]
    turns = bench.sample(prompts, Decoding(distribution, 8, bench.chat.end_tokens))
    assert len({len(turn.reply.tokens) for turn in turns}) > 2
    assert bench.largest_gap(turns, distribution) < 2e-3


def test_engine_and_trainer_agree_after_a_large_update(bench, tiny_model):
    """The prompt fills whole blocks of the prefix cache, and the model's embeddings are tied."""
    distribution, prompts = Distribution(), [bench.prompt("1234567890" * 10 + " aaaa")] * 4
    before = bench.sample(prompts, Decoding(distribution, 6))
    ranks = Ranks(2)
    try:
        ranks.start(TrainerConfig(ModelFiles(str(tiny_model)), on_policy_loss, distribution, 0.02, zero=3))
        opening = ranks.submit(call, "open_channel", ranks.seats[0])
        bench.runner.run(bench.engine.join(dataclasses.replace(ranks.seats[0], rank=1)))
        assert [each.result() for each in opening] == [None, None]
        for version in (1, 2):
            ranks.call("learn", [row for turn in before for row in rows_of([turn], -1.0)])
            sending = ranks.submit(call, "send_weights", bench.kind == "vllm")
            bench.runner.run(bench.engine.receive_weights(version))
            assert [each.result() for each in sending] == [None, None]
            [part] = ranks.call("export_parts")
            bench.model.load_state_dict(safetensors.torch.load(ranks.call("dump", part)), strict=False)

            after = bench.sample(prompts, Decoding(distribution, 6))
            assert bench.largest_gap(before, distribution) > 0.5
            assert bench.largest_gap(after, distribution) < 2e-3
            assert {turn.reply.version for turn in after} == {version}
    finally:
        ranks.close()
