"""The settings with which a hosted judge's or teacher's engine is started."""

from unittest import mock

import pytest

from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language import hosted_models
from rljob.machine import Machine
from tests.support import jobs, teachers

HOSTING = {
    "engine": "vllm",
    "gpus": 2,
    "tensorParallel": 2,
    "gpuMemoryUtilization": 0.4,
    "engineArgs": {"max_num_seqs": 7},
}
GPU_MACHINE = Machine("node", cores=8, cpu_limit=8, native_bf16=True, gpu_bytes=80 * 2**30)


@pytest.mark.parametrize("role", ["judge", "teacher"])
def test_a_hosted_engine_gets_its_own_settings(check, tasks, tmp_path, role):
    folder = teachers.make_random(tmp_path / "hosted", max_position_embeddings=8192)
    model = {"name": str(folder), "trustRemoteCode": True}
    if role == "judge":
        environment = jobs.environment(path=tasks, rewards=[{"name": "judge", "model": "grader"}])
        plan = check(environment, rewardModels=[{"id": "grader"} | model | HOSTING])
    else:
        teacher = model | {"inference": HOSTING}
        plan = check(jobs.environment(path=tasks), teacher=teacher, algorithm={"name": "distill"})
    [frozen] = plan.frozen.values()
    supervisor = mock.create_autospec(ActorSupervisor, instance=True)
    supervisor.wait.return_value = [GPU_MACHINE]
    copies = hosted_models._ModelCopies(frozen, supervisor)
    copies.start()

    [actor] = copies.actors
    _, engine, config = actor.call.call_args.args
    assert (engine, config.gpus, config.gpu_memory_utilization) == ("vllm", 2, 0.4)
    assert config.arguments == {"max_num_seqs": 7}
    assert config.model.trust_remote_code
