"""What can be checked of the GPU's calls without one: that the installed libraries take them."""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from rljob import gpu, machine
from rljob.inference import vllm_arguments
from rljob.inference.engine import EngineConfig
from rljob.models.files import ModelFiles
from rljob.models.lora import Adapter
from rljob_api.errors import Refusal
from rljob_api.spec import LoraSpec
from tests.support import model_configs, needs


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
            gpu.NcclBroadcaster(store, rank, 2).broadcast(torch.zeros(1, dtype=torch.uint8))
    named = [
        inspect.signature(nccl_common.uid_init_process_group).bind(*call.args).arguments for call in join.call_args_list
    ]
    assert [(arguments["nccl_unique_id_bytes"], arguments["rank"], arguments["world_size"]) for arguments in named] == [
        (bytes(5) + b"\xff" + bytes(122), rank, 2) for rank in (0, 1)
    ]
    assert pynccl_wrapper.ncclDataTypeEnum.supports_torch_dtype(group.broadcast.call_args.args[0].dtype)


@pytest.mark.parametrize("lora", [None, LoraSpec(rank=12)])
def test_vllm_has_every_argument_that_is_given_or_kept_from_the_user(tiny_model, lora):
    from vllm import AsyncEngineArgs

    config = EngineConfig(
        ModelFiles(str(tiny_model)), 64, gpus=2, lora=lora and Adapter(lora), sleeps=True, arguments={"max_num_seqs": 7}
    )
    made = AsyncEngineArgs(**vllm_arguments.build(config))
    assert (made.tensor_parallel_size, made.enable_sleep_mode, made.max_num_seqs) == (2, True, 7)
    assert vllm_arguments.RESERVED_ARGUMENTS.keys() <= {field.name for field in dataclasses.fields(AsyncEngineArgs)}


@pytest.mark.parametrize("kind", ["B200", pytest.param("H100", marks=pytest.mark.long)])
def test_on_a_gpu_vllm_batches_as_much_as_llm_does_and_picks_no_kernel_that_needs_nvcc(tmp_path, kind):
    # vLLM reads these when it is asked about latent attention.
    latent = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "kv_lora_rank": 512}
    model_configs.config("Qwen2.5-7B", architectures=["Qwen2ForCausalLM"], **latent).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "0,1", "CUDA_HOME": str(tmp_path), "HOME": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.fake_gpu", kind, tmp_path]
    done = subprocess.run(command, env=variables, cwd=needs.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["sequences"], found["tokens"]) == (1024, 16384)
    assert found["flashinfer"] == {"allReduce": False, "fusedAllReduce": False, "sampler": False}
    assert found["attention"][0] == "FLASH_ATTN" and found["latentAttention"]
    assert [name for name in found["attention"] + found["latentAttention"] if "FLASHINFER" in name] == []


def test_the_image_finds_a_driver_that_is_only_mounted():
    lines = (needs.ROOT / "images/workload.Dockerfile").read_text().replace("\\\n", "").splitlines()
    variables = dict(pair for line in lines if line.startswith("ENV") for pair in re.findall(r"(\w+)=(\S+)", line))
    assert gpu.MOUNTED_DRIVER in variables["LD_LIBRARY_PATH"].split(":")
    assert variables["PATH"].split(":") == ["$PATH", "/usr/local/nvidia/bin"]
    assert "compute" in variables["NVIDIA_DRIVER_CAPABILITIES"].split(",")
    assert "NVIDIA_VISIBLE_DEVICES" not in variables, "a pod that asks for no GPU would get the node's"


@pytest.mark.parametrize(
    ("version", "on_path", "phrase"),
    [
        (None, False, "started without it"),
        (13000, False, "Add that folder to LD_LIBRARY_PATH"),
        (12080, True, "supports CUDA 12, and needs an upgrade"),
        (13000, True, "cuInit returned 100"),
    ],
)
def test_an_unusable_gpu_is_blamed_on_the_driver_only_if_that_is_too_old(
    tmp_path, monkeypatch, version, on_path, phrase
):
    library = tmp_path / "libstand-in.so.1"
    if version:
        source = f"int cuDriverGetVersion(int *v) {{ *v = {version}; return 0; }} int cuInit(int f) {{ return 100; }}"
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source, text=True, check=True)
    monkeypatch.setattr(gpu, "MOUNTED_DRIVER", str(tmp_path))
    monkeypatch.setattr(gpu, "DRIVER_LIBRARY", str(library) if on_path else library.name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Refusal, match=phrase):
        machine.describe(has_gpu=True)
