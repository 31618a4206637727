"""Connects vLLM's weight-transfer API to the trainer's broadcast or handover.

This module runs inside each of vLLM's workers, which hold the model on one GPU each. They are not rollout workers.
"""

import dataclasses
import logging
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from rljob.inference.vllm_sleep import UnsentTensors
from rljob.weights import receivers
from rljob.weights.buckets import Weights
from rljob.weights.rendezvous import GroupRank


class WorkerReceiver(WeightTransferEngine):  # type: ignore[misc]
    """Receives the weights in one worker, and loads them into that worker's part of the model."""

    init_info_cls = GroupRank
    update_info_cls = dict

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """vLLM calls this as soon as it has loaded the model."""
        super().__init__(*args, **kwargs)
        self.unsent = UnsentTensors(self.model, self.device)

    def init_transfer_engine(self, init_info: GroupRank) -> None:
        member = dataclasses.replace(init_info, rank=init_info.rank + self.parallel_config.rank)
        self._receiver = receivers.join(member, self.device)
        # At every update, vLLM warns about the layers that have no weights of their own to receive.
        silenced = ["RotaryEmbedding: "]
        if getattr(self.model_config.hf_text_config, "tie_word_embeddings", False):
            silenced.append("ParallelLMHead: ")
        multimodal = self.model_config.multimodal_config
        if multimodal and multimodal.get_limit_per_prompt("image"):
            silenced.append("Failed to load weights")  # It names a frozen tower's layers only by their classes.
        logging.getLogger(finalize_layerwise_reload.__module__).addFilter(
            lambda record: not any(layer in record.getMessage() for layer in silenced)
        )

    def start_weight_update(self) -> None:
        if self.device.type == "cpu":
            # vLLM repacks experts' weights for its CPU kernel only as it builds that kernel, and not in an update.
            for layer in self.model.modules():
                if getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                    layer.quant_method.moe_kernel = None
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class always synchronizes the accelerator afterwards, which fails on a CPU.
        self.receive_weights(update_info)
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: Any) -> None:
        model: Any = self.model
        # Each tensor needs memory of its own, since vLLM keeps a layer's weights until it has received all of them.
        weights = self._receiver.receive(targets={})
        loaded_names = model.load_weights(
            _one_expert_at_a_time(weights) if self.model_config.hf_config.model_type == "gpt_oss" else weights
        )
        self.unsent.note_update(loaded_names)

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """Does nothing: the connection to the trainer ends with the process."""


def _one_expert_at_a_time(weights: Weights) -> Weights:
    """Splits gpt-oss's stacked experts. In an update, vLLM drops the stack with only a warning."""
    for name, tensor in weights:
        layer, separator, suffix = name.partition(".experts.")
        if separator:
            yield from ((f"{layer}.experts.{index}.{suffix}", expert) for index, expert in enumerate(tensor))
        else:
            yield name, tensor


class WorkerExtension:
    """Methods that vLLM adds to its workers. As `worker_extension_cls`, it also makes them import this module."""

    weight_transfer_engine: WorkerReceiver

    def save_unsent_tensors(self) -> None:
        self.weight_transfer_engine.unsent.save()

    def restore_unsent_tensors(self) -> None:
        self.weight_transfer_engine.unsent.restore()


WeightTransferEngineFactory.register_engine("rljob", WorkerReceiver)
