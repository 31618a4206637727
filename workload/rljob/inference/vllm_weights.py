"""Connects vLLM's weight-transfer API to the trainer's weight broadcast.

This module runs inside each of vLLM's workers, which hold the model on one GPU each. They are not rollout workers.
"""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from rljob.weights.broadcast import WeightBroadcast
from rljob.weights.rendezvous import GroupRank

Weights = Iterator[tuple[str, torch.Tensor]]


class BroadcastReceiver(WeightTransferEngine):  # type: ignore[misc]
    """Receives the broadcast in one worker, and loads the weights into that worker's part of the model."""

    init_info_cls = GroupRank
    update_info_cls = dict

    def init_transfer_engine(self, init_info: GroupRank) -> None:
        member = dataclasses.replace(init_info, rank=init_info.rank + self.parallel_config.rank)
        self._broadcast = WeightBroadcast(member)
        # At every update, vLLM warns about the layers that have no weights of their own to receive.
        silenced = ["RotaryEmbedding: "]
        if getattr(self.model_config.hf_text_config, "tie_word_embeddings", False):
            silenced.append("ParallelLMHead: ")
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
        weights: Weights = ((name, tensor.to(self.device)) for name, tensor in self._broadcast.receive())
        model.load_weights(
            _one_expert_at_a_time(weights) if self.model_config.hf_config.model_type == "gpt_oss" else weights
        )

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """Does nothing: the broadcast's process group ends with the process."""


def _one_expert_at_a_time(weights: Weights) -> Weights:
    """Splits gpt-oss's stacked experts. In an update, vLLM drops the stack with only a warning."""
    for name, tensor in weights:
        layer, separator, suffix = name.partition(".experts.")
        if separator:
            yield from ((f"{layer}.experts.{index}.{suffix}", expert) for index, expert in enumerate(tensor))
        else:
            yield name, tensor


class WorkerExtension:
    """An empty class. Passing it as vLLM's `worker_extension_cls` makes each worker import this module."""


WeightTransferEngineFactory.register_engine("rljob", BroadcastReceiver)
