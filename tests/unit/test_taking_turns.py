"""What leaves a shared GPU, what is kept of it, and whether anything has to leave at all."""

import dataclasses
import gc
import types
import weakref

import pytest
import torch

from rljob.inference import vllm_arguments
from rljob.inference.vllm_sleep import UnsentTensors
from rljob.jobs.language.gpu_sharing import GpuMemory, bytes_for_both
from rljob.weights import cpu_offload
from rljob.weights.cpu_offload import CpuOffload

CPU = torch.device("cpu")
GIB = 2**30
# Just above a power of two, and large enough to be pinned.
ELEMENTS = 2**18 + 3


@pytest.fixture
def host_buffers(monkeypatch):
    """Weak references to all the host buffers that have been allocated."""
    allocate = cpu_offload._host_buffer
    references = []

    def recording_allocate(size, pinned):
        buffer = allocate(size, pinned)
        references.append(weakref.ref(buffer))
        return buffer

    monkeypatch.setattr(cpu_offload, "_host_buffer", recording_allocate)
    return references


def test_a_storage_keeps_one_buffer_of_its_own_size_and_is_copied_only_after_a_change(host_buffers):
    offload = CpuOffload(CPU)
    flat = torch.zeros(ELEMENTS)
    view = flat[5:]
    for revision, expected_bytes in [(0, flat.nbytes), (0, 0), (1, flat.nbytes), (1, 0), (2, flat.nbytes)]:
        flat.fill_(revision)
        assert offload.offload([flat, view], revision) == expected_bytes
        assert flat.untyped_storage().nbytes() == 0
        offload.onload()
        assert view.eq(revision).all()
    assert [buffer().nbytes() for buffer in host_buffers] == [flat.nbytes]


def test_a_buffer_goes_with_its_tensor(host_buffers):
    offload = CpuOffload(CPU)
    tensor = torch.ones(ELEMENTS)
    offload.offload([tensor], 0)
    offload.onload()
    del tensor
    gc.collect()
    assert [buffer() for buffer in host_buffers] == [None]


def test_discarded_tensors_take_no_host_memory_and_come_back_as_zeros(host_buffers):
    offload = CpuOffload(CPU)
    tensor = torch.ones(ELEMENTS)
    offload.offload([tensor], 0)
    offload.onload()
    offload.discard([tensor])
    assert (tensor.untyped_storage().nbytes(), host_buffers[0]()) == (0, None)
    offload.onload()
    assert not tensor.any()


class Kernel:
    __module__ = "vllm.kernels"

    def __init__(self, layer):
        self.tables = {"order": [torch.randn(4)]}
        self.layer = layer


def test_a_deep_sleep_keeps_whatever_the_trainer_does_not_send():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, bias=False) for name in ("sent", "tied", "unsent")})
    model.requires_grad_(False)
    model["tied"].weight = model["sent"].weight
    model["sent"].scale = torch.randn(4)
    model["sent"].kernel = Kernel(model["sent"])
    unsent = UnsentTensors(model, CPU)
    model["sent"].kv_cache = torch.randn(4)
    tensors = {
        "sent": model["sent"].weight,
        "unsent": model["unsent"].weight,
        "scale": model["sent"].scale,
        "table": model["sent"].kernel.tables["order"][0],
        "kv_cache": model["sent"].kv_cache,
    }

    def survivors():
        before = {name: tensor.normal_().clone() for name, tensor in tensors.items()}
        unsent.save()
        for tensor in tensors.values():
            tensor.fill_(torch.nan)
        unsent.restore()
        return {name for name, tensor in tensors.items() if torch.equal(tensor, before[name])}

    assert survivors() == {"sent", "unsent", "scale", "table"}
    unsent.note_update({"sent.weight"})
    assert survivors() == {"unsent", "scale", "table"}
    unsent.note_update(None)
    assert survivors() == {"sent", "unsent", "scale", "table"}


@pytest.mark.parametrize(
    ("has_lora", "arguments", "expected"),
    [
        (False, {"max_num_seqs": 8}, True),
        (True, {}, False),
        (False, {"speculative_config": {"method": "mtp"}}, False),
        (False, {"spec_method": "mtp"}, False),
    ],
)
def test_vllm_drops_only_weights_that_the_trainer_can_send_again(has_lora, arguments, expected):
    assert vllm_arguments.can_drop_weights(has_lora, arguments) == expected


@pytest.mark.parametrize(
    ("changes", "fits"),
    [
        ({}, True),
        # The sum of the two peaks is below 80, but leaves no margin.
        ({"trainer_peak": 15}, False),
        ({"trainer_peak": 15, "share": 0.5}, True),
        ({"engine_used": 68}, False),
        ({"outside_torch": 9}, False),
        ({"arguments": {"kv_cache_memory_bytes": GIB}}, False),
    ],
)
def test_both_stay_only_if_their_peaks_fit_with_a_margin(changes, fits):
    defaults = {"engine_used": 30, "share": 0.75, "trainer_peak": 8, "outside_torch": 2, "arguments": {}}
    case = types.SimpleNamespace(**defaults | changes)
    awake = GpuMemory(total=80 * GIB, used=case.engine_used * GIB, reserved=0, peak_reserved=0)
    rehearsed = dataclasses.replace(
        awake, used=(4 + case.outside_torch) * GIB, reserved=4 * GIB, peak_reserved=case.trainer_peak * GIB
    )
    assert (bytes_for_both(awake, rehearsed, case.share, case.arguments) <= awake.total) == fits
