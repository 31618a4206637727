"""Estimates from a model's configuration, which needs no weights."""

import dataclasses
import re

import pytest
from transformers import Qwen2Config

from rljob.jobs.language import fit_checks, memory, plan
from rljob.models import network
from rljob.models.lora import Adapter, attach, resolve_targets
from rljob.models.shape import shape_of
from rljob_api.errors import Refusal
from tests.support import jobs, tiny

GIB = 2**30
H100 = {"nodeSelector": {"nvidia.com/gpu.memory": "81559"}}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    Qwen2Config(**tiny.SEVEN_BILLION).save_pretrained(folder := tmp_path_factory.mktemp("7b"))

    def make(lora=None, **changes):
        spec = jobs.spec(model={"name": "m", "lora": lora}, **changes)
        model = network.build_on_meta(folder, False)
        if settings := spec.model.lora:
            attach(model, Adapter(settings.updated(target_modules=resolve_targets(model, [], False, ""))))
        return plan.make_memory_inputs(spec, shape_of(model), 4096)

    return make


def require(job):
    fit_checks.require_fit_in_pods(job, memory.estimate_pods(job, downloads=True))


def test_the_trainer_takes_18_bytes_a_parameter_and_zero_divides_them(job):
    def lasting(**trainer):
        return job(trainer=trainer, inference={"gpus": 1}).rank_memory(2).device / 7.616e9

    activations = lasting(gpus=1) - 18
    assert 0.1 < activations < 1
    for zero, expected in {1: 2 + 4 + 12 / 8, 2: 2 + 16 / 8, 3: 18 / 8}.items():
        assert lasting(gpus=8, deepspeed={"zero": zero}) - activations == pytest.approx(expected, abs=0.01)


def test_offload_and_colocation_need_the_hosts_memory(job):
    def trainer(inference, **deepspeed):
        return memory.estimate_pods(job(trainer={"gpus": 8, "deepspeed": deepspeed}, inference=inference), False)[
            "trainer"
        ]

    plain, offloaded, colocated = trainer({"gpus": 1}), trainer({"gpus": 1}, offload=True), trainer({})
    assert offloaded.memory_mib - plain.memory_mib == pytest.approx(20 * 7616e6 / 2**20, rel=0.01)
    assert plain.gpu_mib - offloaded.gpu_mib == pytest.approx(16 / 8 * 7616e6 / 2**20, rel=0.01)
    # The trainer's weights and optimizer state without its gradients, and eight engines with their overheads.
    expected_bytes = (14 + 8 * 2) * 7616e6 + 8 * memory.HOST_OVERHEAD_PER_GPU
    assert colocated.memory_mib - plain.memory_mib == pytest.approx(expected_bytes / 2**20, rel=0.01)


def test_vllms_pinned_copy_of_an_adapters_base_may_be_rounded_up_to_twice_its_size(job):
    def mib(engine):
        inputs = job({"rank": 8}, trainer={"gpus": 1}, inference={"engine": engine})
        return memory.estimate_pods(inputs, False)["trainer"].memory_mib

    assert mib("vllm") - mib("transformers") == pytest.approx(2 * 7616e6 / 2**20, rel=0.01)


def test_a_critic_and_a_reference_count_and_lora_needs_no_reference(job):
    def gib(lora=None, **algorithm):
        return job(lora, trainer={"gpus": 1}, algorithm=algorithm).rank_memory(2).device / GIB

    assert gib(loss={"kl": 0.1}) - gib() == pytest.approx(14.2, abs=0.1)
    assert gib(name="ppo") - gib() == pytest.approx(9 * 14.2, abs=1)
    assert gib({}, loss={"kl": 0.1}) == gib({}) < 24
    assert job({}).trained_parameters == 40_370_176


@pytest.mark.parametrize(
    ("changes", "advice", "fixed"),
    [
        (
            {"trainer": {"gpus": 1}},
            "with spec.trainer.deepspeed.offload: true.",
            {"gpus": 1, "deepspeed": {"offload": True}},
        ),
        (
            {"trainer": {"gpus": 2, "deepspeed": {"zero": 1}}},
            "with spec.trainer.deepspeed.zero: 3.",
            {"gpus": 2, "deepspeed": {"zero": 3}},
        ),
        (
            {"trainer": {"gpus": 8, "gradientCheckpointing": False, "microBatchTokens": 32768}},
            "with spec.trainer.gradientCheckpointing: true.",
            {"gpus": 8, "microBatchTokens": 32768},
        ),
    ],
)
def test_what_cannot_fit_a_gpu_is_refused_with_a_setting_that_does(job, changes, advice, fixed):
    with pytest.raises(Refusal, match=rf"its GPUs have 79.6 GiB\. It would fit {re.escape(advice)}"):
        require(job(pod=H100, **changes))
    require(job(pod=H100, trainer=fixed))


def test_a_gpu_of_unknown_size_is_judged_once_a_worker_has_it(job):
    require(one := job(trainer={"gpus": 1}, inference={"gpus": 1}))
    with pytest.raises(Refusal, match="2 GPUs for the trainer"):
        fit_checks.require_fit_on_gpu(one, "trainer", 16 * GIB)
    with pytest.raises(Refusal, match=r"offload: true and spec.trainer.deepspeed.zero: 3\.$"):
        fit_checks.require_fit_on_gpu(one, "trainer", 40 * GIB)
    with pytest.raises(Refusal, match="tensorParallel: 2"):
        fit_checks.require_fit_on_gpu(one, "inference", 16 * GIB)
    fit_checks.require_fit_on_gpu(job(inference={"gpus": 2, "tensorParallel": 2}), "inference", 16 * GIB)


@pytest.mark.parametrize(
    ("limit", "advice"), [({"memory": "64Gi"}, r"Set it to 1\d\dGi"), ({"ephemeral-storage": "10G"}, "HF_HOME")]
)
def test_a_pods_limit_that_is_too_low_is_refused(job, limit, advice):
    with pytest.raises(Refusal, match=advice):
        require(
            job(
                trainer={"gpus": 4, "deepspeed": {"offload": True}, "resources": {"limits": limit}},
                inference={"gpus": 1},
            )
        )


def test_a_local_run_is_judged_by_its_machine(job):
    with pytest.raises(Refusal, match=r"this machine has 96.0 GiB.*spec.model.lora"):
        fit_checks.require_fit_on_this_machine(job(), 96 * GIB, None)
    with pytest.raises(Refusal, match=r"room for 5.0 GiB"):
        fit_checks.require_fit_on_this_machine(job({}), 96 * GIB, 5 * GIB)
    fit_checks.require_fit_on_this_machine(job({}), 96 * GIB, 50 * GIB)


def test_a_teacher_in_the_ranks_adds_its_weights_and_can_call_for_zero_3(job):
    def with_teacher(**trainer):
        alone = job(trainer=trainer, inference={"gpus": 1})
        small = dataclasses.replace(alone.model_shape, parameters=10**9)
        return [plan.make_memory_inputs(alone.spec, small, 4096, teacher) for teacher in (None, alone.model_shape)]

    for zero, bytes_per_parameter in {2: 2, 3: 2 / 8}.items():
        without, held = (inputs.rank_memory(2).device for inputs in with_teacher(gpus=8, deepspeed={"zero": zero}))
        assert (held - without) / 7.616e9 == pytest.approx(bytes_per_parameter, abs=0.01)
    assert [inputs.backend_settings.zero for inputs in with_teacher(gpus=8)] == [2, 3]
