"""GRPO beside TRL's GRPOTrainer: the same model, tasks, rewards and recipe, with one trainer and vLLM each.

Times are of the steps alone, without evaluating. The first step, which warms up, counts only towards the time to 0.9,
at which a run ends.
"""

import statistics

from benchmarks import driving, turns
from rljob_cli import yaml_text
from tests.support import jobs, needs

GOAL = 0.9
QUICKSTART = yaml_text.load_documents((needs.ROOT / "examples/quickstart.yaml").read_text())[0]["spec"] | {
    "trainer": {"gpus": int(turns.GPU)}
}


def gsm8k_spec(seed, **changes):
    rewards = [{"name": "math"}, {"function": "parts:wobble", "weight": 0.1}]
    prompt = r"Reason step by step, and put your final answer in \boxed{}."
    dataset = {"path": str(needs.shared("data/gsm8k/train.jsonl")), "systemPrompt": prompt, "rewards": rewards}
    own = {
        "seed": seed,
        "steps": 2,
        "model": QUICKSTART["model"] | {"maxLength": 512},
        "environments": [{"name": "gsm8k", "dataset": dataset}],
        "code": {"path": "code"},
        "algorithm": {"groupSize": 8, "groupsPerStep": 32 if turns.GPU else 2, "learningRate": 1e-6},
        "sampling": {"maxNewTokens": 128},
        "evaluation": {"episodes": 1},
        "trainer": QUICKSTART["trainer"],
    }
    return jobs.spec(**{name: value for name, value in (own | changes).items() if value is not None})


def compare(spec_for):
    """For each side and round, the seconds of each step, and the held-out reward by step."""
    plans = [driving.plan_of(spec_for(seed)) for seed in range(turns.ROUNDS)]

    def ours(seed):
        metrics, evaluations = driving.drive(plans[seed], enough=lambda held_out: held_out.last.reward >= GOAL)
        parts = ("sampleSeconds", "learnSeconds", "sendSeconds", "rowsTrained", "replyTokens", "mismatch")
        print({part: round(statistics.fmean(line[part] for line in metrics[1:]), 4) for part in parts})
        curve = [[line["step"], line["reward"]] for line in evaluations]
        return {"seconds": [line["seconds"] for line in metrics], "curve": curve}

    def trl(seed):
        plan = plans[seed]
        (supply,) = plan.supplies.values()
        given = {"spec": plan.record("peer").spec, "gpu": turns.GPU, "model": str(plan.model.with_weights())}
        return turns.peer(
            "with_trl", given | {"goal": GOAL, "train": trained_on(plan), "heldOut": rows(supply.held_out)}
        )

    return turns.in_turn(ours, trl)


def trained_on(plan):
    """The tasks of our run, in its order."""
    from rljob.envs.mixture import Mixture

    ((name, supply),) = plan.supplies.items()
    mixture = Mixture({name: supply.train}, {name: 1}, plan.spec.seed)
    return rows([mixture.task(mixture.draw()) for _ in range(plan.spec.steps * plan.spec.algorithm.groups_per_step)])


def rows(tasks):
    return [{"prompt": tasks[n].messages, "answer": tasks[n].row["answer"]} for n in range(len(tasks))]


def a_step(runs):
    return [statistics.fmean(run["seconds"][1:]) for run in runs]


def to_goal(runs):
    """A run that never gets there counts with all its steps, and is named."""
    reached = [next((step for step, reward in run["curve"] if reward >= GOAL), None) for run in runs]
    print(f"Steps to {GOAL}: {reached}")
    return [sum(run["seconds"][:step]) for run, step in zip(runs, reached, strict=True)], None not in reached


def quickstart():
    ours, trl = compare(
        lambda seed: jobs.spec(**QUICKSTART | {"seed": seed, "evaluation": {"every": 3, "episodes": 128}})
    )
    yield turns.ratio("grpo, quickstart: TRL's seconds a step, over ours", a_step(trl), a_step(ours), 3)
    (own, reached), (theirs, _) = to_goal(ours), to_goal(trl)
    found = turns.ratio(f"grpo, quickstart: TRL's seconds to {GOAL}, over ours", theirs, own, 3)
    yield found if reached else found | {"ratio": 0}


def gsm8k():
    ours, trl = compare(gsm8k_spec)
    yield turns.ratio("grpo, GSM8K: TRL's seconds a step, over ours", a_step(trl), a_step(ours), 2.5)


def run(*cases):
    if not turns.GPU:
        needs.vllm()
    for case in cases or ("quickstart", "gsm8k"):
        yield from {"quickstart": quickstart, "gsm8k": gsm8k}[case]()
