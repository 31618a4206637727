"""A new kind of environment takes one class and one entry in the registry. This file adds one, and trains on it."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import load_file

import rljob
from rljob.envs import registry
from rljob.envs.base import Environment, EnvironmentCheck
from rljob.envs.conversation import Conversation
from rljob.envs.tasks import Task, TaskSplits
from rljob_cli import check_command, manifests
from tests.support import jobs, runs, tiny

# A released kind has a field of its own in the spec. This one borrows a class name that no module defines, so any
# shared code that took it for a text environment would fail.
SELECTOR = "no_such_module:Repeat"


class RepeatEnvironment(Environment):
    """Asks twice for a reply, and pays for every distinct character in the two."""

    spec_field = "text"

    @classmethod
    def handles(cls, settings):
        return settings.text is not None and settings.text.class_ == SELECTOR

    def tasks(self, context, field):
        tasks = [Task(self.settings.name, f"task {n}", [{"role": "user", "content": f"{n} aaaa"}]) for n in range(12)]
        return TaskSplits(train=tasks[2:], held_out=tasks[:2], all_tasks=tasks, digest="twelve")

    async def run_group(self, task, samplers, trainer_state):
        return await asyncio.gather(*(self._run_episode(task, sampler) for sampler in samplers))

    async def _run_episode(self, task, sampler):
        conversation = Conversation(sampler, task.messages)
        first = await conversation.reply()
        conversation.messages += task.messages
        second = await conversation.reply()
        return conversation.to_rollout(task, "stop", reward=float(len(set(first + second))))

    async def check(self, context):
        messages = context.splits.all_tasks[0].messages
        return EnvironmentCheck(messages, context.chat.render(messages))


@pytest.fixture
def manifest(tmp_path, tiny_model, tasks, monkeypatch):
    monkeypatch.setattr(registry, "KINDS", [RepeatEnvironment, *registry.KINDS])
    changes = {
        "steps": 2,
        "environments": [{"name": "repeat", "text": {"class": SELECTOR}}],
        "algorithm": {"groupSize": 8, "groupsPerStep": 2, "learningRate": 1e-3},
        "inference": {"engine": "transformers"},
    }
    return jobs.write(tmp_path, tiny.spec(tiny_model, tasks, **changes))


def test_it_is_checked(manifest, capsys):
    check_command.check(manifests.load(manifest, []), manifest, as_json=True, solutions=False)
    [report] = json.loads(capsys.readouterr().out)["environments"]
    assert (report["tasks"], report["train"], report["heldOut"]) == (12, 10, 2)
    assert "0 aaaa" in report["sample"]["rendered"]


def test_it_is_trained_on(manifest, tmp_path, tiny_model):
    status = rljob.run(manifest, output=tmp_path / "run", in_process=True)
    evaluation = status["evaluation"]["last"]
    assert (status["phase"], status["step"], evaluation["scored"] + evaluation["faulted"]) == ("Succeeded", 2, 2)
    for line in runs.lines(tmp_path / "run/metrics.jsonl"):
        assert line["environments"]["repeat"]["turns"] == 2
        assert line["gradientNorm"] > 0
    before = load_file(tiny_model / "model.safetensors")
    after = load_file(tmp_path / "run/export/model.safetensors")
    assert any(not torch.equal(after[name].float(), before[name].to(after[name].dtype).float()) for name in after)
