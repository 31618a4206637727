"""One rank of the trainer, as the driver sees it. Its methods are collective: every rank must be called alike."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rljob.episodes import Row, Trajectory
from rljob.models import lora, network
from rljob.training import cpu_offload, rehearsal
from rljob.training.backends.deepspeed import setup, state
from rljob.training.learner import Learner
from rljob.training.messages import KINDS, Kind, Part, Role, StepStats, TrainerConfig
from rljob.training.networks import Critic, Policy
from rljob.training.trainer import Trainer
from rljob.usercode.base import CodeLocation
from rljob.weights.broadcast import GroupRank, WeightBroadcast

PART_ELEMENTS = 64 * 2**20


class Rank:
    def __init__(self, config: TrainerConfig, seat: GroupRank, on_pass: Callable[[], None] = lambda: None) -> None:
        """`on_pass` is called after each forward pass of any of its networks."""
        torch.set_num_threads(config.threads)
        torch.manual_seed(config.seed)
        setup.join_ranks(seat, config.gpu)
        self._config, self._seat, self._device = config, seat, setup.device()
        self._channel: WeightBroadcast | None = None
        self._parking = cpu_offload.CpuOffload(self._device)

        algorithm = config.algorithm
        self._policy = self._trainer_of_policy(self._adapted(self._load()))
        self.trainers: dict[Role, Trainer] = {"policy": self._policy}
        if algorithm.critic:
            model = self._load()
            critic = Critic(self._adapted(model.base_model), self._device, model.get_output_embeddings().in_features)
            self.trainers["critic"] = Trainer(
                critic, config.sharding, config.max_length, config.algorithm.weight_decay or 0.0
            )
        separate = algorithm.needs_reference and not config.lora
        self._frozen = self._trainer_of_policy(self._load().requires_grad_(False)) if separate else None
        for trainer in self._everyone():
            trainer.network.register_forward_hook(lambda *_: on_pass())

        self._scratch = tempfile.TemporaryDirectory(prefix="rljob-code-")
        home = config.code.install(Path(self._scratch.name)) if config.code else CodeLocation()
        reference = self._reference if algorithm.needs_reference else None
        self._learner = Learner(config, home, self._policy, self.trainers.get("critic"), reference)

    def rehearse(self) -> list[str]:
        """Returns what the user should know."""
        config, policy = self._config, self._policy.network
        notices = list(rehearsal.choose_shortcuts(self._policy, config.max_length))
        for trainer in self._everyone():
            trainer.network.pack(policy.packs, policy.shares)
        if self._frozen:
            self._frozen.network.chunks = policy.chunks
        tokens = min(config.sharding.micro_batch_tokens, config.algorithm.episodes * config.max_length)
        for trainer in self.trainers.values():
            rehearsal.take_largest_step(trainer, config.max_length, tokens)
        return notices

    def learn(self, groups: Sequence[Sequence[Trajectory]], step: int) -> StepStats:
        figures = self._learner.learn(groups, step)
        return StepStats(figures, {role: trainer.updates for role, trainer in self.trainers.items()})

    def park(self, but_weights: bool) -> None:
        tensors = [tensor for trainer in self._everyone() for tensor in cpu_offload.everything(trainer)]
        self._parking.park(tensors, cpu_offload.trained_weights(self._policy) if but_weights else ())

    def fetch(self) -> None:
        self._parking.fetch()

    def open_channel(self, seat: GroupRank) -> None:
        if self._seat.rank == 0:
            self._channel = WeightBroadcast(seat)

    def send_weights(self, as_in_files: bool) -> None:
        """With LoRA, only the adapter."""
        weights = self._weights(list(self._published(adapter=bool(self._config.lora))), as_in_files)
        try:
            if self._channel:
                self._channel.send(weights)
        finally:
            for _ in weights:
                pass  # The other ranks take part in gathering, also after the channel has broken.

    def checkpoint_parts(self) -> list[Part]:
        return [
            Part(role, kind, index, tuple(names))
            for role, trainer in self.trainers.items()
            for kind in (KINDS if trainer.updates else KINDS[:1])
            for index, names in enumerate(state.buckets(state.trainable(trainer.network.saved), PART_ELEMENTS))
        ]

    def export_parts(self) -> list[Part]:
        adapter = self._config.lora is not None and not self._config.lora.merge
        tensors = self._published(adapter)
        buckets = [list(tensors)] if adapter else state.buckets(tensors, 4 * PART_ELEMENTS)
        return [Part("policy", "model", index, tuple(names)) for index, names in enumerate(buckets)]

    def dump(self, part: Part, holder: int = 0) -> bytes:
        """The part as a safetensors file on that rank, and nothing on the others."""
        if part.kind == "model":
            found = self._weights(part.names, as_in_files=True)
            wholes = ((name, each.clone(memory_format=torch.contiguous_format)) for name, each in found)
        else:
            parameters = state.trainable(self.trainers[part.role].network.saved)
            wholes = ((name, state.read(parameters[name], part.kind)) for name in part.names)
        tensors = {name: whole.cpu() for name, whole in wholes if self._seat.rank == holder}
        return safetensors.torch.save(tensors, {"format": "pt"}) if tensors else b""

    def load(self, role: Role, kind: Kind, file: bytes) -> None:
        """Load all weights, then call `weights_loaded`, then load the optimizer's moments."""
        parameters = state.trainable(self.trainers[role].network.saved)
        for name, tensor in safetensors.torch.load(file).items():
            state.write(parameters[name], kind, tensor)

    def weights_loaded(self, role: Role, updates: int) -> None:
        self.trainers[role].restart(updates)

    def close(self) -> None:
        """Removes DeepSpeed's hooks, which would keep the networks in memory."""
        for trainer in self._everyone():
            if trainer.engine is not trainer.network:
                trainer.engine.destroy()

    def _published(self, adapter: bool) -> dict[str, Any]:
        model = self._policy.network.saved
        return {name: each for name, each in state.everything(model).items() if (".lora_" in name) == adapter}

    def _weights(self, names: Sequence[str], as_in_files: bool) -> Iterator[tuple[str, Tensor]]:
        return state.working_weights(self._policy.network.saved, names, as_in_files)

    def _reference(self, rows: Sequence[Row]) -> Tensor:
        if self._frozen:
            return self._frozen.measure(rows)
        with lora.switched_off(self._policy.network):
            return self._policy.measure(rows)

    def _everyone(self) -> list[Trainer]:
        return [*self.trainers.values(), *([self._frozen] if self._frozen else [])]

    def _load(self) -> Any:
        sharding = self._config.sharding
        from_first_rank = sharding.zero == 3 and self._seat.rank > 0
        return (network.hollow if from_first_rank else network.load)(self._config.model, sharding.bf16)

    def _adapted(self, model: Any) -> Any:
        if self._config.lora:
            lora.attach(model, self._config.lora)
        return model

    def _trainer_of_policy(self, model: Any) -> Trainer:
        config, loss = self._config, self._config.algorithm.loss
        policy = Policy(model, self._device, config.distribution, bool(loss.entropy or loss.function))
        return Trainer(policy, config.sharding, config.max_length, config.algorithm.weight_decay or 0.0)
