"""One process of the trainer, with the operations that the driver calls on it."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rljob.episodes import Row, Trajectory
from rljob.models import lora, network
from rljob.training import parameters, rehearsal
from rljob.training.backends.choice import load_backend
from rljob.training.cpu_offload import CpuOffload
from rljob.training.learner import Learner
from rljob.training.messages import STATE_KINDS, NetworkRole, StateKind, StatePart, StepStats, TrainerConfig
from rljob.training.networks import Critic, Network, Policy
from rljob.training.trainer import Trainer
from rljob.usercode.base import CodeLocation
from rljob.weights.broadcast import WeightBroadcast
from rljob.weights.rendezvous import GroupRank

# The maximum number of tensor elements in one file, unless a single tensor is larger.
CHECKPOINT_PART_ELEMENTS = 64 * 2**20
EXPORT_PART_ELEMENTS = 4 * CHECKPOINT_PART_ELEMENTS


class TrainerRank:
    """One trainer rank. It holds its shards of the policy and, if needed, of a critic and a reference model.

    The constructor and the methods are collective: every rank must make the same calls in the same order.
    """

    def __init__(self, config: TrainerConfig, member: GroupRank, on_pass: Callable[[], None] = lambda: None) -> None:
        """Joins the other ranks and loads the networks. `on_pass` is called after each forward pass of any network."""
        self._backend = load_backend()
        torch.set_num_threads(config.threads)
        torch.manual_seed(config.seed)
        self._backend.start_process_group(member, config.gpu)
        self._config = config
        self._rank = member.rank
        self._device = self._backend.device()
        self._broadcast: WeightBroadcast | None = None
        self._cpu_offload = CpuOffload(self._device)

        algorithm = config.algorithm
        self._policy = self._make_policy_trainer(self._with_lora(self._load_model()))
        self.trainers: dict[NetworkRole, Trainer] = {"policy": self._policy}
        """The networks that are trained, which excludes the reference model."""
        if algorithm.critic:
            model = self._load_model()
            critic = Critic(self._with_lora(model.base_model), self._device, model.get_output_embeddings().in_features)
            self.trainers["critic"] = self._make_trainer(critic)
        # With LoRA the reference model is the policy with its adapter disabled, so no second copy is loaded.
        self._reference: Trainer | None = None
        if algorithm.needs_reference and not config.lora:
            self._reference = self._make_policy_trainer(self._load_model().requires_grad_(False))
        for trainer in self._all_trainers():
            trainer.network.register_forward_hook(lambda *_: on_pass())

        self._code_folder = tempfile.TemporaryDirectory(prefix="rljob-code-")
        code = config.code.install(Path(self._code_folder.name)) if config.code else CodeLocation()
        if code.base:
            os.chdir(code.base)  # Relative paths in the `config` of the user's advantage or loss start there.
        reference = self._reference_log_probabilities if algorithm.needs_reference else None
        self._learner = Learner(config, code, self._policy, self.trainers.get("critic"), reference)

    def rehearse(self) -> list[str]:
        """Enables the optimizations that suit the model, and runs the largest pass, which raises if memory runs out.

        Returns a notice for the user about each optimization that stays off.
        """
        config = self._config
        policy = self._policy.network
        notices = list(rehearsal.enable_optimizations(self._policy, config.max_length))
        for trainer in self._all_trainers():
            trainer.network.pack(policy.packs_rows, policy.shares_prefixes)
        if self._reference:
            self._reference.network.chunks_logits = policy.chunks_logits
        tokens = min(config.backend_settings.micro_batch_tokens, config.algorithm.episodes * config.max_length)
        for trainer in self.trainers.values():
            rehearsal.take_largest_step(trainer, config.max_length, tokens)
        return notices

    def learn(self, groups: Sequence[Sequence[Trajectory]], step: int) -> StepStats:
        """Trains on one step's groups. Every rank is given all of them."""
        metrics = self._learner.learn(groups, step)
        return StepStats(metrics, {role: trainer.optimizer_steps for role, trainer in self.trainers.items()})

    def offload(self, keep_weights: bool) -> None:
        """Moves the rank's tensors to host memory, to make room for a colocated engine.

        With `keep_weights`, the policy's trainable weights stay on the device, so that they can still be sent.
        """
        tensors = [tensor for trainer in self._all_trainers() for tensor in trainer.sharded.state_tensors()]
        self._cpu_offload.offload(tensors, keep=self._policy.sharded.trainable_tensors() if keep_weights else ())

    def onload(self) -> None:
        """Moves the offloaded tensors back to the device."""
        self._cpu_offload.onload()

    def join_broadcast(self, sender: GroupRank) -> None:
        """Makes rank 0 the sender of a new weight broadcast. Rank 0 blocks until the engines have joined."""
        if self._rank == 0:
            self._broadcast = WeightBroadcast(sender)

    def send_weights(self, file_layout: bool) -> None:
        """Broadcasts the policy's weights to the engines or, with LoRA, only the adapter's.

        `file_layout` sends them with the names and shapes that they have in the model's files, as vLLM expects.
        """
        names = list(self._policy_tensors(adapter=bool(self._config.lora)))
        weights = self._gather_policy_weights(names, file_layout)
        try:
            if self._broadcast:
                self._broadcast.send(weights)
        finally:
            # Gathering is collective, so every rank must exhaust the generator, even if the broadcast has failed.
            for _ in weights:
                pass

    def checkpoint_parts(self) -> list[StatePart]:
        """Lists the files of a checkpoint. A network that has taken no optimizer step has no moments to save."""
        parts: list[StatePart] = []
        for role, trainer in self.trainers.items():
            trainable = parameters.trainable(trainer.network.saved_module)
            buckets = parameters.buckets(self._backend, trainable, CHECKPOINT_PART_ELEMENTS)
            kinds: tuple[StateKind, ...] = STATE_KINDS if trainer.optimizer_steps else ("weights",)
            for kind in kinds:
                parts += [StatePart(role, kind, index, tuple(names)) for index, names in enumerate(buckets)]
        return parts

    def export_parts(self) -> list[StatePart]:
        """Lists the weight files of the export. An adapter that is not merged is always a single file."""
        adapter = self._config.lora is not None and not self._config.lora.merge
        tensors = self._policy_tensors(adapter)
        buckets = [list(tensors)] if adapter else parameters.buckets(self._backend, tensors, EXPORT_PART_ELEMENTS)
        return [StatePart("policy", "model", index, tuple(names)) for index, names in enumerate(buckets)]

    def dump(self, part: StatePart, holder: int = 0) -> bytes:
        """Gathers a part. Returns it as a safetensors file on rank `holder`, and empty bytes on the other ranks."""
        if part.kind == "model":
            weights = self._gather_policy_weights(part.names, file_layout=True)
            gathered = ((name, weight.clone(memory_format=torch.contiguous_format)) for name, weight in weights)
        else:
            trainable = parameters.trainable(self.trainers[part.role].network.saved_module)
            gathered = ((name, self._backend.read_state(trainable[name], part.kind)) for name in part.names)
        # Every rank runs the generator, since gathering is collective, but only the holder keeps the tensors.
        tensors = {name: tensor.cpu() for name, tensor in gathered if self._rank == holder}
        return safetensors.torch.save(tensors, {"format": "pt"}) if tensors else b""

    def load(self, role: NetworkRole, kind: StateKind, file: bytes) -> None:
        """Restores one file of a checkpoint. Load all weights, then call `weights_loaded`, then load the moments."""
        trainable = parameters.trainable(self.trainers[role].network.saved_module)
        for name, tensor in safetensors.torch.load(file).items():
            self._backend.write_state(trainable[name], kind, tensor)

    def weights_loaded(self, role: NetworkRole, optimizer_steps: int) -> None:
        """Applies the loaded master weights to the network, and sets its number of optimizer steps so far."""
        self.trainers[role].reset_optimizer(optimizer_steps)

    def close(self) -> None:
        """Lets the networks be garbage collected. The process group stays up."""
        for trainer in self._all_trainers():
            trainer.sharded.close()

    def _policy_tensors(self, adapter: bool) -> dict[str, Tensor]:
        """Returns the LoRA adapter's tensors if `adapter` is set, and otherwise all the policy's other tensors."""
        tensors = parameters.persistent(self._policy.network.saved_module)
        return {name: tensor for name, tensor in tensors.items() if (".lora_" in name) == adapter}

    def _gather_policy_weights(self, names: Sequence[str], file_layout: bool) -> Iterator[tuple[str, Tensor]]:
        return parameters.gather_weights(self._backend, self._policy.network.saved_module, names, file_layout)

    def _reference_log_probabilities(self, rows: Sequence[Row]) -> Tensor:
        if self._reference:
            return self._reference.predict(rows)
        with lora.disabled(self._policy.network):
            return self._policy.predict(rows)

    def _all_trainers(self) -> list[Trainer]:
        trainers = list(self.trainers.values())
        if self._reference:
            trainers.append(self._reference)
        return trainers

    def _load_model(self) -> Any:
        config = self._config
        if self._backend.needs_weights(config.backend_settings, self._rank):
            return network.load(config.model, config.backend_settings.bf16)
        return network.load_uninitialized(config.model, config.backend_settings.bf16)

    def _with_lora(self, model: Any) -> Any:
        """Attaches an adapter to the model if the job uses LoRA, and returns the model."""
        if self._config.lora:
            lora.attach(model, self._config.lora)
        return model

    def _make_policy_trainer(self, model: Any) -> Trainer:
        loss = self._config.algorithm.loss
        entropy_gradient = bool(loss.entropy or loss.function)
        return self._make_trainer(Policy(model, self._device, self._config.distribution, entropy_gradient))

    def _make_trainer(self, module: Network) -> Trainer:
        config = self._config
        return Trainer(
            self._backend, module, config.backend_settings, config.max_length, config.algorithm.weight_decay or 0.0
        )
