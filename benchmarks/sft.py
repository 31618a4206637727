"""Compares sft with TRL's SFTTrainer, on GSM8K's solutions after a system prompt with four worked examples.

Both train the same model on the same rows in the same order. The first step is a warm-up. Our time for a step includes
tokenising and reporting, and TRL's does not.
"""

import json

from benchmarks import comparison, grpo, local_driver
from rljob.envs.mixture import Mixture
from rljob.envs.supervised.demonstrations import Demonstration
from rljob.jobs.language.supervised_job import SupervisedJob
from tests.support import jobs, needs

WORKED_EXAMPLES = 4


def spec_for(seed):
    path = needs.shared("data/gsm8k/train.jsonl")
    examples = [json.loads(line) for line in path.read_text().splitlines()[:WORKED_EXAMPLES]]
    worked = "\n\n".join(f"Question: {example['question']}\nAnswer: {example['answer']}" for example in examples)
    dataset = {"path": str(path), "systemPrompt": f"Solve each question as in these examples.\n\n{worked}"}
    return jobs.spec(
        seed=seed,
        steps=10 if comparison.GPU else 3,
        model=grpo.QUICKSTART["model"] | {"maxLength": 2048},
        environments=[{"name": "gsm8k", "dataset": dataset}],
        algorithm={"name": "sft", "groupsPerStep": 128 if comparison.GPU else 8},
        evaluation={"episodes": 0},
        trainer=grpo.QUICKSTART["trainer"],
    )


def conversations(plan):
    """Returns the rows that the RLJob run trains on, in the same order."""
    mixture = Mixture({"gsm8k": plan.splits["gsm8k"].train}, {"gsm8k": 1}, plan.spec.seed)
    refs = mixture.upcoming(plan.spec.steps * plan.spec.algorithm.groups_per_step)
    return [{"messages": Demonstration.of(mixture.task(ref)).messages} for ref in refs]


def run():
    plans = [local_driver.run_preflight(spec_for(seed)) for seed in range(comparison.ROUNDS)]
    first = conversations(plans[0])
    lengths = [plans[0].chat.prompt_length(row["messages"]) for row in first]
    shared = plans[0].chat.prompt_length(first[0]["messages"][:1])
    print(f"A row has about {sum(lengths) // len(lengths)} tokens, of which the system prompt has {shared}.")

    def ours(seed):
        metrics, _ = local_driver.run_job(plans[seed], SupervisedJob)
        seconds = [line["wallSeconds"] for line in metrics]
        return {"seconds": seconds, "losses": [round(line["loss"], 3) for line in metrics]}

    def trl(seed):
        plan = plans[seed]
        settings = {"spec": plan.record("peer").spec, "gpu": comparison.GPU, "model": str(plan.model.with_weights())}
        return comparison.run_peer("with_trl_sft", settings | {"train": conversations(plan)})

    our_seconds, trl_seconds = map(grpo.seconds_per_step, comparison.alternate(ours, trl))
    yield comparison.median_ratio("sft: TRL's seconds a step, over ours", trl_seconds, our_seconds, 1.5)
