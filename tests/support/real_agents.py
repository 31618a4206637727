"""Runs the agents of examples/ in local sandboxes, which have no network, against a scripted engine."""

import asyncio
import json
import shutil
import subprocess

import yaml

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Reply, to_trajectories
from rljob.inference.engine import Decoding
from rljob.rollout.engine_router import EngineClient
from rljob.rollout.worker import GroupRequest, RolloutConfig, RolloutWorker
from tests.support import agents, needs, templates, tiny

END = "<|im_end|>"
# The tokenizer has a token for each byte, and an agent's first prompt has up to 50 KB.
CONTEXT_TOKENS = 2**17


def make_model(folder, template):
    """Saves an untrained model with one of the published chat templates."""
    tokenizer = templates.make_tokenizer(templates.read(template), END)
    tokenizer.save_pretrained(folder)
    sizes = {"max_position_embeddings": CONTEXT_TOKENS, "vocab_size": len(tokenizer)}
    return tiny.make_random(folder, "llama", eos_token_id=tokenizer.eos_token_id, **sizes)


def install(name):
    """Returns the folder that stands for an agent's image."""
    if not shutil.which("npm"):
        needs.missing("there is no npm")
    return subprocess.check_output([needs.ROOT / "tests/rig/agents", name], text=True).strip()


def example(name):
    """Returns the `agent` of an example's manifest."""
    manifest = yaml.safe_load((needs.ROOT / f"examples/{name}.yaml").read_text())
    return manifest["spec"]["environments"][0]["agent"]


def call(name, **arguments):
    """Returns a tool call in Qwen3's format, but not spaced as its template would write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}\n</tool_call>"


class ScriptedEpisode:
    """One episode of a plan's first task. `reply_to` is an async function from a prompt's text to the reply's."""

    def __init__(self, plan, folder, reply_to):
        self._plan = plan
        self._reply_to = reply_to
        with agents.local_broker(plan, folder) as sandbox_broker:
            rollouts = asyncio.run(self._run(sandbox_broker))
        self.episode = rollouts[0].episode
        assert self.episode.error is None, self.episode.error
        self.rows = to_trajectories(rollouts)[0].rows
        self.trained = [plan.chat.tokenizer.decode(row.tokens_T[row.sampled_T].tolist()) for row in self.rows]
        """The text that each row trains on."""

    def contents(self, role):
        return [message["content"] for message in self.episode.messages if message["role"] == role]

    async def _generate(self, request):
        chat = self._plan.chat
        tokens = chat.encode(await self._reply_to(chat.tokenizer.decode(list(request.prompt.tokens))) + END)
        return Reply(tuple(tokens), (-1.0,) * len(tokens), "stop", 0)

    async def _run(self, sandbox_broker):
        plan = self._plan
        config = RolloutConfig(plan.spec, plan.model, plan.resolved.max_length, plan.bundle, sandbox_broker.address)
        worker = RolloutWorker(config, [EngineClient(self._generate)])
        try:
            await worker.open()
            task = plan.splits["terminal"].all_tasks[0]
            return await worker.run_group(GroupRequest(task, 1, Decoding(Distribution(), 4096), 0))
        finally:
            await worker.close()
