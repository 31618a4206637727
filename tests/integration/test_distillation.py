"""On-policy distillation in the real trainer, against the plain formula in plain torch."""

import asyncio
import contextlib
import dataclasses
import os
from unittest import mock

import numpy as np
import pytest
import torch

from rljob import machine
from rljob.algorithms import distillation
from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row, Trajectory
from rljob.inference import replicas
from rljob.inference.engine import EngineConfig, EngineLost
from rljob.inference.replicas import HostedModel, Replica
from rljob.inference.transformers_engine import TransformersEngine
from rljob.inference.vllm_engine import VllmEngine
from rljob.models import lora as adapters
from rljob.models.files import ModelFiles
from rljob.models.frozen import FrozenPlan
from rljob.rollout.teacher_scores import TeacherClient
from rljob_api.reasons import Reason
from rljob_api.spec import LoraSpec
from tests.support import families, needs, reference, teachers, vision
from tests.support.ranks import LOOPBACK
from tests.support.recipes import algorithm
from tests.support.teachers import own_log_p

LORA = LoraSpec.model_validate({"rank": 4, "alpha": 8, "targetModules": ["q_proj", "v_proj", "down_proj"]})
REWARDS = [0.5, -0.2, 0.0, 0.3, 0.0]
# Clipping would hide a gradient of the wrong scale.
UNCLIPPED = {"gradient_clipping": 0.0}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A teacher of another family and width than the pupil, with embeddings that are padded to a larger size."""
    return teachers.make_random(tmp_path_factory.mktemp("teacher"), "qwen3", vocab_size=320, head_dim=32)


def config(pupil, teacher, recipe=None, distribution=None, lora=None, **settings):
    plain = reference.config(pupil, recipe or algorithm("distill"), lora, config=UNCLIPPED, **settings)
    files = ModelFiles(str(teacher)) if teacher else None
    return dataclasses.replace(plain, teacher=files, distribution=distribution or Distribution())


def episodes(pupil, distribution=None, noise=0.3):
    """Returns episodes with shared prefixes. The last has two rows, of which one has an observation between turns."""
    batch = reference.episodes_with_shared_prefixes(pupil, REWARDS)
    tokens_T = np.random.default_rng(1).integers(0, 250, 14).astype(np.int32)
    two_turns = Row(tokens_T, np.isin(np.arange(14), [3, 4, 5, 12, 13]), np.zeros(5, np.float32))
    batch.append(Trajectory("a", (two_turns, Row.with_sampled_suffix([9, 8, 7, 6], 2)), (3, 2, 2), (0.0, 0.0, 0.4)))
    model = reference.load(pupil)
    rng = np.random.default_rng(2)

    def as_sampled(row):
        log_mu = sampled_log_p(model, row, distribution).detach().numpy() + rng.normal(0, noise, len(row.log_mu_N))
        return dataclasses.replace(row, log_mu_N=log_mu.astype(np.float32))

    return [dataclasses.replace(episode, rows=tuple(map(as_sampled, episode.rows))) for episode in batch]


def sampled_log_p(model, row, distribution):
    tokens = torch.tensor(row.tokens_T[row.sampled_T]).long()
    logits = reference.distributions(model, row, temperature=1)
    return (distribution or Distribution()).log_probabilities(logits, tokens)[range(len(tokens)), tokens]


def plain_formula(model, teacher, batch, distribution=None, weight=1.0, with_rewards=False, clip=torch.inf):
    """Returns the gradient of -mean(min(π/μ, 2) · (A + weight · (log q - log π)) · log π), and the mean of log π/q."""
    teacher_model = reference.load(teacher).requires_grad_(False)
    mean_reward = np.mean([sum(episode.turn_rewards) for episode in batch])
    losses, log_ratios = [], []
    for episode in batch:
        for row in episode.rows:
            log_ratio = own_log_p(model, row).detach() - own_log_p(teacher_model, row)
            from_reward = sum(episode.turn_rewards) - mean_reward if with_rewards else 0
            advantage = (from_reward - weight * log_ratio).clamp(-clip, clip)
            log_pi = sampled_log_p(model, row, distribution)
            importance = (log_pi.detach() - torch.tensor(row.log_mu_N)).exp().clamp(max=2)
            losses.append(-importance * advantage * log_pi)
            log_ratios.append(log_ratio)
    return gradient_of(model, torch.cat(losses).mean()), torch.cat(log_ratios).mean().item()


def gradient_of(model, loss):
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (1, {"zero": 1}),
        (2, {"zero": 3, "micro_batch_tokens": 24}),
        pytest.param(2, {"zero": 2, "gradient_checkpointing": True}, marks=pytest.mark.long),
        pytest.param(2, {"zero": 3, "sequence_parallel": 2}, marks=pytest.mark.long),
    ],
)
def test_distill_has_the_gradient_of_the_plain_formula(ranks, tiny_model, teacher, size, settings):
    batch = episodes(tiny_model)
    assert ranks(size).start(config(tiny_model, teacher, **settings)) == []
    ranks(size).call("offload", False)
    ranks(size).call("onload")
    metrics = ranks(size).learn(batch)

    expected, divergence = plain_formula(reference.load(tiny_model), teacher, batch)
    reference.assert_close(ranks(size).gradient(), expected)
    assert metrics["teacherKl"] == pytest.approx(divergence, rel=1e-4)
    assert metrics["rowsTrained"] == len(batch) + 1


def test_the_teacher_is_added_to_the_rewards_beside_an_adapter(ranks, tiny_model, teacher):
    """The second step is checked, since a new adapter's first gradient is zero in half of its tensors."""
    batch = episodes(tiny_model)
    recipe = algorithm(advantage={"teacherWeight": 0.2, "clip": 0.6}, learningRate=5e-3)
    ranks(2).start(config(tiny_model, teacher, recipe, lora=LORA, zero=3))
    ranks(2).learn(batch)
    model = reference.load(tiny_model)
    adapters.attach(model, adapters.Adapter(LORA))
    model.load_state_dict(ranks(2).state(), strict=False)
    first = ranks(2).gradient()
    ranks(2).learn(batch)

    expected, _ = plain_formula(model, teacher, batch, weight=0.2, with_rewards=True, clip=0.6)
    reference.assert_close({name: moment - 0.9 * first[name] for name, moment in ranks(2).gradient().items()}, expected)


def test_the_models_are_compared_without_temperature_and_truncation(ranks, tiny_model, teacher):
    """Otherwise a pupil would drift even from a teacher with its own weights."""
    distribution = Distribution(0.6, top_k=5, top_p=0.9)
    batch = episodes(tiny_model, distribution)
    ranks(2).start(config(tiny_model, teacher, distribution=distribution))
    ranks(2).learn(batch)
    expected, _ = plain_formula(reference.load(tiny_model), teacher, batch, distribution)
    reference.assert_close(ranks(2).gradient(), expected)

    ranks(2).start(config(tiny_model, tiny_model, distribution=distribution))
    metrics = ranks(2).learn(batch)
    assert (metrics["teacherKl"], metrics["gradientNorm"]) == pytest.approx((0, 0), abs=1e-4)


def test_the_expected_gradient_is_that_of_the_reverse_kl(ranks, tiny_model, teacher):
    """Every token of the vocabulary is a reply here, and the importance weight π/μ gives each its probability."""
    prompt = [5, 6, 7]
    model = reference.load(tiny_model)
    size = model.config.vocab_size
    log_mu_N = np.log([1 / size], dtype=np.float32)
    rows = [
        dataclasses.replace(Row.with_sampled_suffix([*prompt, token], 1), log_mu_N=log_mu_N) for token in range(size)
    ]
    ranks(2).start(config(tiny_model, teacher, algorithm("distill", loss={"maxImportance": size})))
    ranks(2).learn([Trajectory("a", (row,), (1,), (0.0,)) for row in rows])

    log_pi = reference.distributions(model, rows[0], temperature=1)[0]
    log_q = reference.distributions(reference.load(teacher), rows[0], temperature=1)[0, :size].detach()
    reference.assert_close(ranks(2).gradient(), gradient_of(model, (log_pi.exp() * (log_pi - log_q)).sum()))


def test_a_teacher_that_cannot_be_packed_is_not_given_the_policys_packing(ranks, tiny_model, tmp_path):
    """Its convolutions would carry one row's tokens into the next."""
    teacher = teachers.make_random(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    batch = episodes(tiny_model)
    notices = ranks(2).start(config(tiny_model, teacher, zero=3))
    assert notices == ["spec.teacher: This model's rows cannot be packed, so each takes a pass of its own."]
    ranks(2).learn(batch)
    reference.assert_close(ranks(2).gradient(), plain_formula(reference.load(tiny_model), teacher, batch)[0])


def test_a_padding_id_that_the_teacher_lacks_is_penalised(ranks, teacher, tiny_model):
    """The roles are swapped here, so that the pupil has the larger embeddings."""
    row = Row.with_sampled_suffix([5, 6, 300], 1)
    ranks(2).start(config(teacher, tiny_model))
    metrics = ranks(2).learn([Trajectory("a", (row,), (1,), (0.0,))])
    log_pi = own_log_p(reference.load(teacher), row).item()
    assert metrics["teacherKl"] == pytest.approx(log_pi - distillation.UNKNOWN_TOKEN_LOG_PROBABILITY, rel=1e-4)


def between_teacher_and_reference(log_probs, token_ids, teacher_log_probs, reference_log_probs):
    return (token_ids % 3) * (log_probs - (teacher_log_probs + reference_log_probs) / 2) ** 2 / 100


def test_a_users_loss_gets_the_ids_the_teacher_and_the_reference(ranks, tiny_model, teacher):
    batch = episodes(tiny_model)
    recipe = algorithm(loss={"function": f"{__name__}:between_teacher_and_reference"}, learningRate=5e-3)
    ranks(2).start(dataclasses.replace(config(tiny_model, teacher, recipe), loss_reads_reference=True))
    ranks(2).learn(batch)
    model, initial, teacher_model = map(reference.load, (tiny_model, tiny_model, teacher))
    model.load_state_dict(ranks(2).state(), strict=False)
    first = ranks(2).gradient()
    ranks(2).learn(batch)

    losses = [
        between_teacher_and_reference(
            own_log_p(model, row),
            torch.tensor(row.tokens_T[row.sampled_T]),
            own_log_p(teacher_model, row).detach(),
            own_log_p(initial, row).detach(),
        )
        for episode in batch
        for row in episode.rows
    ]
    second = {name: moment - 0.9 * first[name] for name, moment in ranks(2).gradient().items()}
    reference.assert_close(second, gradient_of(model, torch.cat(losses).mean()))


def scored_by_engine(kind, files, batch):
    """Returns the batch as a rollout worker sends it on, after the teacher's engine has lost the first request."""
    if kind == "vllm":
        needs.vllm()
    lost = []

    async def score():
        engine = (VllmEngine if kind == "vllm" else TransformersEngine)(EngineConfig(files, 192))

        async def lose_one(request):
            if not lost:
                lost.append(request)
                raise EngineLost(Reason.WORKER_LOST, "An engine is gone.")
            return await engine.score(request)

        hosted = HostedModel(FrozenPlan(None, files, None, 192, kind), [Replica(None, None, lose_one)])
        with contextlib.closing(engine), mock.patch.object(replicas, "RETRY_SECONDS", 0.01):
            return await TeacherClient(hosted).score(batch)

    with mock.patch.dict(os.environ):
        machine.use_interface_of(LOOPBACK)
        return asyncio.run(score())


@pytest.mark.parametrize("kind", ["transformers", pytest.param("vllm", marks=pytest.mark.long)])
def test_a_teacher_on_engines_gives_the_same_gradient(ranks, tiny_model, teacher, kind):
    batch = episodes(tiny_model)
    ranks(2).start(config(tiny_model, teacher=None))
    ranks(2).learn(scored_by_engine(kind, ModelFiles(str(teacher)), batch))
    reference.assert_close(ranks(2).gradient(), plain_formula(reference.load(tiny_model), teacher, batch)[0])


@pytest.mark.long
@pytest.mark.parametrize("place", ["ranks", "transformers", "vllm"])
def test_the_teacher_sees_each_rows_own_image(ranks, tmp_path, place):
    pupil = vision.save(tmp_path / "pupil")
    teacher = vision.save(tmp_path / "teacher", num_hidden_layers=3)
    models = [families.load(folder) for folder in (pupil, teacher)]
    reply = (70, 71, 72)
    batch, log_ratios = [], []
    for seed in (1, 2):
        messages = [vision.ask("Look.", vision.picture(seed), "What is it?")]
        prompt = vision.prompt_of(pupil, messages)
        row = Row.with_sampled_suffix([*prompt.tokens, *reply], len(reply), prompt.images)
        batch.append(Trajectory("a", (row,), (len(reply),), (0.0,)))
        inputs = vision.plain_inputs(pupil, messages)
        log_pi, log_q = (vision.plain_log_probabilities(model, inputs, reply) for model in models)
        log_ratios.append((log_pi - log_q).mean().item())
    assert abs(log_ratios[0] - log_ratios[1]) > 0.02

    settings = dataclasses.replace(config(pupil, None, zero=3), model=vision.files(pupil), max_length=192)
    if place == "ranks":
        settings = dataclasses.replace(settings, teacher=vision.files(teacher))
    else:
        batch = scored_by_engine(place, vision.files(teacher), batch)
    ranks(2).start(settings)
    assert ranks(2).learn(batch)["teacherKl"] == pytest.approx(np.mean(log_ratios), abs=1e-3)
