"""What the preflight makes of the settings for training."""

import os
import subprocess
import sys

import pytest

from rljob.inference.choice import CPU_HEAD_SIZES
from rljob_api.errors import Refusal, validate
from rljob_api.spec import LanguageSpec
from tests.support import jobs, needs, tiny

PLUGINS = """
def raises(rewards):
    return rewards[99]
def too_few(rewards):
    return rewards[1:]
def unknown(scores):
    return scores
def averaged(log_probs):
    return log_probs.mean()
def detached(log_probs):
    return log_probs.detach()
def by_turn(turn_rewards):
    return [each - 0.5 for each in turn_rewards]
"""


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (
            {"algorithm": {"advantage": {"function": "own:raises"}}},
            r"advantage.function own:raises raised IndexError.*own.py:2",
        ),
        ({"algorithm": {"advantage": {"function": "own:too_few"}}}, "one advantage for each"),
        ({"algorithm": {"advantage": {"function": "own:unknown"}}}, "may take rewards, turn_rewards"),
        ({"algorithm": {"loss": {"function": "own:averaged"}}}, "Do not average it"),
        ({"algorithm": {"loss": {"function": "own:detached"}}}, "without a gradient"),
        ({"algorithm": {"loss": {"function": "other:loss"}}}, "no module other in"),
        (
            {"model": {"lora": {"targetModules": ["query"]}}},
            "has no query that can be adapted. It has down_proj, gate_proj",
        ),
        (
            {"trainer": {"deepspeed": {"config": {"zero_optimization": {"stage": 1}}}}},
            "use spec.trainer.deepspeed.zero",
        ),
        ({"trainer": {"deepspeed": {"config": {"zero_optimization": {"overlap_com": True}}}}}, "overlap_com"),
        ({"trainer": {"deepspeed": {"config": {"tensor_parallel": {"autotp_size": 2}}}}}, "remove tensor_parallel"),
        (
            {"trainer": {"deepspeed": {"config": {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}}}},
            "checkpoints need the optimizer's state in memory",
        ),
        ({"trainer": {"deepspeed": {"config": {"expert_parallel": {"enabled": True}}}}}, "remove expert_parallel"),
        ({"trainer": {"deepspeed": {"config": {"sequence_parallel_size": 2}}}}, "remove sequence_parallel_size"),
        ({"trainer": {"deepspeed": {"config": {"hybrid_engine": {"enabled": True}}}}}, "remove hybrid_engine"),
        ({"trainer": {"resources": {"limits": {"memory": "1M"}}}}, "needs at least"),
        (
            {"inference": {"engineArgs": {"logprobs_mode": "raw_logprobs"}}, "trainer": {"gpus": 1}},
            "remove logprobs_mode",
        ),
        ({"inference": {"engineArgs": {"maxNumSeqs": 4}}, "trainer": {"gpus": 1}}, "Did you mean max_num_seqs"),
    ],
)
def test_training_settings_that_cannot_work_are_refused(check, changes, phrase):
    check.write("code/own.py", PLUGINS)
    check.write("data.jsonl", tiny.tasks_text())
    with pytest.raises(Refusal, match=phrase):
        check(jobs.environment(path="data.jsonl"), **changes)


@pytest.mark.parametrize("algorithm", [{"name": "ppo"}, {"name": "gspo"}, {"advantage": {"function": "own:by_turn"}}])
def test_the_recorded_spec_has_every_default_and_is_itself_valid(check, algorithm):
    check.write("code/own.py", PLUGINS)
    check.write("data.jsonl", tiny.tasks_text())
    config = {"gradient_clipping": 0.5, "gradient_cliping": 1, "hybrid_engine": {"enabled": False}}
    settings = {"deepspeed": {"config": config}}
    plan = check(jobs.environment(path="data.jsonl"), model={"lora": {}}, algorithm=algorithm, trainer=settings)
    recorded = validate(LanguageSpec, plan.record("test").spec)
    assert (recorded.algorithm.learning_rate, len(recorded.model.lora.target_modules)) == (1e-5, 7)
    assert recorded.algorithm.to_json() == recorded.full_algorithm.to_json() == plan.spec.full_algorithm.to_json()
    assert [notice for notice in check.notices if "DeepSpeed" in notice] == [
        "spec.trainer.deepspeed.config: DeepSpeed may not know gradient_cliping, and it ignores what it does not know."
    ]


def test_vllm_is_chosen_on_a_cpu_only_for_a_model_that_it_can_sample(check, long_context_model):
    needs.vllm()
    check.write("data.jsonl", tiny.tasks_text())
    environment, narrow = jobs.environment(path="data.jsonl"), {"name": str(long_context_model)}
    assert check(environment).resolved.engine == "vllm"
    assert check(environment, model=narrow).resolved.engine == "transformers"
    assert check(environment, model=narrow, trainer={"gpus": 1}).resolved.engine == "vllm"
    with pytest.raises(Refusal, match=r"attention heads of size 8.*engine: transformers"):
        check(environment, model=narrow, inference={"engine": "vllm"})


WIDTHS_THAT_RUN = """
import contextlib, torch
from vllm._custom_ops import cpu_attn_get_scheduler_metadata as plan
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa as isa

lengths, starts = torch.tensor([1]).int(), torch.tensor([0, 1]).int()
for width in range(1, 1025):
    with contextlib.suppress(RuntimeError):
        plan(1, 2, 2, width, lengths, torch.float32, starts, True, -1, isa(torch.float32, 128, width), False)
        print(width)
"""


@pytest.mark.long
def test_the_known_head_sizes_are_those_of_vllms_cpu_kernels():
    needs.vllm()
    variables = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR"}
    printed = subprocess.check_output([sys.executable, "-c", WIDTHS_THAT_RUN], env=variables)
    assert tuple(map(int, printed.split())) == CPU_HEAD_SIZES
