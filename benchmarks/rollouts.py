"""Tokens a second through the driver, a rollout worker, its rewards and the engine, beside vLLM alone.

The peer gets the requests that our engine got, a step's at a time, with the same settings. The first step warms up.
"""

import dataclasses
import json
import tempfile
from unittest import mock

from benchmarks import driving, grpo, turns
from rljob.jobs.language import actors, placement
from tests.support import needs

STEPS, GROUPS = 2, 64 if turns.GPU else 4


def note(path, request):
    with open(path, "a") as file:
        print(json.dumps(dataclasses.asdict(request)), file=file)


def noting(path):
    class EngineActor(actors.EngineActor):
        async def generate(self, request):
            note(path, request)
            return await super().generate(request)

    return mock.patch.object(placement, "EngineActor", EngineActor)


def run():
    if not turns.GPU:
        needs.vllm()
    requests, algorithm = {}, {"groupSize": 8, "groupsPerStep": GROUPS, "maxStaleness": 0}
    changes = {"mode": "rollout", "steps": STEPS, "algorithm": algorithm, "evaluation": None, "trainer": None}
    plans = [
        driving.plan_of(grpo.gsm8k_spec(seed, inference={"engine": "vllm", "gpus": int(turns.GPU)}, **changes))
        for seed in range(turns.ROUNDS)
    ]

    def ours(seed):
        with tempfile.NamedTemporaryFile("r") as file, noting(file.name):
            _, *metrics = driving.drive(plans[seed])[0]
            requests[seed] = list(map(json.loads, file))
        return sum(line["scored"] * line["replyTokens"] for line in metrics) / sum(m["wallSeconds"] for m in metrics)

    def vllm(seed):
        own, plan = requests[seed], plans[seed]
        assert len(own) == STEPS * 8 * GROUPS
        steps = [own[start : start + 8 * GROUPS] for start in range(0, len(own), 8 * GROUPS)]
        given = {"model": str(plan.model.with_weights()), "maxLength": plan.resolved.max_length, "gpu": turns.GPU}
        return turns.peer("with_vllm", given | {"steps": steps})["rate"]

    yield turns.ratio("rollouts: tokens a second, over bare vLLM", *turns.in_turn(ours, vllm), 0.9)
