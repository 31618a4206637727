"""Compares GRPO with TRL's GRPOTrainer, on the same model, tasks, rewards and settings, each with one trainer and vLLM.

Only training steps are timed, not evaluations. The first step is a warm-up, and counts only towards the time to reach a
held-out reward of 0.9, at which a run ends.
"""

import statistics

from benchmarks import comparison, local_driver
from rljob_cli import yaml_text
from tests.support import jobs, needs

GOAL = 0.9
QUICKSTART = yaml_text.load_documents((needs.ROOT / "examples/quickstart.yaml").read_text())[0]["spec"] | {
    "trainer": {"gpus": int(comparison.GPU)}
}


def gsm8k_spec(seed, **changes):
    """Returns the spec of a short GSM8K job. A change to None removes that field."""
    rewards = [{"name": "math"}, {"function": "parts:wobble", "weight": 0.1}]
    prompt = r"Reason step by step, and put your final answer in \boxed{}."
    dataset = {"path": str(needs.shared("data/gsm8k/train.jsonl")), "systemPrompt": prompt, "rewards": rewards}
    fields = {
        "seed": seed,
        "steps": 2,
        "model": QUICKSTART["model"] | {"maxLength": 512},
        "environments": [{"name": "gsm8k", "dataset": dataset}],
        "code": {"path": "code"},
        "algorithm": {"groupSize": 8, "groupsPerStep": 32 if comparison.GPU else 2, "learningRate": 1e-6},
        "sampling": {"maxNewTokens": 128},
        "evaluation": {"episodes": 1},
        "trainer": QUICKSTART["trainer"],
    }
    return jobs.spec(**{name: value for name, value in (fields | changes).items() if value is not None})


def compare(spec_for):
    """Runs both trainers on `spec_for(seed)` in each round, and returns RLJob's results and TRL's.

    Each result has the `seconds` of each step, and a `curve` of held-out reward by step.
    """
    plans = [local_driver.run_preflight(spec_for(seed)) for seed in range(comparison.ROUNDS)]

    def ours(seed):
        metrics, evaluations = local_driver.run_job(
            plans[seed], should_stop=lambda held_out: held_out.last.reward >= GOAL
        )
        keys = ("sampleSeconds", "learnSeconds", "sendSeconds", "rowsTrained", "replyTokens", "mismatch")
        print({key: round(statistics.fmean(line[key] for line in metrics[1:]), 4) for key in keys})
        curve = [[line["step"], line["reward"]] for line in evaluations]
        return {"seconds": [line["seconds"] for line in metrics], "curve": curve}

    def trl(seed):
        plan = plans[seed]
        (splits,) = plan.splits.values()
        settings = {"spec": plan.record("peer").spec, "gpu": comparison.GPU, "model": str(plan.model.with_weights())}
        return comparison.run_peer(
            "with_trl", settings | {"goal": GOAL, "train": training_rows(plan), "heldOut": to_rows(splits.held_out)}
        )

    return comparison.alternate(ours, trl)


def training_rows(plan):
    """Returns the rows that the RLJob run trains on, in the same order."""
    from rljob.envs.mixture import Mixture

    ((name, splits),) = plan.splits.items()
    mixture = Mixture({name: splits.train}, {name: 1}, plan.spec.seed)
    return to_rows([mixture.task(mixture.draw()) for _ in range(plan.spec.steps * plan.spec.algorithm.groups_per_step)])


def to_rows(tasks):
    """Converts tasks to dataset rows for TRL."""
    return [{"prompt": tasks[index].messages, "answer": tasks[index].row["answer"]} for index in range(len(tasks))]


def seconds_per_step(runs):
    """Returns each run's mean seconds per step, without the first step."""
    return [statistics.fmean(run["seconds"][1:]) for run in runs]


def seconds_to_goal(runs):
    """Returns each run's seconds to reach GOAL, and whether all did. A run that did not counts with all its steps."""
    reached = [next((step for step, reward in run["curve"] if reward >= GOAL), None) for run in runs]
    print(f"Steps to {GOAL}: {reached}")
    return [sum(run["seconds"][:step]) for run, step in zip(runs, reached, strict=True)], None not in reached


def quickstart():
    ours, trl = compare(
        lambda seed: jobs.spec(**QUICKSTART | {"seed": seed, "evaluation": {"every": 3, "episodes": 128}})
    )
    yield comparison.median_ratio(
        "grpo, quickstart: TRL's seconds a step, over ours", seconds_per_step(trl), seconds_per_step(ours), 3
    )
    our_seconds, reached = seconds_to_goal(ours)
    trl_seconds, _ = seconds_to_goal(trl)
    result = comparison.median_ratio(
        f"grpo, quickstart: TRL's seconds to {GOAL}, over ours", trl_seconds, our_seconds, 3
    )
    if not reached:
        result["ratio"] = 0
    yield result


def gsm8k():
    ours, trl = compare(gsm8k_spec)
    yield comparison.median_ratio(
        "grpo, GSM8K: TRL's seconds a step, over ours", seconds_per_step(trl), seconds_per_step(ours), 2.5
    )


def run(*cases):
    if not comparison.GPU:
        needs.vllm()
    for case in cases or ("quickstart", "gsm8k"):
        yield from {"quickstart": quickstart, "gsm8k": gsm8k}[case]()
