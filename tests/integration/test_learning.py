"""Each part of an algorithm, in the real trainer, against plain torch and against TRL."""

import dataclasses

import numpy as np
import pytest
import safetensors.torch
import torch

from rljob import seeds
from rljob.episodes import Row
from rljob.models import lora as adapters
from rljob_api.errors import Failure
from rljob_api.spec import LoraSpec
from tests.support import reference
from tests.support.recipes import algorithm

LORA = LoraSpec.model_validate({"rank": 4, "alpha": 8, "targetModules": ["q_proj", "v_proj", "down_proj"]})
RAW = {"baseline": "none"}
REWARDS = [0.5, -0.2, 0.0, 0.3, -0.4]


def with_weights(folder, state, lora=None):
    model = reference.load(folder)
    if lora:
        adapters.attach(model, adapters.Adapter(lora))
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    return model


def test_one_grpo_step_has_trls_gradient(ranks, tiny_model, tmp_path):
    """TRL samples, scores and trains by itself. We get its tokens and rewards, and nothing else."""
    import datasets
    import transformers
    import trl

    groups, expected = {}, {}

    def reward(prompts, completion_ids, **_):
        scores = [sum(ids) % 7 / 50 for ids in completion_ids]
        for prompt, ids, score in zip(prompts, completion_ids, scores, strict=True):
            groups.setdefault(prompt, []).append((ids, score))
        return scores

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            expected.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    settings = trl.GRPOConfig(
        tmp_path,
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        max_completion_length=9,
        temperature=reference.TEMPERATURE,
        loss_type="dapo",
        scale_rewards="none",
        epsilon_high=0.28,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model, eos_token="<|end|>")
    prompts = datasets.Dataset.from_dict(
        {"prompt": ["<|user|>1", "<|user|>123 aaaa<|end|><|assistant|>", "<|user|>22"]}
    )
    model = reference.load(tiny_model, attention_dropout=0.0)
    trl.GRPOTrainer(model, reward, settings, prompts, processing_class=tokenizer, callbacks=[Watch()]).train()

    def episode(prompt, ids, score):
        row = Row.with_sampled_suffix(tokenizer.encode(prompt) + ids, len(ids))
        row = dataclasses.replace(row, log_mu_N=reference.log_pi(reference.load(tiny_model), row).detach().numpy())
        return reference.Trajectory("a", (row,), (len(ids),), (score,))

    batch = [[episode(prompt, *member) for member in members] for prompt, members in groups.items()]
    assert len({trajectory.turn_lengths for group in batch for trajectory in group}) > 1
    ranks(2).start(reference.config(tiny_model, algorithm(), micro_batch_tokens=40))
    assert 0 < ranks(2).call("learn", batch, 1).metrics["gradientNorm"] < 1, "clipping would hide a wrong scale"
    reference.assert_close(ranks(2).gradient(), expected)


@pytest.mark.parametrize(("zero", "lora"), [(2, None), (3, None), (2, LORA), (3, LORA)])
def test_kl_to_the_initial_model_and_the_entropy_bonus(ranks, tiny_model, zero, lora):
    batch = reference.episodes(tiny_model, REWARDS)
    recipe = algorithm(advantage=RAW, loss={"kl": 0.3, "entropy": 0.2}, learningRate=5e-3)
    ranks(2).start(reference.config(tiny_model, recipe, lora, zero=zero, gradient_checkpointing=True))
    assert ranks(2).learn(batch)["kl"] == pytest.approx(0, abs=1e-9)
    model, initial = with_weights(tiny_model, ranks(2).state(), lora), reference.load(tiny_model).requires_grad_(False)
    first = ranks(2).gradient()
    metrics = ranks(2).learn(batch)

    rows = [episode.rows[0] for episode in batch]
    ratios = torch.cat([(reference.log_pi(initial, row) - reference.log_pi(model, row)).exp() for row in rows])
    kl = (ratios - ratios.log() - 1).mean()
    entropy = (
        torch.distributions.Categorical(logits=torch.cat([reference.distributions(model, row) for row in rows]))
        .entropy()
        .mean()
    )
    expected, _ = reference.gradient(model, reference.loss(model, batch) + 0.3 * kl - 0.2 * entropy)
    reference.assert_close({name: moment - 0.9 * first[name] for name, moment in ranks(2).gradient().items()}, expected)
    assert (metrics["kl"], metrics["entropy"]) == pytest.approx((kl.item(), entropy.item()), rel=1e-3)
    assert kl > 0.01 and metrics["rowsTrained"] == len(batch)


@pytest.mark.parametrize("average", ["token", "episode"])
def test_epochs_and_minibatches_clip_against_the_policy_before_the_batch(ranks, tiny_model, average):
    batch, model = reference.episodes(tiny_model, REWARDS), reference.load(tiny_model)
    recipe = algorithm(advantage=RAW, epochs=2, minibatches=2, loss={"average": average}, schedule={"warmupSteps": 4})
    ranks(2).start(reference.config(tiny_model, recipe))
    stats = ranks(2).call("learn", [batch], 3)

    old = [reference.log_pi(model, episode.rows[0]).detach() for episode in batch]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.75e-3)
    for epoch in range(2):
        for chosen in np.array_split(np.random.RandomState(seeds.derive(0, 3, epoch) % 2**32).permutation(5), 2):
            losses = []
            for index in chosen:
                [row], [advantage] = batch[index].rows, batch[index].turn_rewards
                ratio = (reference.log_pi(model, row) - old[index]).exp()
                weight = (old[index] - torch.tensor(row.log_mu_N)).exp().clamp(max=2)
                losses.append(-weight * torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage))
            reference.gradient(
                model, torch.cat([loss if average == "token" else loss.mean()[None] for loss in losses]).mean()
            )
            optimizer.step()
    moments = {name: optimizer.state[parameter]["exp_avg"] for name, parameter in model.named_parameters()}
    reference.assert_close(ranks(2).state("exp_avg"), moments, 1e-2)
    assert (stats.optimizer_steps, stats.metrics["learningRate"]) == ({"policy": 4}, 0.75e-3)
    assert 0 < stats.metrics["clipShare"] < 1


@pytest.mark.parametrize(("zero", "lora"), [(2, None), (3, None), (2, LORA), (3, LORA)])
def test_ppo_values_each_state_and_goes_on_from_where_an_episode_was_cut_off(ranks, tiny_model, zero, lora):
    batch = reference.episodes(tiny_model, [1.0, 0.2, 0.6])
    batch[1] = dataclasses.replace(batch[1], cut_off=Row.with_sampled_suffix([5, 6, 7, 0], 1))
    recipe = algorithm("ppo", advantage={"turnGamma": 0.5}, critic={"learningRate": 5e-3, "warmupSteps": 1})
    ranks(2).start(reference.config(tiny_model, recipe, lora, zero=zero, gradient_checkpointing=True))
    assert ranks(2).call("learn", [batch], 1).optimizer_steps == {"policy": 0, "critic": 1}
    policy, state, first = (
        with_weights(tiny_model, ranks(2).state(), lora),
        ranks(2).state(role="critic"),
        ranks(2).gradient("critic"),
    )
    metrics = ranks(2).learn(batch, 2)

    critic = torch.nn.ModuleDict({"model": with_weights(tiny_model, {}, lora).model, "head": torch.nn.Linear(64, 1)})
    assert not critic.load_state_dict(state, strict=False).unexpected_keys

    def value(row):
        return critic.head(critic.model(torch.tensor(row.tokens_T).long()[None])[0])[0, :-1, 0][
            row.sampled_T[1:].tolist()
        ]

    beyond = value(batch[1].cut_off).item()
    assert abs(beyond) > 0.01
    totals = [1.0, 0.2 + 0.5 * beyond, 0.6]
    errors = torch.cat([total - value(episode.rows[0]) for total, episode in zip(totals, batch, strict=True)])
    expected, _ = reference.gradient(critic, (errors**2).mean() / 2)
    reference.assert_close(
        {name: moment - 0.9 * first[name] for name, moment in ranks(2).gradient("critic").items()}, expected
    )
    assert metrics["valueLoss"] == pytest.approx((errors**2).mean().item() / 2, rel=1e-3)
    assert any("lora_B" in name and tensor.any() for name, tensor in expected.items()) == bool(lora)

    log_pi = torch.cat([reference.log_pi(policy, episode.rows[0]) for episode in batch])
    weights = (
        (log_pi - torch.tensor(np.concatenate([episode.rows[0].log_mu_N for episode in batch]))).exp().clamp(max=2)
    )
    loss = -((weights * (errors - errors.mean()) / errors.std()).detach() * log_pi).mean()
    reference.assert_close(ranks(2).gradient(), reference.gradient(policy, loss)[0])


def test_the_kl_penalty_is_part_of_the_reward(ranks, tiny_model):
    batch = reference.episodes(tiny_model, REWARDS)
    recipe = algorithm("reinforcePlusPlus", advantage={"kl": 0.5, "whiten": False}, learningRate=5e-3)
    ranks(1).start(reference.config(tiny_model, recipe))
    ranks(1).learn(batch)
    model, initial, first = with_weights(tiny_model, ranks(1).state()), reference.load(tiny_model), ranks(1).gradient()
    ranks(1).learn(batch)
    loss = 0
    for episode in batch:
        log_pi = reference.log_pi(model, episode.rows[0])
        still_to_pay = 0.5 * (log_pi - reference.log_pi(initial, episode.rows[0])).flip(0).cumsum(0).flip(0)
        weights = (log_pi - torch.tensor(episode.rows[0].log_mu_N)).exp().clamp(max=2)
        loss -= ((weights * (episode.turn_rewards[0] - still_to_pay)).detach() * log_pi).sum() / reference.tokens(batch)
    found = {name: moment - 0.9 * first[name] for name, moment in ranks(1).gradient().items()}
    reference.assert_close(found, reference.gradient(model, loss)[0])


def test_the_variance_filter_leaves_a_group_out_altogether(ranks, tiny_model):
    calm, varied = reference.episodes(tiny_model, [0.01, -0.01], 1), reference.episodes(tiny_model, [0.05, -0.05], 2)
    ranks(1).start(reference.config(tiny_model, algorithm(advantage={"keepShare": 0.5})))
    ranks(1).call("learn", [calm, [], varied], 1)
    reference.assert_close(ranks(1).gradient(), reference.expected_gradient(tiny_model, varied)[0])


@pytest.mark.parametrize("zero", [2, 3])
def test_the_adapter_loads_in_peft_and_equals_the_merged_model(ranks, tiny_model, tmp_path, zero):
    import peft

    batch, exports = reference.episodes(tiny_model, REWARDS), {}
    for merge in (False, True):
        ranks(2).start(
            reference.config(
                tiny_model, algorithm(advantage=RAW, learningRate=0.02), LORA.updated(merge=merge), zero=zero
            )
        )
        ranks(2).learn(batch)
        [part] = ranks(2).call("export_parts")
        exports[merge] = ranks(2).call("dump", part)
        if not merge:
            (tmp_path / "adapter_config.json").write_bytes(ranks(2).call("export_contents").adapter_config)
    (tmp_path / "adapter_model.safetensors").write_bytes(exports[False])
    merged = safetensors.torch.load(exports[True])
    assert merged.keys() == safetensors.torch.load_file(tiny_model / "model.safetensors").keys()

    trained = with_weights(tiny_model, ranks(2).state(), LORA)
    expected, before = (reference.log_pi(model, batch[0].rows[0]) for model in (trained, reference.load(tiny_model)))
    assert (expected - before).abs().max() > 0.1
    for model in (
        peft.PeftModel.from_pretrained(reference.load(tiny_model), tmp_path),
        with_weights(tiny_model, merged),
    ):
        torch.testing.assert_close(reference.log_pi(model, batch[0].rows[0]), expected, rtol=0, atol=1e-3)


def by_length(rewards, lengths, scale):
    return scale * rewards / lengths


def weighted_likelihood(log_probs, advantages):
    return -advantages * log_probs.mean()


def raises(rewards):
    return rewards[99]


def test_a_users_advantage_and_loss(ranks, tiny_model):
    batch, model = reference.episodes(tiny_model, REWARDS), reference.load(tiny_model)
    advantage = {"function": f"{__name__}:by_length", "config": {"scale": 0.1}}
    ranks(2).start(
        reference.config(
            tiny_model, algorithm(advantage=advantage, loss={"function": f"{__name__}:weighted_likelihood"})
        )
    )
    ranks(2).learn(batch)
    loss = sum(-0.1 * episode.turn_rewards[0] * reference.log_pi(model, episode.rows[0]).mean() for episode in batch)
    reference.assert_close(ranks(2).gradient(), reference.gradient(model, loss / reference.tokens(batch))[0])


def test_an_error_in_a_users_function_is_final_and_names_its_line(ranks, tiny_model):
    ranks(1).start(reference.config(tiny_model, algorithm(advantage={"function": f"{__name__}:raises"})))
    with pytest.raises(Failure, match=r"raised IndexError.*test_learning.py:\d+ in raises") as caught:
        ranks(1).learn(reference.episodes(tiny_model, REWARDS))
    assert caught.value.final
