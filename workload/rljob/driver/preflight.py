"""Checks a job without Ray or a GPU, and resolves its defaults."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rljob.driver.workspace import Workspace
from rljob.envs import probes
from rljob.envs.datasets import loading
from rljob.envs.scoring import Scorer
from rljob.inference import choice
from rljob.models import files, network
from rljob.models.chat import Chat
from rljob.storage.folder import RunRecord
from rljob.usercode.snapshot import Snapshot
from rljob_api.errors import Refusal
from rljob_api.spec import RLJobSpec, Sampling
from rljob_api.status import Resolved

DEFAULT_MAX_LENGTH = 8192
DEFAULT_MAX_NEW_TOKENS = 1024
ZERO_3_FROM_PARAMETERS = 3_000_000_000


@dataclass(frozen=True)
class Plan:
    """A job with all its inputs read."""

    spec: RLJobSpec
    resolved: Resolved
    model: files.ModelFiles
    chat: Chat
    code: Snapshot | None
    data: dict[str, loading.Loaded]

    def record(self, name: str) -> RunRecord:
        spec = self.spec.to_json()
        # Pod settings may hold secrets, and say nothing about what is learned.
        for part in (spec, spec["driver"], spec["trainer"], spec["inference"], spec["rollout"]):
            del part["pod"]
        spec["model"]["maxLength"] = self.resolved.max_length
        spec["sampling"]["maxNewTokens"] = self.resolved.max_new_tokens
        spec["evaluation"]["sampling"] = evaluation_sampling(self.spec, self.resolved.max_new_tokens).to_json()
        spec["inference"]["engine"] = self.resolved.engine
        spec["trainer"]["deepspeed"]["zero"] = self.resolved.zero
        return RunRecord(name=name, spec=spec, resolved=self.resolved)


def evaluation_sampling(spec: RLJobSpec, max_new_tokens: int) -> Sampling:
    given = {name: getattr(spec.evaluation.sampling, name) for name in spec.evaluation.sampling.model_fields_set}
    return spec.sampling.but(**{"temperature": 0.0, "max_new_tokens": max_new_tokens, **given})


def check(spec: RLJobSpec, workspace: Workspace, notice: Callable[[str], None], revision: str | None = None) -> Plan:
    """Everything that can be known before a GPU is taken, the quickest checks first."""
    code = _snapshot(spec, workspace)
    with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch, contextlib.ExitStack() as stack:
        folder = code.unpack(Path(scratch)) if code else None
        runner = stack.enter_context(asyncio.Runner())
        scorers = [
            stack.enter_context(contextlib.closing(Scorer(each.dataset.rewards, folder))) for each in spec.environments
        ]
        for index, scorer in enumerate(scorers):
            runner.run(probes.check_imports(scorer, _field(index), _searched(spec, workspace)))
        plan = read(spec, workspace, notice, revision)
        for index, (scorer, data) in enumerate(zip(scorers, plan.data.values(), strict=True)):
            runner.run(probes.try_rewards(scorer, data.everything, _field(index), notice))
    return plan


def read(spec: RLJobSpec, workspace: Workspace, notice: Callable[[str], None], revision: str | None = None) -> Plan:
    engine = choice.choose(spec)
    if engine != "vllm" and spec.engines_have_gpus and not spec.inference.engine:
        notice(f"Sampling with transformers, which is slow on a GPU, because {choice.why_not_vllm(gpus=True)}")
    model = files.locate(spec.model, workspace.base, revision)
    shape = network.shape_of(model.without_weights(), spec.model.trust_remote_code)
    max_length, max_new_tokens = _lengths(spec, shape)
    longest_reply = max(max_new_tokens, spec.evaluation.sampling.max_new_tokens or 0)
    if longest_reply >= max_length:
        raise Refusal(
            "InvalidSpec",
            f"maxNewTokens of {longest_reply} leaves no room for a prompt within spec.model.maxLength of {max_length}.",
        )
    chat = Chat(model.without_weights(), spec.model)
    if not chat.has_template:
        notice(
            "The model has no chat template, so messages are joined as plain text. spec.model.chatTemplate sets one."
        )
    context = loading.Context(chat, max_length - longest_reply, spec.evaluation.episodes, workspace.resolve, notice)
    data = {each.name: loading.load(each, _field(index), context) for index, each in enumerate(spec.environments)}
    code = _snapshot(spec, workspace)
    large = shape.parameters > ZERO_3_FROM_PARAMETERS and spec.trainer.ranks > 1
    resolved = Resolved(
        engine=engine,
        zero=spec.trainer.deepspeed.zero or (3 if large else 2),
        max_length=max_length,
        max_new_tokens=max_new_tokens,
        parameters=shape.parameters,
        revision=model.revision,
        model_digest=model.digest(),
        code_digest=code.digest if code else None,
        data_digests=[each.digest for each in data.values()],
    )
    return Plan(spec, resolved, model, chat, code, data)


def _lengths(spec: RLJobSpec, shape: network.Shape) -> tuple[int, int]:
    max_length = spec.model.max_length or min(shape.positions or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
    if shape.positions and max_length > shape.positions:
        raise Refusal(
            "InvalidSpec", f"spec.model.maxLength is {max_length}, but the model reads only {shape.positions} tokens."
        )
    return max_length, spec.sampling.max_new_tokens or max(min(max_length // 2, DEFAULT_MAX_NEW_TOKENS), 1)


def _snapshot(spec: RLJobSpec, workspace: Workspace) -> Snapshot | None:
    return Snapshot.of(workspace.code_folder(spec.code)) if spec.code else None


def _searched(spec: RLJobSpec, workspace: Workspace) -> str:
    if spec.code is None:
        return "among the installed packages. If it is your own, name its folder in spec.code.path"
    if spec.code.config_map:
        return f"in the ConfigMap {spec.code.config_map} or among the installed packages"
    folder = workspace.code_folder(spec.code).resolve() if workspace.local else spec.code.path
    return f"in {folder} or among the installed packages"


def _field(index: int) -> str:
    return f"spec.environments[{index}].dataset"
