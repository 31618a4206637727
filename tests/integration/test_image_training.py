"""The trainer's log-probabilities and gradients for rows with images, against transformers with the processor."""

import dataclasses
import functools

import pytest
import torch

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row, Trajectory
from rljob.models import network, structure
from rljob.training import blockwise_attention
from rljob.training.image_inputs import ImageInputs
from rljob.training.networks import Policy
from rljob_api.spec import LoraSpec
from tests.support import families, reference, vision
from tests.support.recipes import algorithm
from tests.support.vision import ask, picture

CAT, DOG, WIDE = picture(1), picture(2), picture(3, (160, 40))
CPU = torch.device("cpu")
# Two that differ only in their image, one that is the same as another, a second turn with more images, and only text.
CONVERSATIONS = [
    [ask("Look.", CAT, "What is it?")],
    [ask("Look.", DOG, "What is it?")],
    [ask("Look.", DOG, "What is it?")],
    [ask("Look.", DOG, "What is it?"), {"role": "assistant", "content": "A dog"}, ask(WIDE, "And these?", CAT)],
    [{"role": "user", "content": "Look. What is it?"}],
]
REPLIES = [(70, 71, 72), (70, 71, 72), (80, 81), (90, 91, 92, 93), (100, 101)]
REWARDS = [0.05, -0.03, 0.02, -0.04, 0.01]
NOT_PACKED, NOT_SHARED, NOT_CHUNKED = "cannot be packed", "cannot share their prompts", "holds the logits"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: vision.save(tmp_path_factory.mktemp("model"), family))


def row_of(folder, messages, reply):
    prompt = vision.prompt_of(folder, messages)
    return Row.with_sampled_suffix([*prompt.tokens, *reply], len(reply), prompt.images)


def policy_of(folder):
    model = network.load(vision.files(folder), bf16=False)
    policy = Policy(model, CPU, Distribution(), entropy_gradient=False)
    policy.images = ImageInputs(model, vision.files(folder), CPU, is_sharded=False)
    policy.chunks_logits = False
    return policy


def batch_and_gradient(folder, tower="frozen"):
    """Returns episodes with the plain model's log-probabilities, and its gradient."""
    model = families.load(folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(tower == "trained" or not name.startswith(structure.tower_prefixes(model)))
    batch = []
    loss = 0
    for messages, reply, reward in zip(CONVERSATIONS, REPLIES, REWARDS, strict=True):
        log_pi = vision.plain_log_probabilities(model, vision.plain_inputs(folder, messages), reply)
        loss -= reward * log_pi.sum() / sum(map(len, REPLIES))
        row = dataclasses.replace(row_of(folder, messages, reply), log_mu_N=log_pi.detach().numpy())
        batch.append(Trajectory("a", (row,), (len(reply),), (reward,)))
    gradient, _ = reference.gradient(model, loss)
    parameters = dict(model.named_parameters())
    return batch, {
        name: torch.zeros_like(parameters[name]) if value is None else value for name, value in gradient.items()
    }


def config_of(folder, tower="frozen", recipe=None, lora=None, **backend_settings):
    config = reference.config(folder, recipe, lora, **backend_settings)
    return dataclasses.replace(config, model=vision.files(folder, tower), distribution=Distribution(), max_length=192)


def test_rows_that_differ_only_in_their_image_each_get_their_own_log_probabilities(folder_of):
    folder = folder_of("Qwen3-VL")
    model = families.load(folder)
    rows = [row_of(folder, messages, REPLIES[0]) for messages in CONVERSATIONS[:2]]
    expected = [
        vision.plain_log_probabilities(model, vision.plain_inputs(folder, messages), REPLIES[0])
        for messages in CONVERSATIONS[:2]
    ]
    policy = policy_of(folder)
    policy.pack(enabled=True, share=True)

    assert rows[0].tokens_T.tolist() == rows[1].tokens_T.tolist()
    assert (expected[0] - expected[1]).abs().max() > 0.05
    torch.testing.assert_close(policy(rows)[:, 0], torch.cat(expected), rtol=0, atol=1e-4)


def test_a_frozen_tower_encodes_an_image_once_for_all_rows_and_passes(folder_of):
    folder = folder_of("Qwen3-VL")
    policy = policy_of(folder)
    policy.pack(enabled=True)
    calls = []
    policy.model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    rows = [row_of(folder, messages, reply) for messages, reply in zip(CONVERSATIONS, REPLIES, strict=True)]
    torch.testing.assert_close(policy(rows), policy(rows))
    assert len(calls) == 3


@pytest.mark.parametrize("family", ["Qwen3-VL", "SmolVLM", "Gemma 4"])
@torch.no_grad()
def test_a_sampled_image_token_is_read_as_generation_reads_it(folder_of, family):
    folder = folder_of(family)
    model = families.load(folder)
    reply = [70, model.config.image_token_id, 71, 72]
    output = model(**vision.plain_inputs(folder, CONVERSATIONS[0]), use_cache=True)
    expected = []
    for token in reply:
        expected.append(output.logits[0, -1].log_softmax(-1)[token])
        output = model(input_ids=torch.tensor([[token]]), past_key_values=output.past_key_values)

    actual = policy_of(folder)([row_of(folder, CONVERSATIONS[0], reply)])[:, 0]
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=1e-4)


def test_blockwise_attention_sees_all_of_an_image_that_crosses_a_block(folder_of, monkeypatch):
    folder = folder_of("Gemma 3")
    policy = policy_of(folder)
    row = row_of(folder, CONVERSATIONS[0], REPLIES[0])
    expected = policy([row])
    monkeypatch.setattr(blockwise_attention, "QUERY_BLOCK_SIZE", row.images[0].start + 3)
    policy.unpacked_attention = blockwise_attention.IMPLEMENTATION_NAME
    policy.pack(enabled=False)
    policy.images.bidirectional_layers = frozenset({0, 1})
    torch.testing.assert_close(policy([row]), expected, rtol=0, atol=1e-4)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("family", "tower", "settings", "expected_notices"),
    [
        ("Gemma 3", "frozen", {"zero": 3, "micro_batch_tokens": 64}, []),
        ("Qwen3-VL", "trained", {"zero": 3, "micro_batch_tokens": 64, "gradient_checkpointing": True}, []),
        long("Qwen3-VL", "frozen", {"zero": 2, "sequence_parallel": 2}, []),
        long("Gemma 3", "trained", {"zero": 3, "sequence_parallel": 2}, []),
        long("Qwen3.5", "frozen", {"zero": 3}, [NOT_SHARED]),
        long("Qwen3.5", "trained", {"zero": 1, "micro_batch_tokens": 64}, [NOT_SHARED]),
        long("Qwen3.5-MoE", "frozen", {"zero": 3, "expert_parallel": 2}, [NOT_SHARED]),
        long("Gemma 4", "frozen", {"zero": 2}, [NOT_CHUNKED]),
        long("SmolVLM", "frozen", {"zero": 3, "micro_batch_tokens": 64}, []),
        long("SmolVLM", "trained", {"zero": 2, "micro_batch_tokens": 64}, []),
        long("Llama 4", "frozen", {"zero": 3}, [NOT_CHUNKED, NOT_PACKED]),
    ],
)
def test_a_step_on_two_ranks_has_the_models_own_gradient(ranks, folder_of, family, tower, settings, expected_notices):
    folder = folder_of(family)
    batch, expected = batch_and_gradient(folder, tower)
    notices = ranks(2).start(config_of(folder, tower, **settings))
    metrics = ranks(2).learn(batch)

    assert metrics["mismatch"] < 1e-6
    reference.assert_close(ranks(2).gradient(), expected)
    assert len(notices) == len(expected_notices) and all(map(str.__contains__, notices, expected_notices))
    # One rank has an image and the other only text, and then neither has any.
    assert ranks(2).learn([batch[0], batch[-1]], step=2)["gradientNorm"] > 0
    assert ranks(2).learn([batch[-1]], step=3)["gradientNorm"] > 0


@pytest.mark.long
@pytest.mark.parametrize(("family", "zero"), [("Llama 4", 2), ("Llama 4", 3), ("Gemma 3", 1)])
def test_bf16_only_rounds_what_a_tower_computes(ranks, folder_of, family, zero):
    """Llama 4's tower has a complex buffer, which a careless cast would ruin."""
    folder = folder_of(family)
    batch, _ = batch_and_gradient(folder)
    ranks(2).start(config_of(folder, zero=zero, bf16=True))
    assert ranks(2).learn(batch)["mismatch"] < 0.01


@pytest.mark.long
@pytest.mark.parametrize("lora", [None, LoraSpec(targetModules=["q_proj", "up_proj"])])
def test_a_critic_and_a_reference_model_see_the_images(ranks, folder_of, lora):
    folder = folder_of("Gemma 3")
    batch, _ = batch_and_gradient(folder)
    recipe = algorithm(name="ppo", loss={"kl": 0.1}, learningRate=1e-9, critic={"learningRate": 0.05})
    ranks(2).start(config_of(folder, recipe=recipe, lora=lora, zero=3))
    metrics = ranks(2).learn(batch)

    assert metrics["mismatch"] < 1e-6 and metrics["kl"] < 1e-6
    with_cat, with_dog = ranks(2).run(values, [episode.rows[0] for episode in batch[:2]]).view(2, -1)
    assert (with_cat - with_dog).abs().max() > 1e-3


def values(_, rows):
    from tests.support.ranks import process_state

    return process_state["rank"].trainers["critic"].predict(rows)


@pytest.mark.long
def test_a_checkpoint_of_a_job_on_text_loads_with_the_tower(ranks, folder_of, tmp_path):
    folder = folder_of("Qwen3.5")
    batch, _ = batch_and_gradient(folder)
    ranks(2).start(config_of(folder, "unused"))
    ranks(2).learn(batch[-1:])
    saved = ranks(2).dump()
    checkpoint = ranks(2).save(tmp_path)

    ranks(2).start(config_of(folder, "frozen", zero=3))
    ranks(2).restore(checkpoint)
    restored = {(*key, name.replace("language_model.", "")): value for (*key, name), value in ranks(2).dump().items()}
    assert restored == saved
