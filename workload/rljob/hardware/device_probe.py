"""Tests this process's GPUs, or its CPU: that they exist, have free memory that keeps its contents, and compute right.

`python -m rljob.hardware.device_probe NEEDS` prints the result, for a caller that must not open the GPUs itself.

Tensor suffixes: N the size of the square matrices.
"""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rljob import gpu
from rljob.hardware.messages import DeviceFault, DeviceFaultKind, DeviceNeeds

MIB = 2**20
GIB = 2**30
# A CUDA context takes less than this, so any more memory in use is another process's.
CONTEXT_BYTES = 2 * GIB
# The processes of a pod that has just ended may take some seconds to release their memory.
RELEASE_WAIT_SECONDS = 20
# The part of a GPU's free memory that is tested. The rest is left for the test's own tensors.
TESTED_FRACTION = 0.9
BLOCK_BYTES = {"cuda": 256 * MIB, "cpu": 4 * MIB}
# A GPU's product is large enough to occupy all of its multiprocessors.
MATRIX_SIZE = {"cuda": 2048, "cpu": 128}
# An odd multiplier that spreads consecutive numbers over all 64 bits.
SCRAMBLE = 0x5851F42D4C957F2D
# Fragments of CUDA's errors that say that this image does not suit this kind of GPU or driver.
SETUP_ERRORS = ("no kernel image is available", "unsupported toolchain", "driver version is insufficient")


def find_fault(needs: DeviceNeeds) -> DeviceFault | None:
    """Tests each device, and returns the first fault."""
    if not needs.gpus:
        return _test_device(needs, torch.device("cpu"))
    if not torch.cuda.is_available():
        kind = DeviceFaultKind.SETUP if gpu.setup_problem() else DeviceFaultKind.UNUSABLE
        return DeviceFault(kind=kind, message=f"torch {torch.__version__} cannot use the GPU. {gpu.why_unusable()}")
    found = torch.cuda.device_count()
    if found < needs.gpus:
        message = f"A GPU is missing: CUDA finds {found} of {needs.gpus}."
        return DeviceFault(kind=DeviceFaultKind.UNUSABLE, message=message)
    devices = [torch.device("cuda", index) for index in range(needs.gpus)]
    with ThreadPoolExecutor(len(devices)) as threads:
        faults = list(threads.map(partial(_test_device, needs), devices))
    return next(filter(None, faults), None)


def _test_device(needs: DeviceNeeds, device: torch.device) -> DeviceFault | None:
    try:
        return _test_gpu(needs, device) if device.type == "cuda" else _test_results(device, "The CPU", blocks=2)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if any(fragment in cause for fragment in SETUP_ERRORS):
            kind = DeviceFaultKind.SETUP
        elif "out of memory" in cause:  # There was no room even for CUDA's context.
            kind = DeviceFaultKind.OCCUPIED
        else:
            kind = DeviceFaultKind.UNUSABLE
        return DeviceFault(kind=kind, message=f"The test of the device raised: {cause}.")


def _test_gpu(needs: DeviceNeeds, device: torch.device) -> DeviceFault | None:
    properties = torch.cuda.get_device_properties(device)
    name = f"The {properties.name} GPU-{properties.uuid}"
    # An integrated GPU counts the host's page cache as memory in use.
    if not properties.is_integrated and (fault := _wait_for_free_memory(needs, device, name)):
        return fault
    free, total = _memory(device)
    # Filling a GPU that is shared would make its other users run out of memory.
    is_shared = properties.is_integrated or total - free > CONTEXT_BYTES
    blocks = 1 if is_shared else int(TESTED_FRACTION * free / BLOCK_BYTES["cuda"])
    fault = _test_results(device, name, blocks)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return fault


def _memory(device: torch.device) -> tuple[int, int]:
    """Returns a GPU's free and total bytes. What torch holds in this process counts as free."""
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device), total


def _wait_for_free_memory(needs: DeviceNeeds, device: torch.device, name: str) -> DeviceFault | None:
    """Returns a fault if other processes keep memory that the job needs. A GPU that is merely too small has none."""
    deadline = time.monotonic() + RELEASE_WAIT_SECONDS
    while True:
        free, total = _memory(device)
        needed = int(max(needs.free_bytes, needs.free_fraction * total, GIB))
        if total - free <= CONTEXT_BYTES or not free < needed <= total:
            return None
        if time.monotonic() >= deadline:
            message = (
                f"{name} has {free / GIB:.1f} of {total / GIB:.1f} GiB free, and the job needs {needed / GIB:.1f}. "
                "Another process holds the rest."
            )
            return DeviceFault(kind=DeviceFaultKind.OCCUPIED, message=message)
        time.sleep(1)


def _test_results(device: torch.device, name: str, blocks: int) -> DeviceFault | None:
    """Tests a matrix product in each precision that a job may use, and so many blocks of memory."""
    dtypes = [torch.float32]
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        dtypes.append(torch.bfloat16)
    for dtype in dtypes:
        if rows := _count_wrong_rows(device, dtype):
            message = f"{name} computed a matrix product in {dtype} wrongly, in {rows} of its rows."
            return DeviceFault(kind=DeviceFaultKind.WRONG_RESULT, message=message)
    if words := _count_wrong_words(device, blocks):
        message = f"{name} read {words} words back wrongly from its memory."
        return DeviceFault(kind=DeviceFaultKind.WRONG_RESULT, message=message)
    return None


def _count_wrong_rows(device: torch.device, dtype: torch.dtype) -> int:
    """Multiplies two matrices of -1, 0 and 1 on the device, and returns how many rows of the product are wrong.

    The sums are small integers, which even bf16 holds exactly in any order, so no tolerance is needed. The host checks
    the product as Freivalds does: (AB)w must equal A(Bw), which takes no matrix product of its own.
    """
    size = MATRIX_SIZE[device.type]
    rng = np.random.default_rng(0)
    left_NN, right_NN = rng.integers(-1, 2, (2, size, size), dtype=np.int8)
    weights_N = rng.integers(1, 2**20, size)
    factors = [torch.from_numpy(matrix).to(device).to(dtype) for matrix in (left_NN, right_NN)]
    product_NN = torch.mm(*factors).float().cpu().numpy()
    expected_N = np.einsum("ij,j->i", left_NN, np.einsum("ij,j->i", right_NN, weights_N))
    return int(np.count_nonzero(np.einsum("ij,j->i", product_NN, weights_N) != expected_N))


def _count_wrong_words(device: torch.device, blocks: int) -> int:
    """Fills memory with a pattern and then with its inverse, and returns how many words were read back wrongly.

    Each block has a pattern of its own, so two addresses that reach the same memory are found too.
    """
    pattern = torch.arange(BLOCK_BYTES[device.type] // 8, device=device).mul_(SCRAMBLE)
    wrong = torch.zeros((), dtype=torch.int64, device=device)
    memory = _allocate_like(pattern, blocks)
    for _ in range(2):
        for number, block in enumerate(memory):
            torch.bitwise_xor(pattern, number, out=block)
        for number, block in enumerate(memory):
            wrong += block.bitwise_xor_(pattern).ne_(number).sum()
        pattern.bitwise_not_()
    return int(wrong)


def _allocate_like(pattern: Tensor, blocks: int) -> list[Tensor]:
    """Allocates up to so many blocks, and leaves room for one more."""
    memory = []
    with contextlib.suppress(torch.OutOfMemoryError):  # The process may have a limit below the free memory.
        for _ in range(blocks + 1):
            memory.append(torch.empty_like(pattern))
    return memory[:-1]


if __name__ == "__main__":
    result = find_fault(DeviceNeeds.model_validate_json(sys.argv[1]))
    print(result.model_dump_json() if result else "null")
