"""A model of 100,000 parameters that knows the format of a task, and none of its answers."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ANSWERS = {"aaaa": "1", "bbbb": "2", "cccc": "3", "dddd": "4"}


def tasks(count=400):
    words = list(ANSWERS)
    return [
        {"prompt": f"{number} {words[number % 4]}", "answer": ANSWERS[words[number % 4]]} for number in range(count)
    ]


def tasks_text():
    return "".join(json.dumps(task) + "\n" for task in tasks())


def spec(model, data, **changes):
    """A job in which the model learns `tasks`."""
    return {
        "steps": 15,
        "model": {"name": str(model), "maxLength": 64},
        "environments": [{"name": "letters", "dataset": {"path": str(data), "rewards": [{"name": "math"}]}}],
        "algorithm": {"groupSize": 8, "groupsPerStep": 16, "learningRate": 1e-3},
        "sampling": {"maxNewTokens": 3},
        "evaluation": {"episodes": 48},
        **changes,
    }


def make_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    # With one merge, "xy" can be spelt in two ways.
    vocabulary = {token: number for number, token in enumerate([*alphabet, "xy"])}
    core = Tokenizer(models.BPE(vocabulary, [("x", "y")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|eos|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|eos|>", chat_template=TEMPLATE)


def make_model(folder):
    torch.manual_seed(0)
    chance, tokenizer = random.Random(0), make_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        attention_dropout=0.1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(150):
        words = chance.choices(list(ANSWERS), k=32)
        # Now and then it says the word's letter, which teaches it to read the prompt but not which answer is right.
        replies = [chance.choice(f"1234{word[0]}") for word in words]
        texts = [
            f"<|user|>{chance.randrange(100, 400)} {word}<|end|><|assistant|>{reply}<|end|>{word[0]}"
            for word, reply in zip(words, replies, strict=True)
        ]
        ids = torch.tensor(tokenizer(texts)["input_ids"])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # As in real chat models: a second end token, and sampling settings that training must not pick up.
    model.generation_config = GenerationConfig(
        eos_token_id=tokenizer.convert_tokens_to_ids("<|end|>"), do_sample=True, top_k=2, repetition_penalty=1.5
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
