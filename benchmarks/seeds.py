"""Measures how often the tests' learning job misses their threshold by chance, in RLJob and in plain torch.

RLJob runs in-process. The peer implements the default algorithm, with its own random numbers. A case selects RLJob's
engine, as in seeds:vllm.
"""

import contextlib
import functools
import io
import math
import random
import statistics
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rljob
from rljob.rewards import math as math_reward
from tests.support import jobs, tiny

SEEDS = range(20)
STEPS = 30
HELD_OUT = 48
NEW_TOKENS = 3
THRESHOLD = 0.85


def ours(folder, engine, seed):
    """Trains with RLJob, and returns the final held-out reward."""
    spec = tiny.spec(folder, folder / "tasks.jsonl", steps=STEPS, algorithm=tiny.STABLE_ALGORITHM, seed=seed)
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        status = rljob.run(jobs.manifest(spec | {"inference": {"engine": engine}}), output, in_process=True)
    return status["evaluation"]["last"]["reward"]


class PlainGrpo:
    """A minimal implementation of GRPO with RLJob's default settings."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(folder).eval()
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), tiny.STABLE_ALGORITHM["learningRate"], weight_decay=0
        )
        self.end_tokens = torch.tensor(self.tokenizer.convert_tokens_to_ids(["<|end|>", "<|eos|>"]))

    def logits(self, ids, mask):
        return self.model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits

    @torch.no_grad()
    def sample(self, tasks, greedy):
        """Samples a reply to each task. Returns the token ids, attention mask, mask of sampled tokens, and rewards."""
        prompts = [f"<|user|>{task['prompt']}<|end|><|assistant|>" for task in tasks]
        encoded = self.tokenizer(prompts, padding=True, return_tensors="pt")
        ids = encoded["input_ids"]
        mask = encoded["attention_mask"]
        unfinished = torch.ones(len(tasks), dtype=torch.bool)
        for _ in range(NEW_TOKENS):
            last = self.logits(ids, mask)[:, -1]
            token = last.argmax(-1) if greedy else torch.multinomial(last.softmax(-1), 1)[:, 0]
            ids = torch.cat([ids, token[:, None]], 1)
            mask = torch.cat([mask, unfinished[:, None]], 1)
            unfinished = unfinished & ~torch.isin(token, self.end_tokens)
        sampled = mask[:, -NEW_TOKENS:].bool()
        replies = [
            row[is_sampled & ~torch.isin(row, self.end_tokens)]
            for row, is_sampled in zip(ids[:, -NEW_TOKENS:], sampled, strict=True)
        ]
        scores = [
            score(self.tokenizer.decode(reply), task["answer"]) for reply, task in zip(replies, tasks, strict=True)
        ]
        return ids, mask, sampled, torch.tensor(scores)

    def step(self, tasks):
        size = tiny.STABLE_ALGORITHM["groupSize"]
        ids, mask, sampled, rewards = self.sample([task for task in tasks for _ in range(size)], greedy=False)
        advantages = (rewards.view(-1, size) - rewards.view(-1, size).mean(1, keepdim=True)).flatten()
        if advantages.any():
            log_p = self.logits(ids, mask)[:, -NEW_TOKENS - 1 : -1].log_softmax(-1)
            log_pi = log_p.gather(-1, ids[:, -NEW_TOKENS:, None])[..., 0]
            self.optimizer.zero_grad()
            (-(advantages[:, None] * log_pi)[sampled].mean()).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()


@functools.cache
def score(reply, answer):
    return float(math_reward(reply, {"answer": answer}))


def plain_torch(folder, seed):
    """Trains with `PlainGrpo`, and returns the final held-out reward."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    trainer = PlainGrpo(folder)
    size = tiny.STABLE_ALGORITHM["groupsPerStep"]
    tasks = rng.sample(tiny.tasks(), len(tiny.tasks()))
    held_out = tasks[:HELD_OUT]
    train = tasks[HELD_OUT:]
    order = [task for _ in range(math.ceil(STEPS * size / len(train))) for task in rng.sample(train, len(train))]
    for step in range(STEPS):
        trainer.step(order[step * size : (step + 1) * size])
    return float(trainer.sample(held_out, greedy=True)[-1].mean())


def summary(name, rewards):
    """Prints the mean reward and those that miss the threshold, and returns the mean."""
    low = sorted(round(reward, 3) for reward in rewards if reward <= THRESHOLD)
    print(
        f"{name}: mean {statistics.fmean(rewards):.3f}; {len(low)} of {len(rewards)} at or under {THRESHOLD}: {low}",
        flush=True,
    )
    return statistics.fmean(rewards)


def run(*engines):
    with tempfile.TemporaryDirectory() as path:
        folder = tiny.make_model(Path(path))
        (folder / "tasks.jsonl").write_text(tiny.tasks_text())
        peer = summary("plain torch", [plain_torch(folder, seed) for seed in SEEDS])
        for engine in engines or ["transformers"]:
            mean = summary(engine, [ours(folder, engine, seed) for seed in SEEDS])
            # A run that fails on one of the four words lowers the mean by about 0.0125. The target allows two more such
            # runs than the peer has.
            yield {
                "name": f"seeds: final reward with {engine}, over plain torch's",
                "ratio": mean / peer,
                "target": 0.97,
            }
