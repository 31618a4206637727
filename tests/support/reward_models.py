"""Builds tiny reward models: classifiers with a tokenizer unlike the policy's, and a judge."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from rljob.rewards import judging
from tests.support import tiny

# As in Llama 3, the template writes the start token, and the tokenizer would add another.
TEMPLATE = "<s>{% for m in messages %}<turn>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def make_tokenizer(template=TEMPLATE, **options):
    """Returns a byte-level tokenizer. One without a template frames pairs as BERT's does."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = ["<s>", "<pad>", "</s>", "<turn>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        [], trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    )
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A" if template else "<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template, **options
    )


def make_classifier(folder, model_type="llama", labels=("LABEL_0",), template=TEMPLATE, **changes):
    """Saves an untrained classifier, whose weights are large enough for every token to matter."""
    torch.manual_seed(0)
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if model_type == "bert" else [])]
    tokenizer = make_tokenizer(template, padding_side="left", model_input_names=inputs)
    settings = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        "id2label": dict(enumerate(labels)),
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(model_type, **SIZES | settings | changes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_trained_classifier(folder):
    """Saves a classifier that scores the right answer to one of `tiny.tasks` near 1, and any other reply near 0."""
    make_classifier(folder, initializer_range=0.05)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<pad>", padding_side="right")

    def loss_of_batch(rng):
        conversations = []
        targets = []
        for word, answer in rng.choices(list(tiny.ANSWERS.items()), k=32):
            other = "".join(rng.choices("1234abcd", k=rng.randrange(4)))
            reply = rng.choice([answer, *"1234", other])
            conversations.append(conversation(f"{rng.randrange(400)} {word}", reply))
            targets.append(float(reply == answer))
        inputs = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
        return torch.nn.functional.mse_loss(model(**inputs).logits[:, 0], torch.tensor(targets))

    _train(model, loss_of_batch, steps=500).save_pretrained(folder)
    return folder


def make_judge(folder):
    """Saves a language model that gives the reply 1 a score of 9, and the replies 2, 3 and 4 a score of 2."""

    def example(rng):
        word, answer = rng.choice(list(tiny.ANSWERS.items()))
        reply = rng.choice("111234")
        messages = [{"role": "user", "content": f"{rng.randrange(400)} {word}"}]
        system, user = judging.grading_messages(reply, {"answer": answer}, messages, judging.DEFAULT_RUBRIC)
        verdict = f"Score: {9 if reply == '1' else 2}"
        return f"<|system|>{system['content']}<|end|><|user|>{user['content']}<|end|><|assistant|>{verdict}<|end|>"

    def loss_of_batch(rng):
        inputs = tokenizer([example(rng) for _ in range(16)], padding=True, return_tensors="pt")
        is_verdict = (inputs.input_ids == tokenizer.vocab["<|assistant|>"]).cumsum(-1) * inputs.attention_mask
        return model(**inputs, labels=inputs.input_ids.masked_fill(is_verdict == 0, -100)).loss

    tokenizer = tiny.make_tokenizer([example(random.Random(seed)) for seed in range(20)], merges=200)
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder, tokenizer, steps=0))
    _train(model, loss_of_batch, steps=300).save_pretrained(folder)
    return folder


def _train(model, loss_of_batch, steps):
    rng = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    torch.set_num_threads(1)  # On a busy machine, threads that wait for each other take ten times as long.
    for _ in range(steps):
        loss_of_batch(rng).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def conversation(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def plain_logits(folder, prompt, replies, form="chat"):
    """Returns the logits of each reply, one at a time, as the model cards of reward models compute them."""
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    logits = []
    for reply in replies:
        if form == "chat":
            inputs = tokenizer.apply_chat_template(conversation(prompt, reply), return_tensors="pt")
        else:
            inputs = tokenizer(*([[prompt], [reply]] if form == "pair" else [reply]), return_tensors="pt")
        with torch.no_grad():
            logits.append(model(**inputs).logits[0])
    return torch.stack(logits)
