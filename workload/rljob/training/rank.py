"""One process of the trainer, with the operations that the driver calls on it."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from rljob import gpu
from rljob.episodes import LossSum, Row, Trajectory
from rljob.models import adapter_files, linear_attention, lora, network, structure
from rljob.models.file_layout import FileLayout
from rljob.models.files import Shapes
from rljob.storage.export import ExportContents
from rljob.training import export_parts, parameters, probes, rehearsal, routing_check
from rljob.training.backends.base import StatePiece
from rljob.training.backends.choice import load_backend
from rljob.training.checkpoints.rank_state import NetworkState, RankState
from rljob.training.image_inputs import ImageInputs
from rljob.training.learner import Learner
from rljob.training.messages import (
    ExportPart,
    NetworkRole,
    StateKind,
    StepStats,
    TrainerConfig,
    TrialMeasurement,
)
from rljob.training.networks import Critic, Network, Policy
from rljob.training.policy_weights import PolicyWeights
from rljob.training.supervised import SupervisedLearner, measure_loss
from rljob.training.teacher import Teacher
from rljob.training.trainer import Trainer
from rljob.training.trial_update import TrialUpdate
from rljob.usercode.base import CodeLocation
from rljob.weights.broadcast import WeightBroadcast
from rljob.weights.cpu_offload import CpuOffload
from rljob.weights.handover import HandoverSender
from rljob.weights.rendezvous import GroupRank


class TrainerRank:
    """One trainer rank. It holds its shards of the policy and, if needed, of a critic, a reference model and a teacher.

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
        self._sender: WeightBroadcast | HandoverSender | None = None
        self._cpu_offload = CpuOffload(self._device)
        self._frozen_revision = 0

        algorithm = config.algorithm
        linear_attention.enable_kernels(True)
        self._policy = self._make_policy_trainer(self._load_policy_model())
        layout = FileLayout(config.model, self._source_shapes())
        self._weights = PolicyWeights(self._backend, self._policy.network.saved_module, layout)
        self.trainers: dict[NetworkRole, Trainer] = {"policy": self._policy}
        """The networks that are trained, which excludes the reference model and the teacher."""
        if algorithm.critic:
            model = self._load_model()
            backbone = structure.backbone(model)
            if config.lora:
                lora.attach(backbone, config.lora)
            critic = Critic(backbone, self._device, model.get_output_embeddings().in_features)
            self.trainers["critic"] = self._make_trainer(critic)
        # With a new adapter the reference model is the policy with its adapter disabled, so no second copy is loaded.
        self._reference: Trainer | None = None
        if config.needs_reference and (not config.lora or config.lora.initial or config.warm_reference):
            self._reference = self._make_policy_trainer(self._load_policy_model().requires_grad_(False))
        self._teacher = Teacher(config.teacher, config, self._backend, self._rank) if config.teacher else None
        for trainer in self._all_trainers():
            trainer.network.register_forward_hook(lambda *_: on_pass())
        self.state = RankState({role: self._state_of(trainer.network) for role, trainer in self.trainers.items()})
        """This rank's part of what a checkpoint holds. It exists in full once the rank has rehearsed."""

        self._code_folder = tempfile.TemporaryDirectory(prefix="rljob-code-")
        code = config.code.install(Path(self._code_folder.name)) if config.code else CodeLocation()
        if code.base:
            os.chdir(code.base)  # Relative paths in the `config` of the user's advantage or loss start there.
        reference = self._reference_log_probabilities if config.needs_reference else None
        teacher = self._teacher.log_probabilities if self._teacher else None
        self._learner: Learner | SupervisedLearner
        if algorithm.name == "sft":
            self._learner = SupervisedLearner(config, self._policy)
        else:
            self._learner = Learner(config, code, self._policy, self.trainers.get("critic"), reference, teacher)

    def rehearse(self) -> list[str]:
        """Enables the optimizations that suit the model, and runs the largest pass, which raises if memory runs out.

        Returns a notice for the user about each optimization that stays off.
        """
        config = self._config
        policy = self._policy.network
        group_size = config.backend_settings.sequence_parallel
        with probes.steady(self._policy):
            notices = list(rehearsal.enable_optimizations(self._policy, config.max_length))
            if group_size > 1:
                group = self._backend.form_sequence_groups(group_size)
                rehearsal.enable_sequence_parallelism(self._policy, group, config.max_length)
        for trainer in (self.trainers.get("critic"), self._reference):
            if trainer:
                rehearsal.copy_optimizations(policy, trainer.network)
        budget = group_size * config.backend_settings.micro_batch_tokens
        tokens = min(budget, config.algorithm.episodes * config.max_length)
        for trainer in self.trainers.values():
            rehearsal.take_largest_step(trainer, config.max_length, tokens)
        if self._teacher:
            notices += self._teacher.rehearse()
        return notices

    def start_trial_update(self) -> None:
        """Changes the policy's weights until `finish_trial_update`, so that the engines can be checked."""
        self._trial_update = TrialUpdate(self._backend, self._policy, self._config.lora)

    def start_routing_replay(self, rows: Sequence[Row]) -> str | None:
        """Turns routing replay on, or returns why not. The engines must have sampled `rows` with these weights."""
        return routing_check.enable_replay(self._policy, rows)

    def finish_trial_update(self, rows: Sequence[Row]) -> TrialMeasurement:
        """Scores the rows that the engines have sampled, and restores the policy's weights."""
        measurement = self._trial_update.measure_and_undo(rows)
        del self._trial_update
        return measurement

    def learn(self, groups: Sequence[Sequence[Trajectory]], step: int) -> StepStats:
        """Trains on one step's groups. Every rank is given all of them."""
        replay = self._policy.network.routing_replay
        if replay:
            replay.reset_mismatch()
        metrics = self._learner.learn(groups, step)
        if replay:
            metrics["routingMismatch"] = replay.mismatch()
        return StepStats(metrics, {role: trainer.optimizer_steps for role, trainer in self.trainers.items()})

    def measure_loss(self, groups: Sequence[Sequence[Trajectory]]) -> LossSum:
        """Returns the policy's summed cross-entropy on the replies in a supervised job's rows."""
        return measure_loss(self._policy, groups)

    def copy_policy_to_reference(self) -> None:
        """Makes the policy as it is now the reference model. The two are sharded alike, so no rank needs another's."""
        assert self._reference
        self._reference.sharded.abandon_pass()  # It must keep no gathered copy of its old weights.
        targets = dict(self._reference.network.named_parameters())
        for name, parameter in parameters.trainable(self._policy.network).items():
            source = self._backend.local_tensors(parameter)[0]
            self._backend.local_tensors(targets[name])[0].data.copy_(source)
        self._frozen_revision += 1  # Otherwise the next onload would bring back the old weights.

    def offload(self, keep_weights: bool) -> int:
        """Frees the device for a colocated engine, and returns how many bytes it had to copy to the host for that.

        With `keep_weights`, the policy's trainable weights stay on the device, so that they can still be sent.
        """
        keep = list(self._policy.sharded.trainable_tensors()) if keep_weights else []
        copied_bytes = 0
        for trainer in self._all_trainers():
            sharded = trainer.sharded
            copied_bytes += self._cpu_offload.offload(sharded.state_tensors(), sharded.revision, keep)
            copied_bytes += self._cpu_offload.offload(sharded.frozen_tensors(), self._frozen_revision, keep)
            self._cpu_offload.discard(sharded.gradient_tensors())
        gpu.release_cached_memory()
        return copied_bytes

    def onload(self) -> None:
        """Moves the offloaded tensors back to the device."""
        self._cpu_offload.onload()

    def connect_engines(self, member: GroupRank) -> str:
        """Makes this rank a sender of weights, and says how they will travel. It blocks until its engines have joined.

        It is not collective. Call it on rank 0 for a broadcast, and on each rank that has a receiver for a handover.
        """
        if self._sender:
            self._sender.close()
        self._sender = (HandoverSender if member.colocated else WeightBroadcast)(member, self._device)
        return self._sender.transport

    def send_weights(self, file_layout: bool) -> None:
        """Sends the policy's weights to the engines or, with LoRA, only the adapter's.

        `file_layout` sends them with the names and shapes that they have in the model's files, as vLLM expects.
        """
        names = self._weights.adapter_names() if self._config.lora else self._weights.model_names(with_tied=False)
        weights = self._weights.gather_as_files(names) if file_layout else self._weights.gather(names)
        try:
            if self._sender:
                self._sender.send(weights)
        finally:
            # Gathering is collective, so every rank must exhaust the generator, even if the transfer has failed.
            for _ in weights:
                pass

    def export_parts(self) -> list[ExportPart]:
        """Lists the weight files of the export."""
        if self._exports_adapter:
            return export_parts.of_adapter(self._weights.adapter_names())
        return export_parts.of_whole_model(self._weights.layout)

    def export_contents(self) -> ExportContents:
        """Returns what the export must hold."""
        adapter = self._config.lora if self._exports_adapter else None
        return export_parts.contents(self._config.model, self._weights.layout, adapter)

    def dump(self, part: ExportPart, holder: int = 0) -> bytes:
        """Gathers a part. Returns it as a safetensors file on rank `holder`, and empty bytes on the other ranks."""
        weights = self._weights.gather_as_files(part.names)
        gathered = ((name, weight.clone(memory_format=torch.contiguous_format)) for name, weight in weights)
        # Every rank runs the generator, since gathering is collective, but only the holder keeps the tensors.
        tensors = {name: tensor.cpu() for name, tensor in gathered if self._rank == holder}
        if part.copied and self._rank == holder:
            source = self._config.model.open_weights()
            tensors |= {name: source[name].get_tensor(name) for name in part.copied}
        return safetensors.torch.save(tensors, {"format": "pt"}) if tensors else b""

    def start_restore(self, optimizer_steps: dict[NetworkRole, int], learning_rate_scale: float) -> None:
        """Zeroes the moments, and sets each network's number of optimizer steps. `state` can then be loaded."""
        self._learner.learning_rate_scale = learning_rate_scale
        for role, trainer in self.trainers.items():
            trainer.optimizer_steps = optimizer_steps.get(role, 0)
            trainer.sharded.reset_moments(trainer.optimizer_steps)

    def finish_restore(self) -> None:
        """Makes the networks compute with the master weights that have been loaded."""
        for trainer in self.trainers.values():
            trainer.sharded.apply_master_weights()

    def close(self) -> None:
        """Lets the networks be garbage collected. The process group stays up."""
        if self._sender:
            self._sender.close()
        for trainer in self._all_trainers():
            trainer.sharded.close()

    @property
    def _exports_adapter(self) -> bool:
        return self._config.lora is not None and not self._config.lora.settings.merge

    def _state_of(self, module: Network) -> NetworkState:
        prefix = "model." if module.saved_module is module else ""
        towers = tuple(prefix + tower for tower in structure.tower_prefixes(module.model))
        text_name = structure.text_naming(module.model)

        def pieces(kind: StateKind) -> Iterator[StatePiece]:
            for piece in self._backend.state_pieces(module.saved_module, kind):
                yield dataclasses.replace(piece, name=text_name(piece.name))

        return NetworkState(pieces, tower_prefixes=towers)

    def _source_shapes(self) -> Shapes:
        """Returns the shapes in the model's files, from rank 0, since other ranks may not have the weights."""
        shapes = [self._config.model.shapes() if self._rank == 0 else {}]
        dist.broadcast_object_list(shapes, 0)
        return shapes[0]

    def _reference_log_probabilities(self, rows: Sequence[Row]) -> Tensor:
        # The reference model is a fixed function, which must not depend on the routing of the engines' policy.
        rows = [dataclasses.replace(row, experts=()) for row in rows]
        if self._reference:
            return self._reference.predict(rows)
        with lora.disabled(self._policy.network):
            return self._policy.predict(rows)

    def _all_trainers(self) -> list[Trainer]:
        trainers = list(self.trainers.values())
        if self._reference:
            trainers.append(self._reference)
        if self._teacher:
            trainers.append(self._teacher.trainer)
        return trainers

    def _load_model(self) -> Any:
        config = self._config
        if self._backend.needs_weights(config.backend_settings, self._rank):
            return network.load(config.model, config.backend_settings.bf16)
        return network.load_uninitialized(config.model, config.backend_settings.bf16)

    def _load_policy_model(self) -> Any:
        """Loads the model, with the adapter that the job starts from if it uses LoRA."""
        model = self._load_model()
        if self._config.lora:
            lora.attach(model, self._config.lora)
            adapter_files.load_initial(model, self._config.lora)
        return model

    def _make_policy_trainer(self, model: Any) -> Trainer:
        loss = self._config.algorithm.loss
        entropy_gradient = bool(loss.entropy or loss.function)
        return self._make_trainer(Policy(model, self._device, self._config.distribution, entropy_gradient))

    def _make_trainer(self, module: Network) -> Trainer:
        config = self._config
        if config.model.reads_images:
            module.images = ImageInputs(module.model, config.model, self._device, config.backend_settings.zero == 3)
        return Trainer(
            self._backend, module, config.backend_settings, config.max_length, config.algorithm.weight_decay or 0.0
        )
