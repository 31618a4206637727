"""What can be checked of the GPU's calls without one: that the installed libraries take them."""

import dataclasses
import inspect
from unittest import mock

import pytest
import torch

from rljob import gpu
from rljob.inference import vllm_arguments
from rljob.inference.engine import EngineConfig
from rljob.models.files import ModelFiles
from rljob_api.spec import Lora


@pytest.mark.parametrize("window", [None, 4])
def test_torch_takes_the_call_for_packed_attention(window):
    query, key = torch.empty(10, 4, 8, device="meta"), torch.empty(13, 2, 8, device="meta")
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    assert gpu.packed_attention(query, key, key, (starts, starts), (6, 7), window, 0.5).shape == query.shape


def test_vllm_takes_the_calls_for_nccl():
    from vllm.distributed.device_communicators import pynccl, pynccl_wrapper
    from vllm.distributed.weight_transfer import nccl_common

    store, group = torch.distributed.HashStore(), mock.create_autospec(pynccl.PyNcclCommunicator, instance=True)
    group.disabled = False
    with (
        mock.patch.object(nccl_common, "uid_init_process_group", autospec=True, return_value=group) as join,
        mock.patch("torch.cuda.current_device", return_value=0),
        mock.patch("torch.cuda.current_stream"),
        mock.patch("torch.cuda.set_stream"),
        mock.patch.object(pynccl_wrapper, "NCCLLibrary", autospec=True) as library,
    ):
        library.return_value.ncclGetUniqueId.return_value = unique = pynccl_wrapper.ncclUniqueId()
        unique.internal[5] = -1
        for rank in (0, 1):
            gpu.Broadcaster(store, rank, 2).broadcast(torch.zeros(1, dtype=torch.uint8))
    named = [
        inspect.signature(nccl_common.uid_init_process_group).bind(*call.args).arguments for call in join.call_args_list
    ]
    assert [(each["nccl_unique_id_bytes"], each["rank"], each["world_size"]) for each in named] == [
        (bytes(5) + b"\xff" + bytes(122), rank, 2) for rank in (0, 1)
    ]
    assert pynccl_wrapper.ncclDataTypeEnum.supports_torch_dtype(group.broadcast.call_args.args[0].dtype)


@pytest.mark.parametrize("lora", [None, Lora(rank=12)])
def test_vllm_has_every_argument_that_is_given_or_kept_from_the_user(tiny_model, lora):
    from vllm import AsyncEngineArgs

    config = EngineConfig(
        ModelFiles(str(tiny_model)), 64, gpus=2, lora=lora, sleeps=True, arguments={"max_num_seqs": 7}
    )
    made = AsyncEngineArgs(**vllm_arguments.build(config))
    assert (made.tensor_parallel_size, made.enable_sleep_mode, made.max_num_seqs) == (2, True, 7)
    assert vllm_arguments.TAKEN.keys() <= {field.name for field in dataclasses.fields(AsyncEngineArgs)}


def test_the_transport_is_read_from_nccls_log(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "log"))
    assert gpu.transport() is None
    (tmp_path / "log").write_text(
        "pod:1:2 [0] NCCL INFO NET/IB : No device found.\npod:1:2 [0] NCCL INFO Using network Socket\n"
    )
    assert gpu.transport() == "Socket"
