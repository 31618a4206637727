"""Compares tokens per second through the driver, a rollout worker, its rewards and the engine with vLLM alone.

vLLM gets the requests that RLJob's engine got, one step's at a time, with the same settings. The first step is a
warm-up, and is not timed.
"""

import dataclasses
import json
import tempfile
from unittest import mock

from benchmarks import comparison, grpo, local_driver
from rljob.jobs.language import engine_actor, placement
from tests.support import needs

STEPS = 2
GROUPS = 64 if comparison.GPU else 4


def record_request(path, request):
    with open(path, "a") as file:
        print(json.dumps(dataclasses.asdict(request)), file=file)


def recording_requests(path):
    """Returns a patch that makes the engine actor append each request to the file."""

    class EngineActor(engine_actor.EngineActor):
        async def generate(self, request):
            record_request(path, request)
            return await super().generate(request)

    return mock.patch.object(placement, "EngineActor", EngineActor)


def run():
    if not comparison.GPU:
        needs.vllm()
    requests = {}
    algorithm = {"groupSize": 8, "groupsPerStep": GROUPS, "maxStaleness": 0}
    changes = {"mode": "rollout", "steps": STEPS, "algorithm": algorithm, "evaluation": None, "trainer": None}
    plans = [
        local_driver.run_preflight(
            grpo.gsm8k_spec(seed, inference={"engine": "vllm", "gpus": int(comparison.GPU)}, **changes)
        )
        for seed in range(comparison.ROUNDS)
    ]

    def ours(seed):
        with tempfile.NamedTemporaryFile("r") as file, recording_requests(file.name):
            _, *metrics = local_driver.run_job(plans[seed])[0]
            requests[seed] = list(map(json.loads, file))
        tokens = sum(line["scored"] * line["replyTokens"] for line in metrics)
        return tokens / sum(line["wallSeconds"] for line in metrics)

    def vllm(seed):
        run_requests = requests[seed]
        plan = plans[seed]
        assert len(run_requests) == STEPS * 8 * GROUPS
        steps = [run_requests[start : start + 8 * GROUPS] for start in range(0, len(run_requests), 8 * GROUPS)]
        settings = {
            "model": str(plan.model.with_weights()),
            "maxLength": plan.resolved.max_length,
            "gpu": comparison.GPU,
        }
        return comparison.run_peer("with_vllm", settings | {"steps": steps})["rate"]

    yield comparison.median_ratio("rollouts: tokens a second, over bare vLLM", *comparison.alternate(ours, vllm), 0.9)
