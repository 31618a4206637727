"""The supervised learner on the real DeepSpeed, against TRL's SFTTrainer, and the reference after a warm start."""

import dataclasses

import pytest
import torch
import transformers

from rljob.algorithms.distribution import Distribution
from rljob.envs.supervised.demonstrations import Demonstration, to_trajectory
from rljob_api.spec import LoraSpec
from tests.support import reference, supervised, tiny
from tests.support.preflight_checker import PreflightChecker
from tests.support.recipes import algorithm
from tests.support.supervised import assistant, user

SYSTEM = {"role": "system", "content": "Answer briefly, and never guess."}
CONVERSATIONS = [
    [SYSTEM, user("2+2?"), assistant("4")],
    [SYSTEM, user("Name a colour."), assistant("Blue, as the sky is."), user("Another?"), assistant("Red")],
    [user("Spell xy."), assistant("xy is x and y")],
    [SYSTEM, user("2+3?"), assistant("It is 5."), user("Sure?"), assistant("Yes"), user("Why?"), assistant("Count.")],
]
# TRL needs the replies marked in the template.
TAGGED_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}<|end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}",
)


@pytest.fixture(scope="module")
def batch(tmp_path_factory, long_context_model):
    """The conversations as the trainer gets them, after being read from a file."""
    check = PreflightChecker(tmp_path_factory.mktemp("data"), long_context_model)
    file = check.rows("chats.jsonl", [{"messages": messages} for messages in CONVERSATIONS])
    plan = supervised.plan_for(check, supervised.environment(file))
    tasks = plan.splits["chats"].train
    return [to_trajectory("chats", Demonstration.of(tasks[index]).rows(plan.chat, 512)) for index in range(len(tasks))]


@pytest.fixture(scope="module")
def trl_step(tmp_path_factory, long_context_model):
    """The clipped gradient of one step of SFTTrainer on the conversations, and that step's log."""
    import datasets
    import trl

    model = reference.load(long_context_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(long_context_model)
    tokenizer.chat_template = TAGGED_TEMPLATE
    gradient = {}

    class KeepGradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradient.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    config = trl.SFTConfig(
        str(tmp_path_factory.mktemp("trl")),
        max_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        assistant_only_loss=True,
        bf16=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
    )
    rows = datasets.Dataset.from_list([{"messages": messages} for messages in CONVERSATIONS])
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, callbacks=[KeepGradient()])
    trainer.train()
    return gradient, trainer.state.log_history[0]


def config(folder, recipe, **settings):
    return dataclasses.replace(
        reference.config(folder, recipe, **settings), distribution=Distribution(), max_length=128
    )


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (1, {"zero": 1, "micro_batch_tokens": 4096}),
        pytest.param(2, {"zero": 3, "micro_batch_tokens": 1}, marks=pytest.mark.long),
        pytest.param(2, {"zero": 2, "sequence_parallel": 2}, marks=pytest.mark.long),
    ],
)
def test_the_gradient_is_that_of_trls_sft_trainer(ranks, long_context_model, batch, trl_step, size, settings):
    expected, log = trl_step
    assert ranks(size).start(config(long_context_model, algorithm("sft"), **settings)) == []
    before = ranks(size).call("measure_loss", [batch])
    metrics = ranks(size).learn(batch)
    torch.testing.assert_close(ranks(size).gradient(), expected, rtol=1e-3, atol=1e-6)
    assert metrics["gradientNorm"] == pytest.approx(log["grad_norm"], rel=1e-3), "clipping would hide a wrong scale"
    assert metrics["loss"] == pytest.approx(log["loss"], rel=1e-3)
    assert before.total / before.tokens == pytest.approx(metrics["loss"], rel=1e-5)


def test_each_row_can_have_the_same_weight(ranks, long_context_model, batch):
    ranks(1).start(config(long_context_model, algorithm("sft", loss={"average": "episode"})))
    sums = [ranks(1).call("measure_loss", [[trajectory]]) for trajectory in batch]
    expected = sum(loss.total / loss.tokens for loss in sums) / len(sums)
    assert ranks(1).learn(batch)["loss"] == pytest.approx(expected, rel=1e-5)


def take_a_turn(trainer):
    """Leaves the device to a colocated engine, and comes back."""
    trainer.call("offload", False)
    trainer.call("onload")


@pytest.mark.parametrize(("zero", "lora"), [(3, None), (2, LoraSpec.model_validate({"targetModules": ["v_proj"]}))])
def test_the_reference_can_take_the_policys_weights(ranks, tiny_model, zero, lora):
    episodes = reference.episodes(tiny_model, [1, -1, 2])
    recipe = algorithm(advantage={"baseline": "none"}, loss={"kl": 0.1}, learningRate=1e-2)
    ranks(2).start(dataclasses.replace(reference.config(tiny_model, recipe, lora, zero=zero), warm_reference=True))
    assert [ranks(2).learn(episodes)["kl"] > 1e-4 for _ in range(2)] == [False, True]
    take_a_turn(ranks(2))
    ranks(2).call("copy_policy_to_reference")
    take_a_turn(ranks(2))
    assert ranks(2).learn(episodes)["kl"] < 1e-8
    assert ranks(2).learn(episodes)["kl"] > 1e-4, "the reference must not follow the policy"
