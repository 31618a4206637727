"""Runs the last release beside this checkout, on the same model, as the peer of a benchmark.

The two have packages of the same names, so each runs in processes of its own. Those processes import this module
before they choose their packages, so it must not import RLJob.
"""

import contextlib
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

COMMIT = "db2f236"
CHECKOUT = Path(__file__).parents[1]
PACKAGES = ("cli", "crds", "operator", "sandbox", "workload")
# With 10 of its 28 layers, Qwen3-0.6B has 313 million parameters.
LAYERS = 10
TIMEOUT_SECONDS = 900


def archive():
    """Returns a gzipped tar file with the release's packages, and its tests/support."""
    command = ["git", "archive", "--format=tar.gz", COMMIT, *PACKAGES, "tests/support"]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True)
    if result.returncode:
        sys.exit(f"This benchmark needs a clone whose history has commit {COMMIT}. {result.stderr.decode()}")
    return result.stdout


@contextlib.contextmanager
def unpacked(stored_archive=None):
    """Yields a temporary folder with the contents of `archive`. A copy without history needs it as a stored file."""
    contents = stored_archive.read_bytes() if stored_archive else archive()
    with tempfile.TemporaryDirectory(prefix="rljob-release-") as folder:
        subprocess.run(["tar", "--extract", "--gzip", "--directory", folder], input=contents, check=True)
        # Python prefers a regular package, as the checkout's tests are, to a namespace package that comes before it.
        Path(folder, "tests/__init__.py").touch()
        yield Path(folder)


def import_path(tree):
    """Returns the folders to import from in `tree`, which is `CHECKOUT` or the unpacked release.

    `benchmarks` always comes from the checkout.
    """
    return [str(folder) for folder in (*(tree / package for package in PACKAGES), tree, CHECKOUT)]


def make_model(folder):
    """Saves a random bf16 model with a tokenizer, and returns its number of parameters."""
    import torch
    from transformers import AutoModelForCausalLM

    from tests.support import model_configs, tiny

    torch.manual_seed(0)
    config = model_configs.config("Qwen3-0.6B", num_hidden_layers=LAYERS)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return model.num_parameters()


class Processes:
    """`count` processes that import RLJob from `tree`, and run the functions of the module named `module`.

    A function gets its process's number first. Arguments and results must be of types that both trees have. `gpus`
    gives each process the GPU with its number.
    """

    def __init__(self, tree, module, count, gpus=False):
        self._module = module
        context = multiprocessing.get_context("spawn")
        self._pools = [
            ProcessPoolExecutor(1, context, _set_up_process, (tree, number if gpus else None))
            for number in range(count)
        ]

    def submit(self, function, *arguments):
        """Calls the function of that name in every process, and returns the futures."""
        return [
            pool.submit(_call, self._module, function, number, *arguments) for number, pool in enumerate(self._pools)
        ]

    def run(self, function, *arguments):
        """Like `submit`, but waits, and returns the results."""
        return wait(self.submit(function, *arguments))

    def close(self):
        for pool in self._pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown(cancel_futures=True)


def wait(futures):
    return [future.result(TIMEOUT_SECONDS) for future in futures]


def _set_up_process(tree, device):
    """Chooses the process's packages, and the GPU with that index, or the CPU if `device` is None."""
    sys.path[:0] = import_path(tree)
    os.environ["DS_ACCELERATOR"] = "cpu" if device is None else "cuda"
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if device is None else str(device)
    if device is not None:
        os.environ.pop("THP_MEM_ALLOC_ENABLE", None)  # An actor enables huge pages only on a CPU.
    from rljob import machine

    assert Path(machine.__file__).is_relative_to(tree), "RLJob was imported before the tree was chosen"
    machine.use_interface_of("127.0.0.1")


def _call(module, function, *arguments):
    return getattr(importlib.import_module(module), function)(*arguments)


if __name__ == "__main__":
    sys.stdout.buffer.write(archive())
