"""Searches one grid of settings for `distillation`, for GRPO and for distillation alike.

It trains in plain torch, which is much quicker than a job, on a seed that the benchmark does not use.
"""

import itertools
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.code import route

SEED = 100
LEARNING_RATES = (3e-4, 1e-3, 3e-3)
# The pairs of groupSize and groupsPerStep. A group of 1 gives GRPO nothing to learn from.
BATCHES = ((1, 16), (4, 4), (8, 4), (8, 8), (8, 16))
# Both give partial credit, and 1 only if every move is right. Distillation does not learn from either.
REWARDS = (route.right_places, route.right_moves)
REPLY_TOKENS = route.MOVES + 2
MAX_TOKENS = 80_000
HELD_OUT = 64
EVALUATE_EVERY = 4


class PlainTrainer:
    """Trains the pupil with RLJob's default recipe: by distillation if there is a teacher, and otherwise by GRPO."""

    def __init__(self, pupil, teacher, learning_rate, reward):
        self.reward = reward
        self.tokenizer = AutoTokenizer.from_pretrained(pupil)
        self.model = AutoModelForCausalLM.from_pretrained(pupil)
        self.teacher = teacher and AutoModelForCausalLM.from_pretrained(teacher).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate, weight_decay=0)
        self.end_token = self.tokenizer.convert_tokens_to_ids("<|end|>")

    def encode(self, texts):
        return self.tokenizer(texts, return_tensors="pt")["input_ids"]

    @torch.no_grad()
    def sample(self, prompts):
        """Returns the prompts followed by their replies, a mask of the replies' tokens, and the rewards."""
        ids = self.encode([f"<|user|>{prompt}<|end|><|assistant|>" for prompt in prompts])
        output = self.model(ids)
        for _ in range(REPLY_TOKENS):
            token = torch.multinomial(output.logits[:, -1].softmax(-1), 1)
            ids = torch.cat([ids, token], 1)
            output = self.model(token, past_key_values=output.past_key_values)
        is_end = ids[:, -REPLY_TOKENS:] == self.end_token
        replies = [text.partition("<|end|>")[0] for text in self.tokenizer.batch_decode(ids[:, -REPLY_TOKENS:])]
        rewards = [
            self.reward(reply, {"answer": route.solution(prompt[-1])})
            for reply, prompt in zip(replies, prompts, strict=True)
        ]
        return ids, is_end.cumsum(1) - is_end.int() == 0, torch.tensor(rewards)

    def step(self, prompts, group_size):
        """Takes a step, and returns the number of tokens that it sampled."""
        ids, sampled, rewards = self.sample([prompt for prompt in prompts for _ in range(group_size)])
        log_pi = reply_log_probabilities(self.model, ids)
        if self.teacher:
            advantages = reply_log_probabilities(self.teacher, ids) - log_pi.detach()
        else:
            by_group = rewards.view(-1, group_size)
            advantages = (by_group - by_group.mean(1, keepdim=True)).view(-1, 1)
        if advantages.any():
            self.optimizer.zero_grad()
            (-advantages * log_pi)[sampled].mean().backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
        return int(sampled.sum())

    @torch.no_grad()
    def accuracy(self, prompts):
        """Returns the share of the solutions' letters that are the likeliest. At 1, greedy decoding is always right."""
        ids = self.encode([f"<|user|>{prompt}<|end|><|assistant|>{route.solution(prompt[-1])}" for prompt in prompts])
        length = REPLY_TOKENS - 1
        return float((self.model(ids).logits[:, -length - 1 : -1].argmax(-1) == ids[:, -length:]).float().mean())


def reply_log_probabilities(model, ids):
    log_p = model(ids).logits[:, -REPLY_TOKENS - 1 : -1].log_softmax(-1)
    return log_p.gather(-1, ids[:, -REPLY_TOKENS:, None])[..., 0]


def train(trainer, batch, limit):
    """Trains until the held-out accuracy is 1 or the tokens reach `limit`. Returns both."""
    torch.manual_seed(SEED)
    rng = random.Random(SEED)
    held_out = [route.random_prompt(rng) for _ in range(HELD_OUT)]
    group_size, groups = batch
    tokens = 0
    accuracy = 0.0
    while accuracy < 1 and tokens < limit:
        for _ in range(EVALUATE_EVERY):
            tokens += trainer.step([route.random_prompt(rng) for _ in range(groups)], group_size)
        accuracy = trainer.accuracy(held_out)
    return tokens, accuracy


def search(pupil, teacher):
    """Prints each setting's result. A setting is given up once it has needed more than the best so far."""
    fewest = MAX_TOKENS
    batches = BATCHES if teacher else [batch for batch in BATCHES if batch[0] > 1]
    for batch, learning_rate, reward in itertools.product(
        batches[::-1], LEARNING_RATES, REWARDS[: 1 if teacher else 2]
    ):
        tokens, accuracy = train(PlainTrainer(pupil, teacher, learning_rate, reward), batch, fewest)
        method = "distill" if teacher else f"grpo with {reward.__name__}"
        print(f"{method}, {batch}, {learning_rate}: accuracy {accuracy:.2f} after {tokens} tokens", flush=True)
        fewest = min(fewest, tokens)
