"""Checks that each algorithm raises the held-out reward, and that it does not when the rewards are meaningless.

A tiny model is pretrained on a task's format, but not on its answers. Each algorithm then trains it twice: with the
true rewards, and with the rewards shuffled within each group. The runs use the real driver loop and actors, on a local
Ray.
"""

import dataclasses
import random
import tempfile
from pathlib import Path

from benchmarks import local_driver
from rljob.envs.text.frozenlake import FrozenLake
from rljob.envs.text.grids import MOVES
from tests.support import agents, jobs, tiny

SEEDS = (0, 1, 2)
SIZE = 3
TURNS = 6
HELD_OUT = 256
MIN_GAIN = 0.2
WORDS = {letter * 4: str(number + 1) for number, letter in enumerate("abcdefgh")}


def random_walk(rng):
    """Returns the text of a FrozenLake episode with random moves, for pretraining."""
    lake = FrozenLake(SIZE)
    text = f"<|user|>{lake.reset(seed=rng.randrange(2**30), options={'split': 'train'})[0]}<|end|>"
    for _ in range(TURNS):
        move = rng.choice(list(MOVES))
        observation, _, terminated, *_ = lake.step(move)
        text += f"<|assistant|>{move}<|end|><|user|>{observation}<|end|>"
        if terminated:
            break
    return text


def lake(folder):
    """Saves a model for FrozenLake, which has several turns, and returns the environment's spec."""
    rng = random.Random(0)
    tiny.make_model(folder, tiny.make_tokenizer([random_walk(rng) for _ in range(200)], merges=200), random_walk)
    return {"name": "lake", "text": {"id": "frozenlake", "config": {"size": SIZE}, "maxTurns": TURNS}}


def words(folder):
    """Saves a model for a single-turn task that maps eight words to digits, and returns the environment's spec."""

    def make_example(rng):
        """Repeats the reply and the word, so that each token gets a distinct embedding. LoRA could not learn those."""
        word = rng.choice(list(WORDS))
        reply = rng.choice([*WORDS.values(), word[0]])
        return f"<|user|>{rng.randrange(100, 999)} {word}<|end|><|assistant|>{reply}<|end|>{reply * 4}{word}"

    tiny.make_model(folder, make_example=make_example, steps=250)
    (folder / "tasks.jsonl").write_text(tiny.tasks_text(999, WORDS))
    return jobs.environment("words", path=str(folder / "tasks.jsonl"), rewards=[{"name": "exact"}])


def shell(folder):
    """Saves a model for the built-in agent in bubblewrap, and returns the environment's spec.

    The agent's command must write the digit that the prompt's word stands for. There are two words.
    """
    agents.make_model(folder)
    agents.digit_tasks(folder / "tasks", 500)
    return agents.environment(folder / "tasks", maxTurns=1, systemPrompt=agents.SYSTEM)


# For each case: the function that sets up its task, the number of steps, and the algorithm and LoRA settings.
CASES = {
    "grpo": (words, 16, {}, None),
    "async": (words, 18, {"maxStaleness": 2}, None),
    "ppo": (words, 18, {"name": "ppo", "learningRate": 2e-3, "critic": {"learningRate": 1e-3}}, {"rank": 16}),
    "stepReinforce": (lake, 24, {"name": "stepReinforce", "groupSize": 16, "groupsPerStep": 8}, None),
    "agent": (shell, 6, {"groupsPerStep": 4}, None),
}


def shuffled(group, rng):
    """Returns the group with its rewards shuffled. These tasks reward only an episode's last turn."""
    rewards = rng.sample([trajectory.turn_rewards[-1] for trajectory in group], len(group))
    return [
        dataclasses.replace(trajectory, turn_rewards=(*trajectory.turn_rewards[:-1], reward))
        for trajectory, reward in zip(group, rewards, strict=True)
    ]


def spec_for(model, environment, case, seed):
    _, steps, algorithm, lora = CASES[case]
    return jobs.spec(
        steps=steps,
        seed=seed,
        model={"name": str(model), "lora": lora},
        environments=[environment],
        algorithm={"groupSize": 8, "groupsPerStep": 16, "learningRate": 1e-3} | algorithm,
        sampling={"maxNewTokens": 24 if "agent" in environment else 4},
        evaluation={"episodes": HELD_OUT, "sampling": {"temperature": 1}},
        inference={"engine": "transformers"},
    )


def train(spec, shuffle):
    """Trains the job, and returns the held-out reward before and after."""
    from rljob.jobs.language import job

    class ShufflingJob(job.LanguageJob):
        def start(self, checkpoint):
            super().start(checkpoint)
            send_to_trainer = self._dispatcher.send_to_trainer
            rng = random.Random(0)

            def shuffle_first(groups, should_train_on):
                for group in groups:
                    group.trajectories_future = self._supervisor.runtime.put(
                        shuffled(group.trajectories_future.result(), rng)
                    )
                send_to_trainer(groups, should_train_on)

            self._dispatcher.send_to_trainer = shuffle_first

    _, evaluations = local_driver.run_job(local_driver.run_preflight(spec), ShufflingJob if shuffle else None)
    return evaluations[0]["reward"], evaluations[-1]["reward"]


def run(*cases):
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as model:
            environment = CASES[case][0](Path(model))
            gains = {False: [], True: []}
            for seed in SEEDS:
                for shuffle, case_gains in gains.items():
                    before, after = train(spec_for(model, environment, case, seed), shuffle)
                    rewards = "shuffled" if shuffle else "true"
                    print(f"{case}, seed {seed}, {rewards} rewards: held-out {before:.3f} to {after:.3f}", flush=True)
                    case_gains.append(after - before)
            # Runs with shuffled rewards must gain less than half of MIN_GAIN. The floor is one held-out episode.
            shuffled_gain = max(*gains[True], 1 / HELD_OUT)
            yield {"name": f"{case}: the least gain, over 0.2", "ratio": min(gains[False]) / MIN_GAIN, "target": 1}
            yield {
                "name": f"{case}: 0.1, over the most gain when shuffled",
                "ratio": MIN_GAIN / 2 / shuffled_gain,
                "target": 1,
            }
