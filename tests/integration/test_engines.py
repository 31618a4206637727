"""One suite for both engines."""

import asyncio
import contextlib
import os
import random
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from rljob import machine
from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput, Trajectory, Turn, to_rows
from rljob.inference.engine import Decoding, EngineConfig, SampleRequest, ScoreRequest
from rljob.inference.transformers_engine import TransformersEngine
from rljob.inference.vllm_engine import VllmEngine
from rljob.models.chat import ChatTokenizer
from rljob.models.files import ModelFiles
from rljob.models.lora import Adapter
from rljob.training.networks import Policy
from rljob.weights.rendezvous import GroupRank, Rendezvous
from rljob_api.errors import Failure
from rljob_api.spec import LoraSpec, ModelSpec
from tests.support import needs, reference
from tests.support.ranks import LOOPBACK, call
from tests.support.recipes import algorithm
from tests.support.turns import unmap_weights

LARGE_GAP = 0.5


class Bench:
    def __init__(self, kind, folder, runner, lora, arguments):
        self.kind, self.folder, self.runner, self.lora = kind, folder, runner, lora
        self.ranks, self.version = None, 0
        self.chat = ChatTokenizer(folder, ModelSpec(name="tiny"))
        self.model = AutoModelForCausalLM.from_pretrained(folder)

        async def start():
            config = EngineConfig(ModelFiles(str(folder)), 512, lora=lora and Adapter(lora), arguments=arguments)
            return (VllmEngine if kind == "vllm" else TransformersEngine)(config)

        self.engine = runner.run(start())

    def prompt(self, text):
        return ModelInput(tuple(self.chat.encode(self.chat.render([{"role": "user", "content": text}]))))

    def sample(self, prompts, decoding, seeds=None):
        requests = [
            SampleRequest(prompt, decoding, seed)
            for prompt, seed in zip(prompts, seeds or range(len(prompts)), strict=True)
        ]

        async def together():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return [Turn.create(prompt, reply) for prompt, reply in zip(prompts, self.runner.run(together()), strict=True)]

    def largest_gap(self, turns, distribution):
        """Returns the largest difference between the engine's log-probabilities and the trainer's."""
        rows = [row for turn in turns for row in to_rows([turn])]
        policy = Policy(self.model, torch.device("cpu"), distribution, False)
        with torch.no_grad():
            log_pi = torch.cat([policy([row])[:, 0] for row in rows])
        return np.abs(log_pi.numpy() - np.concatenate([row.log_mu_N for row in rows])).max()

    def connect(self, ranks, colocated=False):
        self.ranks, self._rendezvous = ranks, Rendezvous(LOOPBACK)
        recipe = algorithm(advantage={"baseline": "none"}, learningRate=0.02)
        ranks.start(reference.config(self.folder, recipe, self.lora and self.lora.updated(merge=True), zero=3))
        receiver = GroupRank(self._rendezvous.address, 1, 2, colocated=colocated)
        sender = receiver if colocated else GroupRank(self._rendezvous.address, 0, 2)
        opening = ranks.pools[0].submit(call, None, "connect_engines", sender)
        self.runner.run(self.engine.join(receiver))
        assert opening.result() == ("through shared host memory" if colocated else "over gloo")
        self.runner.run(self.publish())

    def unlearn(self, turns, distribution):
        """A large update, which `self.model` gets and the engine does not yet. One step's size varies with the CPU."""
        batch = [Trajectory("a", tuple(to_rows([turn])), (len(turn.reply.tokens),), (-1.0,)) for turn in turns]
        for _ in range(5):
            self.ranks.learn(batch)
            [part] = self.ranks.call("export_parts")
            self.model.load_state_dict(safetensors.torch.load(self.ranks.call("dump", part)), strict=False)
            if self.largest_gap(turns, distribution) > LARGE_GAP:
                return

    async def publish(self):
        self.version += 1
        sending = self.ranks.submit(call, "send_weights", self.kind == "vllm")
        await self.engine.receive_weights(self.version)
        assert [future.result() for future in sending] == [None, None]


@contextlib.contextmanager
def started(kind, folder, lora=None, **arguments):
    if kind == "vllm":
        needs.vllm()
    with mock.patch.dict(os.environ), asyncio.Runner() as runner:
        machine.use_interface_of(LOOPBACK)
        bench = Bench(kind, folder, runner, lora, arguments)
        try:
            yield bench
        finally:
            if kind == "vllm":
                bench.engine.close()


@pytest.fixture(scope="module", params=["transformers", "vllm"])
def bench(request, tiny_model):
    arguments = {"worker_cls": "tests.support.sleeping_worker.SleepingWorker"} if request.param == "vllm" else {}
    with started(request.param, tiny_model, **arguments) as bench:
        yield bench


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


def test_prompts_that_take_several_passes_are_read(bench):
    """Together they are longer than the 4,096 tokens that vLLM reads at once on a CPU."""
    turns = bench.sample([bench.prompt(f"{number} " + "7" * 490) for number in range(10)], Decoding(Distribution(), 2))
    assert bench.largest_gap(turns, Distribution()) < 2e-3


def test_scores_are_the_models_own_log_probabilities(bench):
    """The sequences repeat, which a prefix cache would skip. They are as short and as long as an engine allows."""
    rng = np.random.default_rng(0)
    sequences = [tuple(rng.integers(0, 250, length).tolist()) for length in (2, 70, *[512] * 5)] * 2
    requests = [ScoreRequest(ModelInput(tokens), tuple(range(len(tokens) - 1, 0, -3))[::-1]) for tokens in sequences]

    async def together():
        return await asyncio.gather(*map(bench.engine.score, requests))

    for request, scores in zip(requests, bench.runner.run(together()), strict=True):
        tokens = torch.tensor(request.sequence.tokens)
        log_p = bench.model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        assert scores == pytest.approx([log_p[position - 1].item() for position in request.positions], abs=2e-3)


def test_a_groups_members_differ_and_a_seed_repeats(bench):
    prompts, decoding = [bench.prompt("100 aaaa")] * 32, Decoding(Distribution(), 1)
    first, again = bench.sample(prompts, decoding), bench.sample(prompts, decoding)
    # The model's generation_config.json would allow only two.
    assert {bench.chat.decode(turn.reply.tokens) for turn in first} >= set("1234")
    assert [turn.reply.tokens for turn in first] == [turn.reply.tokens for turn in again]


def test_temperature_zero_takes_the_likeliest_token(bench):
    prompt = bench.prompt("123 cccc")
    [turn] = bench.sample([prompt], Decoding(Distribution(0), 1))
    assert turn.reply.tokens == (int(bench.model(torch.tensor([prompt.tokens])).logits[0, -1].argmax()),)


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


@pytest.mark.parametrize("bf16", [False, True])
def test_with_transformers_a_reply_does_not_depend_on_its_batch(tiny_model, bf16):
    async def replies(requests):
        return dict(zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True))

    engine, rng = TransformersEngine(EngineConfig(ModelFiles(str(tiny_model)), 512, bf16, 2)), random.Random(0)
    prompts = [ModelInput(tuple(rng.choices(range(256), k=rng.randrange(1, 70)))) for _ in range(12)]
    requests = [
        SampleRequest(prompt, Decoding(Distribution(2.0), 1 + seed % 7), seed)
        for seed, prompt in enumerate(prompts * 4)
    ]
    together = asyncio.run(replies(requests))
    for size in (1, 2, 11):
        assert asyncio.run(replies(rng.sample(requests, size))).items() <= together.items()


def follows_the_trainer(bench, ranks, colocated=False):
    """The prompt fills whole blocks of the prefix cache, and the model's embeddings are tied."""
    # Hot enough that a model which one update has made certain still has something to unlearn.
    distribution, prompts = Distribution(2.0), [bench.prompt("1234567890" * 10 + " aaaa")] * 4
    bench.connect(ranks, colocated)

    async def while_it_samples():
        long = asyncio.create_task(bench.engine.generate(SampleRequest(prompts[0], Decoding(distribution, 400), 0)))
        await bench.engine.generate(SampleRequest(prompts[0], Decoding(Distribution(0), 1), 0))
        await asyncio.sleep(0.05)
        assert not long.done()
        await bench.publish()
        reply = await long
        assert (len(reply.tokens), reply.version) == (400, bench.version - 1)

    async def in_turns():
        await bench.engine.sleep()
        await bench.engine.wake(only_weights=True)
        await bench.publish()
        await bench.engine.wake(only_weights=False)

    for update in (bench.publish, while_it_samples, in_turns):
        before = bench.sample(prompts, Decoding(distribution, 6))
        bench.unlearn(before, distribution)
        bench.runner.run(update())
        after = bench.sample(prompts, Decoding(distribution, 6))
        assert bench.largest_gap(before, distribution) > LARGE_GAP
        assert bench.largest_gap(after, distribution) < 2e-3
        assert {turn.reply.version for turn in after} == {bench.version}


def test_engine_and_trainer_agree_after_a_large_update(bench, ranks):
    follows_the_trainer(bench, ranks(2))


def test_a_colocated_engine_drops_its_weights_as_it_sleeps_and_gets_them_back(bench, ranks):
    bench.model = AutoModelForCausalLM.from_pretrained(bench.folder)
    bench.connect(ranks(2), colocated=True)
    if bench.kind == "transformers":
        unmap_weights(bench.engine)
    distribution, prompts = Distribution(), [bench.prompt("100 aaaa")] * 2
    for is_sent_again in (False, True):
        bench.runner.run(bench.engine.sleep())
        bench.runner.run(bench.engine.wake(only_weights=True))
        if is_sent_again:
            bench.runner.run(bench.publish())
        bench.runner.run(bench.engine.wake(only_weights=False))
        gap = bench.largest_gap(bench.sample(prompts, Decoding(distribution, 4)), distribution)
        assert (gap < 2e-3) == is_sent_again


@pytest.mark.parametrize("kind", ["transformers", pytest.param("vllm", marks=pytest.mark.long)])
def test_engine_and_trainer_agree_after_a_large_update_of_an_adapter(kind, tiny_model, ranks):
    lora = LoraSpec.model_validate({"rank": 4, "targetModules": ["q_proj", "k_proj", "o_proj", "up_proj", "down_proj"]})
    with started(kind, tiny_model, lora) as bench:
        follows_the_trainer(bench, ranks(2))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"kv_cache_memory_bytes": 1000}, "ValueError: No available memory for the cache"),
        # Workers with processes of their own, as with several GPUs.
        ({"distributed_executor_backend": "mp", "worker_cls": "absent.Worker"}, r"ModuleNotFoundError: .*'absent'"),
    ],
)
@pytest.mark.long
def test_vllm_that_cannot_start_is_quoted(tiny_model, arguments, error):
    with pytest.raises(Failure, match=f"could not start: {error}"), started("vllm", tiny_model, **arguments):
        pass


@pytest.mark.long
def test_vllm_that_ends_while_it_samples_is_quoted(long_context_model):
    """Its CPU kernels have none for this model's heads, which it finds at the first request."""
    with started("vllm", long_context_model) as bench:
        assert bench.engine.failure() is None
        with pytest.raises(Exception, match="See stack trace"):
            bench.sample([bench.prompt("1 aaaa")], Decoding(Distribution(), 1))
        assert "has ended with RuntimeError: Unsupported CPU attention" in bench.engine.failure()
