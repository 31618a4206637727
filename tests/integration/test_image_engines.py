"""Both engines' log-probabilities after prompts with images, against transformers with the processor."""

import asyncio
import os
from unittest import mock

import pytest
import torch

from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput
from rljob.inference.engine import Decoding, EngineConfig, SampleRequest
from rljob.inference.transformers_engine import TransformersEngine
from rljob.inference.vllm_engine import VllmEngine
from tests.support import families, needs, vision
from tests.support.vision import ask, picture

CAT, DOG, WIDE = picture(1), picture(2), picture(3, (160, 40))
# This is longer than a block of vLLM's prefix cache.
QUESTION = "What does the picture show? Please answer in a word or two, and say nothing else."
CONVERSATIONS = [
    [ask(CAT, QUESTION)],
    [ask(DOG, QUESTION)],
    [ask(DOG, QUESTION), {"role": "assistant", "content": "A dog"}, ask(WIDE, "And these?", CAT, DOG)],
    [{"role": "user", "content": QUESTION}],
]


class Bench:
    def __init__(self, kind, folder, runner):
        self.folder, self.runner = folder, runner
        self.model = families.load(folder)

        async def start():
            return (VllmEngine if kind == "vllm" else TransformersEngine)(EngineConfig(vision.files(folder), 512))

        self.engine = runner.run(start())

    async def sample(self, prompts, tokens=6):
        requests = [
            SampleRequest(prompt, Decoding(Distribution(), tokens), seed) for seed, prompt in enumerate(prompts)
        ]
        return await asyncio.gather(*map(self.engine.generate, requests))

    @torch.no_grad()
    def assert_as_generated(self, messages, reply, earlier=()):
        """Asserts that transformers, going token by token after the messages and `earlier`, agrees with the reply."""
        self.model.model.rope_deltas = None  # Qwen's model would keep those of its last prompt with an image.
        output = self.model(**vision.plain_inputs(self.folder, messages), use_cache=True)
        expected = []
        for token in (*earlier, *reply.tokens):
            expected.append(output.logits[0, -1].log_softmax(-1)[token].item())
            output = self.model(input_ids=torch.tensor([[token]]), past_key_values=output.past_key_values)
        assert reply.log_probabilities == pytest.approx(expected[len(earlier) :], abs=2e-3)


@pytest.fixture(
    scope="module",
    params=[
        ("transformers", "Qwen3-VL"),
        ("transformers", "Gemma 3"),
        pytest.param(("vllm", "Qwen3-VL"), marks=pytest.mark.long),
        pytest.param(("vllm", "SmolVLM"), marks=pytest.mark.long),
    ],
    ids="-".join,
)
def bench(request, tmp_path_factory):
    kind, family = request.param
    if kind == "vllm":
        needs.vllm()
    with mock.patch.dict(os.environ), asyncio.Runner() as runner:
        started = Bench(kind, vision.save(tmp_path_factory.mktemp("model"), family), runner)
        yield started
        started.engine.close()


def test_each_prompt_is_answered_with_its_own_images_together_and_in_turn(bench):
    prompts = [vision.prompt_of(bench.folder, messages) for messages in CONVERSATIONS]
    in_turn = [reply for prompt in prompts for reply in bench.runner.run(bench.sample([prompt]))]
    together = bench.runner.run(bench.sample(prompts))

    assert prompts[0].tokens == prompts[1].tokens and in_turn[0] != in_turn[1]
    for messages, reply in zip(CONVERSATIONS * 2, in_turn + together, strict=True):
        bench.assert_as_generated(messages, reply)


def test_an_image_token_that_was_sampled_earlier_is_no_image(bench):
    prompt = vision.prompt_of(bench.folder, CONVERSATIONS[0])
    earlier = (70, bench.model.config.image_token_id, 71)
    [reply] = bench.runner.run(bench.sample([ModelInput(prompt.tokens + earlier, prompt.images)]))
    bench.assert_as_generated(CONVERSATIONS[0], reply, earlier)


def test_requests_with_images_outlive_the_clearing_of_vllms_caches(bench):
    """A weight update clears them. Requests that found their image in the prefix cache must then encode it."""
    if not isinstance(bench.engine, VllmEngine):
        pytest.skip("only vLLM takes weights while it samples")
    prompt = vision.prompt_of(bench.folder, CONVERSATIONS[0])

    async def sample_while_clearing():
        await bench.sample([prompt])
        samplings = []
        for _ in range(4):
            samplings.append(asyncio.create_task(bench.sample([prompt] * 2, tokens=150)))
            await asyncio.sleep(0.1)
            assert not samplings[-1].done()
            samplings.append(asyncio.create_task(bench.sample([prompt])))
            async with bench.engine._paused():
                pass
        return await asyncio.gather(*samplings)

    for replies in bench.runner.run(sample_while_clearing()):
        bench.assert_as_generated(CONVERSATIONS[0], replies[0])
