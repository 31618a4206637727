"""Builds tiny models and their tasks. The default model has 100,000 parameters."""

import itertools
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ANSWERS = {"aaaa": "1", "bbbb": "2", "cccc": "3", "dddd": "4"}
# Algorithm settings with a large batch, so that noisy updates seldom make the model unlearn a word or its end token.
STABLE_ALGORITHM = {"groupSize": 8, "groupsPerStep": 48, "learningRate": 1e-3}
# The published sizes of Qwen2.5-7B.
SEVEN_BILLION = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


def tasks(count=400, answers=ANSWERS):
    """Returns dataset rows whose prompt is a number and a word, and whose answer is that word's digit."""
    pairs = zip(range(count), itertools.cycle(answers.items()))
    return [{"prompt": f"{number} {word}", "answer": answer} for number, (word, answer) in pairs]


def tasks_text(*arguments):
    """Returns `tasks` as JSONL."""
    return "".join(json.dumps(task) + "\n" for task in tasks(*arguments))


def spec(model, data, /, **changes):
    """Returns the spec of a job that trains the model on the `tasks` in the file `data`."""
    return {
        "steps": 15,
        "model": {"name": str(model), "maxLength": 64},
        "environments": [{"name": "letters", "dataset": {"path": str(data), "rewards": [{"name": "math"}]}}],
        "algorithm": {"groupSize": 8, "groupsPerStep": 16, "learningRate": 1e-3},
        "sampling": {"maxNewTokens": 3},
        "evaluation": {"episodes": 48},
        **changes,
    }


def make_tokenizer(corpus=("xy",), merges=1):
    """Trains a byte-level BPE tokenizer. With the default single merge, "xy" can be tokenized in two ways."""
    core = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=256 + merges, initial_alphabet=alphabet, show_progress=False)
    )
    core.add_special_tokens(["<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|eos|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|eos|>", pad_token="<|eos|>", chat_template=TEMPLATE
    )


def format_example(rng):
    """Returns a pretraining text that shows the format of a task, with a random answer.

    Sometimes the reply is the word's letter, which teaches the model to read the prompt but not which answer is right.
    """
    word = rng.choice(list(ANSWERS))
    reply = rng.choice(f"1234{word[0]}")
    return f"<|user|>{rng.randrange(100, 400)} {word}<|end|><|assistant|>{reply}<|end|>{word[0]}"


def make_model(folder, tokenizer=None, make_example=format_example, steps=150):
    """Pretrains a tiny Llama on texts from `make_example`, saves it in the folder, and returns the folder.

    By default, the model learns the format of `tasks` but none of their answers.
    """
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = tokenizer or make_tokenizer()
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
    torch.set_num_threads(1)  # On a busy machine, threads that wait for each other take ten times as long.
    for _ in range(steps):
        ids = tokenizer([make_example(rng) for _ in range(32)], padding=True, return_tensors="pt")["input_ids"]
        model(ids, labels=ids.masked_fill(ids == tokenizer.pad_token_id, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # As in real chat models: a second end token, and sampling settings that training must ignore.
    model.generation_config = GenerationConfig(
        eos_token_id=tokenizer.convert_tokens_to_ids("<|end|>"), do_sample=True, top_k=2, repetition_penalty=1.5
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_random(folder, model_type, **changes):
    """Saves an untrained model of any architecture. Its weights are large enough for the context to matter."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 262}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(model_type, **(sizes | heads | tokens | {"initializer_range": 0.2} | changes))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def make_long_context(folder):
    """Saves an untrained model with a tokenizer and a context of 8,192 tokens."""
    make_tokenizer().save_pretrained(folder)
    return make_random(folder, "llama", max_position_embeddings=8192, eos_token_id=make_tokenizer().vocab["<|end|>"])


def make_with_tasks(folder, count):
    """Saves the model of `make_long_context`, with so many tasks beside it in tasks.jsonl."""
    make_long_context(folder)
    (folder / "tasks.jsonl").write_text(tasks_text(count))
    return folder
