"""Makes the device of a pod on the test cluster compute wrongly."""

from tests.support.cluster import claim_mounts

# Python runs this module as it starts. In Ray's workers, it makes every matrix product wrong.
MISCOUNT = """
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import torch

    multiply = torch.mm
    torch.mm = lambda left, right: multiply(left, right) + 1
"""


def break_device(cluster, namespace):
    """Returns the settings of a pod whose device miscounts, and a function that repairs it for later pods."""
    folder = cluster.folder / f"{namespace.name}-faults"
    folder.mkdir()
    module = folder / "sitecustomize.py"
    module.write_text(MISCOUNT)
    cluster.share(namespace.name, "faults", folder)
    return claim_mounts({"faults": "/faults"}) | {"env": [{"name": "PYTHONPATH", "value": "/faults"}]}, module.unlink
