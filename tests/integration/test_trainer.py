"""The real DeepSpeed, against a gradient worked out with plain torch."""

import dataclasses
import gc

import numpy as np
import pytest
import torch

from rljob.training.messages import STATE_KINDS
from rljob_api.errors import Failure
from rljob_api.spec import LoraSpec
from tests.support import ranks as processes
from tests.support import reference
from tests.support.recipes import algorithm

SMALL = [0.05, -0.02, 0.0, 0.03, 0.0, -0.04, 0.01]
LORA = LoraSpec.model_validate({"rank": 4, "targetModules": ["q_proj", "v_proj", "down_proj"]})


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(
    ("size", "backend_settings"),
    [
        (1, {"micro_batch_tokens": 4096}),
        (1, {"micro_batch_tokens": 1}),
        (3, {"micro_batch_tokens": 1}),
        (2, {"micro_batch_tokens": 40, "gradient_checkpointing": True}),
        (2, {"micro_batch_tokens": 40, "offload": True}),
    ],
)
def test_gradient_is_the_same_however_the_step_is_split(ranks, tiny_model, zero, size, backend_settings):
    batch = reference.episodes(tiny_model, SMALL)
    expected, norm = reference.expected_gradient(tiny_model, batch)
    assert 0 < norm < 1, "clipping would hide a wrong scale"

    assert ranks(size).start(reference.config(tiny_model, zero=zero, **backend_settings)) == []
    metrics = ranks(size).learn(batch)

    torch.testing.assert_close(ranks(size).gradient(), expected, rtol=1e-3, atol=1e-6)
    assert metrics["gradientNorm"] == pytest.approx(norm, rel=1e-3)
    assert (metrics["rowsTrained"], metrics["tokens"]) == (5, reference.tokens(batch))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_bf16_keeps_fp32_master_weights_and_clips(ranks, tiny_model, zero, offload):
    batch = reference.episodes(tiny_model, [5, -2, 3, -4])
    expected, norm = reference.expected_gradient(tiny_model, batch)
    assert norm > 2
    recipe = algorithm(advantage={"baseline": "none"}, learningRate=1e-6)
    config = reference.config(tiny_model, recipe, zero=zero, bf16=True, offload=offload, micro_batch_tokens=1)
    assert ranks(3).start(config) == []
    before = ranks(3).state()
    ranks(3).learn(batch)

    found = ranks(3).gradient()
    assert torch.cat([(found[name] - tensor).flatten() for name, tensor in expected.items()]).norm() < 0.1
    # bf16 alone could not hold so small a change of a weight near 1.
    moved = (ranks(3).state()["model.norm.weight"] - before["model.norm.weight"]).abs()
    assert 0 < moved.max() < 2e-6


def buffer_types(group_rank):
    return {buffer.dtype for buffer in processes.process_state["rank"].trainers["policy"].network.buffers()}


@pytest.mark.parametrize("zero", [2, 3])
def test_the_start_changes_no_weight_and_rounds_no_rotary_frequency(ranks, tiny_model, zero):
    ranks(2).start(reference.config(tiny_model, zero=zero, bf16=True))
    expected = {
        name: parameter.detach().bfloat16().float() for name, parameter in reference.load(tiny_model).named_parameters()
    }
    torch.testing.assert_close(ranks(2).state(), expected, rtol=0, atol=0)
    assert ranks(2).run(buffer_types) == {torch.float32}


def test_the_users_deepspeed_settings_take_effect(ranks, tiny_model):
    ranks(1).start(reference.config(tiny_model, config={"gradient_clipping": 0.01}))
    ranks(1).learn(reference.episodes(tiny_model, [5, -2]))
    assert torch.cat([tensor.flatten() for tensor in ranks(1).gradient().values()]).norm() == pytest.approx(
        0.01, rel=1e-2
    )


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        ((1, 2), (3, 3), {}),
        ((3, 3), (1, 1), {}),
        ((3, 1), (3, 2), {}),
        ((1, 1), (1, 1), {"bf16": True}),
        ((3, 1), (3, 1), {"bf16": True}),
        ((3, 2), (3, 2), {"bf16": True}),
        ((3, 3), (3, 3), {"bf16": True}),
        ((2, 2), (3, 3), {"offload": True}),
        ((2, 3), (1, 2), {"recipe": algorithm("ppo")}),
        ((1, 2), (2, 3), {"recipe": algorithm("ppo", loss={"kl": 0.1}), "lora": LORA}),
    ],
)
def test_state_resumes_on_other_ranks_and_stages(ranks, tiny_model, tmp_path, first, second, common):
    batches = [reference.episodes(tiny_model, [0.5, -0.5, 0.2, -0.1], seed) for seed in range(3)]
    old, new = ranks(first[0]), ranks(second[0])
    old.start(reference.config(tiny_model, zero=first[1], **common))
    old.learn(batches[0])
    updates = old.call("learn", [batches[1]], 2).optimizer_steps
    saved = old.save(tmp_path)
    old.learn(batches[2])
    expected = {(role, kind): old.state(kind, role) for role in updates for kind in STATE_KINDS}

    new.start(reference.config(tiny_model, zero=second[1], **common))
    new.restore(saved)
    new.learn(batches[2])

    for (role, kind), tensors in expected.items():
        torch.testing.assert_close(new.state(kind, role), tensors, rtol=1e-3, atol=2e-6)


def storages():
    """Returns the storage of every tensor in the process. An offloaded copy has no tensor, and stands for host memory."""
    found = [
        tensor.untyped_storage() for tensor in gc.get_objects() if type(tensor) in (torch.Tensor, torch.nn.Parameter)
    ]
    return {storage.data_ptr(): storage for storage in found if storage.resizable()}


def trained_parameters(group_rank):
    networks = [trainer.network for trainer in processes.process_state["rank"].trainers.values()]
    trained = [parameter for network in networks for parameter in network.parameters() if parameter.requires_grad]
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in trained)


def bytes_left_gathered(group_rank):
    """ZeRO-3 keeps small parameters whole between steps."""
    networks = [trainer.network for trainer in processes.process_state["rank"]._all_trainers()]
    parameters = [parameter for network in networks for parameter in network.parameters()]
    return sum(parameter.nbytes for parameter in parameters if hasattr(parameter, "ds_id"))


def note_tensors(group_rank):
    processes.process_state["earlier"] = storages()


def bytes_held(group_rank):
    gc.collect()
    return sum(
        storage.nbytes() for pointer, storage in storages().items() if pointer not in processes.process_state["earlier"]
    )


@pytest.mark.parametrize(
    ("zero", "lora"),
    [
        (1, None),
        (2, LORA),
        (3, None),
        *(pytest.param(*case, marks=pytest.mark.long) for case in [(1, LORA), (2, None), (3, LORA)]),
    ],
)
def test_an_offloaded_trainer_gives_up_its_memory_and_goes_on_as_before(ranks, tiny_model, zero, lora):
    batches = [reference.episodes(tiny_model, [0.5, -0.5, 0.2], seed) for seed in range(2)]
    buckets = {"zero_optimization": {"reduce_bucket_size": 1000}}
    config = reference.config(
        tiny_model, algorithm("ppo", loss={"kl": 0.1}), lora, zero=zero, bf16=True, config=buckets
    )
    ranks(2).start(config)
    for batch in batches:
        ranks(2).learn(batch)
    expected = ranks(2).dump()

    ranks(2).run(note_tensors)
    ranks(2).start(config)
    ranks(2).learn(batches[0])
    [part] = ranks(2).call("export_parts")
    weights, before = ranks(2).call("dump", part), ranks(2).run(bytes_held)
    ranks(2).call("offload", True)
    assert ranks(2).call("dump", part) == weights
    sending = ranks(2).run(bytes_held)
    ranks(2).call("offload", False)
    offloaded = ranks(2).run(bytes_held)
    assert offloaded < before / 20
    # What is sent is an adapter of 3,600 parameters, or the model's 99,000, in bf16.
    assert 0 < sending - offloaded <= 2 * (4_000 if lora else 100_000)
    ranks(2).call("onload")
    assert ranks(2).call("offload", False) == 0, "nothing has changed"
    ranks(2).call("onload")
    ranks(2).learn(batches[1])
    # Each of two ranks has half of the master weights and moments, and below ZeRO-3 all the bf16 weights. Neither the
    # gradients nor the frozen weights are copied.
    needed_bytes = (8 if zero < 3 else 7) * ranks(2).run(trained_parameters)
    gathered_bytes = ranks(2).run(bytes_left_gathered)
    later_bytes = ranks(2).call("offload", False)
    assert needed_bytes <= later_bytes <= 1.01 * needed_bytes + gathered_bytes
    ranks(2).call("onload")
    assert ranks(2).dump() == expected


def test_a_step_with_nothing_to_learn_changes_no_weight_and_still_measures(ranks, tiny_model):
    ranks(3).start(reference.config(tiny_model, zero=3))
    ranks(3).learn(reference.episodes(tiny_model, [1, -1]))
    before = ranks(3).dump()
    stats = ranks(3).call("learn", [reference.episodes(tiny_model, [0, 0])], 2)
    assert ranks(3).dump() == before
    assert (stats.optimizer_steps, stats.metrics["rowsTrained"], stats.metrics["gradientNorm"]) == ({"policy": 1}, 0, 0)
    assert stats.metrics["mismatch"] > 0
    assert ranks(3).learn([])["tokens"] == 0
    assert ranks(3).call("learn", [reference.episodes(tiny_model, [1, -1])], 3).optimizer_steps == {"policy": 2}


def bad_gradient(log_probs):
    return (log_probs - log_probs.detach()).sqrt()


@pytest.mark.parametrize(("zero", "bf16"), [(zero, bf16) for zero in (1, 2, 3) for bf16 in (False, True)])
@pytest.mark.parametrize(
    ("what", "reward", "loss"), [("loss", np.inf, {}), ("gradient", 1, {"function": f"{__name__}:bad_gradient"})]
)
def test_what_is_not_finite_never_reaches_the_weights(ranks, tiny_model, zero, bf16, what, reward, loss):
    ranks(1).start(
        reference.config(tiny_model, algorithm(advantage={"baseline": "none"}, loss=loss), zero=zero, bf16=bf16)
    )
    before = ranks(1).dump()
    with pytest.raises(Failure, match=f"The {what} is not finite"):
        ranks(1).learn(reference.episodes(tiny_model, [reward, 1]))
    assert ranks(1).dump() == before


@pytest.mark.parametrize("zero", [1, 3])
def test_weight_decay_is_adamws(ranks, tiny_model, zero):
    batch, after = reference.episodes(tiny_model, SMALL), {}
    for decay in (0.0, 0.5):
        recipe = algorithm(advantage={"baseline": "none"}, learningRate=0.01, weightDecay=decay)
        ranks(2).start(reference.config(tiny_model, recipe, zero=zero))
        before = ranks(2).state()
        ranks(2).learn(batch)
        after[decay] = ranks(2).state()
    expected = {name: after[0.0][name] - 0.01 * 0.5 * weights for name, weights in before.items()}
    torch.testing.assert_close(after[0.5], expected, rtol=0, atol=1e-6)


def test_a_cut_off_episode_counts_in_the_baseline_and_not_in_the_loss(ranks, tiny_model):
    first, second, third = reference.episodes(tiny_model, [0.05, -0.02, -0.09])
    cut_off = dataclasses.replace(third, truncated=True)
    centred = [
        dataclasses.replace(episode, turn_rewards=(episode.turn_rewards[0] + 0.02,)) for episode in (first, second)
    ]
    expected, _ = reference.expected_gradient(tiny_model, centred)

    ranks(2).start(reference.config(tiny_model, algorithm(loss={"maskTruncated": True})))
    ranks(2).learn([first, second, cut_off])
    reference.assert_close(ranks(2).gradient(), expected)
    assert ranks(2).learn([cut_off, dataclasses.replace(first, truncated=True)])["rowsTrained"] == 0
