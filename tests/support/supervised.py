"""Specs and helpers for tests of supervised fine-tuning."""

import itertools
import json

from rljob.envs.supervised.demonstrations import Demonstration
from tests.support import tiny


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def environment(path, name="chats", weight=1, **dataset):
    return {"name": name, "weight": weight, "dataset": {"path": str(path), **dataset}}


def spec(model, *environments, **changes):
    """Returns the spec of a short sft job on the tiny model."""
    return {
        "steps": 6,
        "model": {"name": str(model), "maxLength": 64},
        "environments": list(environments),
        "algorithm": {"name": "sft", "groupsPerStep": 16, "learningRate": 1e-3},
        "evaluation": {"episodes": 24},
        **changes,
    }


def write_conversations(path, count=200):
    """Writes `tiny.tasks` as conversations with the right replies, and returns the path."""
    rows = ({"messages": [user(task["prompt"]), assistant(task["answer"])]} for task in tiny.tasks(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def plan_for(check, *environments, **changes):
    """Runs the preflight of an sft job that holds nothing out, unless `changes` say so."""
    settings = {"algorithm": {"name": "sft"}, "sampling": None, "evaluation": {"episodes": 0}}
    return check(*environments, **(settings | changes))


def marked(chat, row):
    """Returns a row's text, with each stretch of trained tokens in double brackets."""
    text = ""
    pairs = zip(row.sampled_T.tolist(), row.tokens_T.tolist(), strict=True)
    for trained, group in itertools.groupby(pairs, lambda pair: pair[0]):
        piece = chat.tokenizer.decode([token for _, token in group])
        text += f"[[{piece}]]" if trained else piece
    return text


def trained_texts(plan, name="chats"):
    """Returns `marked` for each row of each training task of an environment."""
    tasks = plan.splits[name].train
    demonstrations = (Demonstration.of(tasks[index]) for index in range(len(tasks)))
    return [marked(plan.chat, row) for one in demonstrations for row in one.rows(plan.chat, plan.resolved.max_length)]
