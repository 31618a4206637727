"""How often does the tests' learning job end below their bar by chance? Ours in one process, beside plain torch.

The peer is the default recipe written out, with random numbers of its own. A case names our engine, as in seeds:vllm.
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
STEPS, HELD_OUT, NEW_TOKENS, BAR = 30, 48, 3, 0.85


def ours(folder, engine, seed):
    spec = tiny.spec(folder, folder / "tasks.jsonl", steps=STEPS, algorithm=tiny.STEADY, seed=seed)
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        status = rljob.run(jobs.manifest(spec | {"inference": {"engine": engine}}), output, in_process=True)
    return status["evaluation"]["last"]["reward"]


class PlainGrpo:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(folder).eval()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), tiny.STEADY["learningRate"], weight_decay=0)
        self.ends = torch.tensor(self.tokenizer.convert_tokens_to_ids(["<|end|>", "<|eos|>"]))

    def logits(self, ids, mask):
        return self.model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits

    @torch.no_grad()
    def play(self, tasks, greedy):
        """The tokens, which of them are read, which were sampled, and the rewards."""
        prompts = [f"<|user|>{task['prompt']}<|end|><|assistant|>" for task in tasks]
        encoded = self.tokenizer(prompts, padding=True, return_tensors="pt")
        ids, mask, going = encoded["input_ids"], encoded["attention_mask"], torch.ones(len(tasks), dtype=torch.bool)
        for _ in range(NEW_TOKENS):
            last = self.logits(ids, mask)[:, -1]
            token = last.argmax(-1) if greedy else torch.multinomial(last.softmax(-1), 1)[:, 0]
            ids, mask = torch.cat([ids, token[:, None]], 1), torch.cat([mask, going[:, None]], 1)
            going = going & ~torch.isin(token, self.ends)
        sampled = mask[:, -NEW_TOKENS:].bool()
        replies = [
            row[own & ~torch.isin(row, self.ends)] for row, own in zip(ids[:, -NEW_TOKENS:], sampled, strict=True)
        ]
        scores = [
            score(self.tokenizer.decode(reply), task["answer"]) for reply, task in zip(replies, tasks, strict=True)
        ]
        return ids, mask, sampled, torch.tensor(scores)

    def step(self, tasks):
        size = tiny.STEADY["groupSize"]
        ids, mask, sampled, rewards = self.play([task for task in tasks for _ in range(size)], greedy=False)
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
    torch.manual_seed(seed)
    chance, trainer, size = random.Random(seed), PlainGrpo(folder), tiny.STEADY["groupsPerStep"]
    tasks = chance.sample(tiny.tasks(), len(tiny.tasks()))
    held_out, train = tasks[:HELD_OUT], tasks[HELD_OUT:]
    order = [task for _ in range(math.ceil(STEPS * size / len(train))) for task in chance.sample(train, len(train))]
    for step in range(STEPS):
        trainer.step(order[step * size : (step + 1) * size])
    return float(trainer.play(held_out, greedy=True)[-1].mean())


def summary(name, found):
    low = sorted(round(reward, 3) for reward in found if reward <= BAR)
    print(
        f"{name}: mean {statistics.fmean(found):.3f}; {len(low)} of {len(found)} at or under {BAR}: {low}", flush=True
    )
    return statistics.fmean(found)


def run(*engines):
    with tempfile.TemporaryDirectory() as path:
        (tiny.make_model(folder := Path(path)) / "tasks.jsonl").write_text(tiny.tasks_text())
        peer = summary("plain torch", [plain_torch(folder, seed) for seed in SEEDS])
        for engine in engines or ["transformers"]:
            mean = summary(engine, [ours(folder, engine, seed) for seed in SEEDS])
            # A run that loses one of the four words costs the mean about 0.0125, so this allows two more than the peer.
            yield {
                "name": f"seeds: final reward with {engine}, over plain torch's",
                "ratio": mean / peer,
                "target": 0.97,
            }
