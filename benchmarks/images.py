"""Checks that a model learns a task that only the picture can answer, and that it does not from the wrong pictures.

Every task has the same text, and a noisy picture in one of eight colours, each of which stands for a digit. A tiny
Qwen3-VL is pretrained to tell the colours apart and to reply with a digit, but not with the right one. GRPO then trains
it with its tower frozen: on the tasks, with the training tasks' pictures shuffled, and with the rewards shuffled.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoProcessor

from benchmarks import learning
from tests.support import families, jobs, vision

COLOURS = list(itertools.product((40, 215), repeat=3))
DIGITS = "12345678"
LETTERS = "abcdefgh"
QUESTION = "Which?"
TRAINING_TASKS = 1024
STEPS = 20
PRETRAINING_STEPS = 250
CONTROLS = ("pictures", "rewards")


def make_model(folder):
    """Saves the pretrained model. Each colour has a letter, which is sometimes the reply and always follows it."""
    vision.save(folder, "Qwen3-VL", initializer_range=0.02)
    model = families.load(folder)
    processor = AutoProcessor.from_pretrained(folder)
    prompt = processor.apply_chat_template([vision.ask(vision.picture(0), QUESTION)], add_generation_prompt=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    rng = np.random.default_rng(0)
    for _ in range(PRETRAINING_STEPS):
        colours = rng.integers(len(COLOURS), size=32)
        replies = [rng.choice([*DIGITS, LETTERS[colour]]) for colour in colours]
        texts = [
            f"{prompt}{reply}<|im_end|>{reply * 4}{LETTERS[colour] * 4}"
            for reply, colour in zip(replies, colours, strict=True)
        ]
        pictures = [vision.coloured(COLOURS[colour], rng).to_pil() for colour in colours]
        inputs = processor(text=texts, images=pictures, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["mm_token_type_ids"] == 1, -100)
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def write_tasks(path, count, seed, shuffle=False):
    """Writes tasks as verl's Parquet, and returns the path. `shuffle` gives each another task's picture."""
    rng = np.random.default_rng(seed)
    colours = np.arange(count) % len(COLOURS)
    pictures = [vision.coloured(COLOURS[colour], rng) for colour in colours]
    if shuffle:
        rng.shuffle(pictures)
    return str(vision.write_verl_parquet(path, pictures, [DIGITS[colour] for colour in colours], QUESTION))


def gain(folder, seed, control):
    """Trains the model, with the `control` shuffled if there is one, and returns the gain in held-out reward."""
    environment = jobs.environment(
        "colours",
        path=write_tasks(folder / "train.parquet", TRAINING_TASKS, seed, shuffle=control == "pictures"),
        evalPath=write_tasks(folder / "held-out.parquet", learning.HELD_OUT, seed + 100),
        rewards=[{"name": "exact"}],
    )
    spec = learning.spec_for(folder / "model", environment, "grpo", seed)
    spec = spec.updated(steps=STEPS, model=spec.model.updated(max_length=128))
    before, after = learning.train(spec, shuffle=control == "rewards")
    print(f"seed {seed}, {control or 'nothing'} shuffled: held-out {before:.3f} to {after:.3f}", flush=True)
    return after - before


def run(*seeds):
    gains = {control: [] for control in (None, *CONTROLS)}
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder, "model"))
        for seed, control in itertools.product(map(int, seeds or learning.SEEDS), gains):
            gains[control].append(gain(Path(folder), seed, control))
    yield {"name": "images: the least gain, over 0.2", "ratio": min(gains[None]) / learning.MIN_GAIN, "target": 1}
    for control in CONTROLS:
        most = max(*gains[control], 1 / learning.HELD_OUT)  # The floor is one held-out episode.
        name = f"images: 0.1, over the most gain with the {control} shuffled"
        yield {"name": name, "ratio": learning.MIN_GAIN / 2 / most, "target": 1}
