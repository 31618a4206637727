"""Does held-out reward rise with each algorithm, and only if the rewards mean something?

A tiny model is first taught a task's format, and none of its answers. An algorithm then trains it, and trains it again
with the rewards shuffled within each group. The driver's loop and its actors are the product's, on a local Ray.
"""

import dataclasses
import random
import tempfile
from pathlib import Path

from benchmarks import driving
from rljob.envs.text.frozenlake import FrozenLake
from rljob.envs.text.grids import MOVES
from tests.support import agents, jobs, tiny

SEEDS = (0, 1, 2)
SIZE, TURNS, HELD_OUT = 3, 6, 256
LEAST_GAIN = 0.2
WORDS = {letter * 4: str(number + 1) for number, letter in enumerate("abcdefgh")}


def random_walk(chance):
    lake = FrozenLake(SIZE)
    text = f"<|user|>{lake.reset(seed=chance.randrange(2**30), options={'split': 'train'})[0]}<|end|>"
    for _ in range(TURNS):
        observation, _, over, *_ = lake.step(move := chance.choice(list(MOVES)))
        text += f"<|assistant|>{move}<|end|><|user|>{observation}<|end|>"
        if over:
            break
    return text


def lake(folder):
    """Several turns."""
    chance = random.Random(0)
    tiny.make_model(folder, tiny.make_tokenizer([random_walk(chance) for _ in range(200)], merges=200), random_walk)
    return {"name": "lake", "text": {"id": "frozenlake", "config": {"size": SIZE}, "maxTurns": TURNS}}


def words(folder):
    """One turn: each of eight words stands for a digit."""

    def lesson(chance):
        """Repeating the reply and the word gives each token an embedding of its own, which LoRA could not learn."""
        word = chance.choice(list(WORDS))
        reply = chance.choice([*WORDS.values(), word[0]])
        return f"<|user|>{chance.randrange(100, 999)} {word}<|end|><|assistant|>{reply}<|end|>{reply * 4}{word}"

    tiny.make_model(folder, lesson=lesson, steps=250)
    (folder / "tasks.jsonl").write_text(tiny.tasks_text(999, WORDS))
    return jobs.environment("words", path=str(folder / "tasks.jsonl"), rewards=[{"name": "exact"}])


def shell(folder):
    """The built-in agent, in bubblewrap: each of two words stands for a digit that a command must write."""
    agents.make_model(folder)
    agents.digit_tasks(folder / "tasks", 500)
    return agents.environment(folder / "tasks", maxTurns=1, systemPrompt=agents.SYSTEM)


# Each has its task, steps, algorithm and LoRA.
RECIPES = {
    "grpo": (words, 16, {}, None),
    "async": (words, 18, {"maxStaleness": 2}, None),
    "ppo": (words, 18, {"name": "ppo", "learningRate": 2e-3, "critic": {"learningRate": 1e-3}}, {"rank": 16}),
    "stepReinforce": (lake, 24, {"name": "stepReinforce", "groupSize": 16, "groupsPerStep": 8}, None),
    "agent": (shell, 6, {"groupsPerStep": 4}, None),
}


def shuffled(group, chance):
    """The tasks reward only an episode's last turn."""
    rewards = chance.sample([each.turn_rewards[-1] for each in group], len(group))
    return [
        dataclasses.replace(each, turn_rewards=(*each.turn_rewards[:-1], reward))
        for each, reward in zip(group, rewards, strict=True)
    ]


def spec_for(model, environment, recipe, seed):
    _, steps, algorithm, lora = RECIPES[recipe]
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
    """Held-out reward before and after."""
    from rljob.jobs.language import job

    class Shuffling(job.LanguageJob):
        def start(self, checkpoint):
            super().start(checkpoint)
            hand_over, chance = self._flights.hand_over, random.Random(0)

            def shuffle_first(flights, wanted):
                for flight in flights:
                    flight.data = self._supervisor.runtime.put(shuffled(flight.data.result(), chance))
                hand_over(flights, wanted)

            self._flights.hand_over = shuffle_first

    _, evaluations = driving.drive(driving.plan_of(spec), Shuffling if shuffle else None)
    return evaluations[0]["reward"], evaluations[-1]["reward"]


def run(*recipes):
    for recipe in recipes or RECIPES:
        with tempfile.TemporaryDirectory() as model:
            environment = RECIPES[recipe][0](Path(model))
            gains = {False: [], True: []}
            for seed in SEEDS:
                for shuffle, found in gains.items():
                    before, after = train(spec_for(model, environment, recipe, seed), shuffle)
                    rewards = "shuffled" if shuffle else "true"
                    print(f"{recipe}, seed {seed}, {rewards} rewards: held-out {before:.3f} to {after:.3f}", flush=True)
                    found.append(after - before)
            # The control must gain under half of the least gain. A gain of under one episode counts as one.
            control = max(*gains[True], 1 / HELD_OUT)
            yield {"name": f"{recipe}: the least gain, over 0.2", "ratio": min(gains[False]) / LEAST_GAIN, "target": 1}
            yield {
                "name": f"{recipe}: 0.1, over the most gain when shuffled",
                "ratio": LEAST_GAIN / 2 / control,
                "target": 1,
            }
