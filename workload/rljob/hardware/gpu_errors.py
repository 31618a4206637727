"""Tells a GPU's hardware error from the errors that software causes. Does not import torch."""

import contextlib

# Fragments, in lower case, of the errors of CUDA and NVML that no program can cause.
HARDWARE_ERRORS = ("uncorrectable ecc error", "uncorrectable nvlink error", "gpu is lost", "gpu requires re")
# Fragments, in lower case, of errors that either a GPU or a program can cause, such as an unspecified launch failure.
AMBIGUOUS_ERRORS = ("cuda", "cublas", "nccl")


def is_hardware_error(message: str) -> bool:
    """Returns whether an error's text says that a GPU is broken."""
    return any(fragment in message.lower() for fragment in HARDWARE_ERRORS)


def may_be_hardware_error(message: str) -> bool:
    """Returns whether an error's text comes from a GPU's libraries, for a reason other than a lack of memory."""
    text = message.lower()
    is_ambiguous = any(fragment in text for fragment in AMBIGUOUS_ERRORS) and "out of memory" not in text
    return is_ambiguous or is_hardware_error(text)


def is_broken_gpu(message: str) -> bool:
    """Returns whether an error of this process comes from a broken GPU, by its text or else by NVIDIA's driver."""
    return is_hardware_error(message) or (may_be_hardware_error(message) and ask_driver() is not None)


def ask_driver() -> str | None:
    """Returns what NVIDIA's driver finds wrong with a GPU of this container, or None if nothing or if it cannot tell.

    The kernel's log of Xid errors is closed to a container. But after an Xid that leaves a GPU unfit for use, NVML
    reports that GPU as lost, or as in need of a reset.
    """
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        problems = map(_problem_of, range(pynvml.nvmlDeviceGetCount()))
        return next(filter(None, problems), None)
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def _problem_of(index: int) -> str | None:
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        name = pynvml.nvmlDeviceGetUUID(handle)
        [action] = pynvml.nvmlDeviceGetFieldValues(handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    except pynvml.NVMLError as error:
        # A GPU that has fallen off the bus gives any of these.
        lost = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_UNKNOWN)
        return f"GPU {index} does not answer ({error})" if error.value in lost else None
    if action.nvmlReturn == pynvml.NVML_SUCCESS and action.value.uiVal != pynvml.NVML_GPU_RECOVERY_ACTION_NONE:
        return f"{name} has had an error, and needs a reset"
    with contextlib.suppress(pynvml.NVMLError):  # Only GPUs with ECC, from Ampere on, remap rows of their memory.
        _, _, is_pending, has_failed = pynvml.nvmlDeviceGetRemappedRows(handle)
        if is_pending or has_failed:
            return f"{name} has had memory errors that are not repaired"
    return None
