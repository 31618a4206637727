"""Runs inside each vLLM worker, and feeds vLLM's weight-transfer API from the trainer's channel."""

import dataclasses
import logging
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from rljob.weights.broadcast import GroupRank, WeightBroadcast


class BroadcastReceiver(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = GroupRank
    update_info_cls = dict

    def init_transfer_engine(self, init_info: GroupRank) -> None:
        self._channel = WeightBroadcast(dataclasses.replace(init_info, rank=init_info.rank + self.parallel_config.rank))
        # vLLM warns at every update of the layers that have no weights of their own to get.
        tied = getattr(self.model_config.hf_text_config, "tie_word_embeddings", False)
        expected = ("RotaryEmbedding: ", *["ParallelLMHead: "] * tied)
        logging.getLogger(finalize_layerwise_reload.__module__).addFilter(
            lambda record: not any(each in record.getMessage() for each in expected)
        )

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class ends by waiting for an accelerator, which fails where there is none.
        self.receive_weights(update_info)
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: Any) -> None:
        model: Any = self.model
        model.load_weights((name, tensor.to(self.device)) for name, tensor in self._channel.receive())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """The channel closes with the process."""


class WorkerExtension:
    """Naming this class to vLLM makes each worker import this module."""


WeightTransferEngineFactory.register_engine("rljob", BroadcastReceiver)
