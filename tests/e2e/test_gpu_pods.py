"""A job for 24 GPUs gets the right pods, though no node here can take them."""

import re

import pytest
import yaml

from rljob_api.quantities import parse_quantity
from tests.support import hollow_model, jobs, needs
from tests.support.runs import until


@pytest.mark.long
def test_the_gpu_manifest_yields_the_right_pods(onenode_cluster, namespace, tiny_model):
    manifest = yaml.safe_load(needs.shared("manifests/gsm8k-gpu.yaml").read_text())
    spec = manifest["spec"]
    namespace.apply(manifest, "--dry-run=server")

    namespace.kubectl("create", "secret", "generic", "s3-and-hub-tokens")
    spec["model"]["name"] = hollow_model.PATH
    spec["environments"] = [jobs.environment()]
    spec["pod"] |= hollow_model.share(onenode_cluster, namespace, tiny_model)
    spec["storage"] = {"claimName": namespace.cluster.claim_of_size(namespace.name, "1T")}
    namespace.apply(manifest)
    row = namespace.wait("gsm8k-7b", lambda row: "nvidia.com/gpu" in row["MESSAGE"], seconds=300)[-1]
    assert row["REASON"] == "Unschedulable"

    def pods(role):
        return namespace.items("pods", "gsm8k-7b", role)

    until(lambda: [len(pods(role)) for role in ("head", "trainer", "inference", "rollout")] == [1, 2, 2, 1], "the pods")
    for role, gpus, offered in (("trainer", 8, 8), ("inference", 4, 2), ("rollout", 0, 1)):
        for pod in pods(role):
            [main] = pod["spec"]["containers"]
            assert int(main["resources"].get("limits", {}).get("nvidia.com/gpu", 0)) == gpus
            assert f"--num-gpus={gpus} " in main["args"][0] and f'"rljob_{role}": {offered}' in main["args"][0]
            assert main["envFrom"] == spec["pod"]["envFrom"]
            assert spec["pod"]["tolerations"][0] in pod["spec"]["tolerations"]
            assert pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "infiniband"
    # Each trainer pod holds half of the offloaded gradients and optimizer: 20 bytes for each of 7.6 billion parameters.
    requested = pods("trainer")[0]["spec"]["containers"][0]["resources"]["requests"]["memory"]
    assert 70 * 2**30 < parse_quantity(requested) < 2 * 70 * 2**30


LOCK = """
import ctypes, mmap, resource
from rljob import nccl
resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
memory = mmap.mmap(-1, 2**24)
locked = ctypes.CDLL(None).mlock(ctypes.byref(ctypes.c_char.from_buffer(memory)), 2**24) == 0
print("Locked:", locked, nccl.may_lock_any_memory())
"""


@pytest.mark.parametrize("as_written", [True, False], ids=["the-manuals", "ipc-lock-alone"])
@pytest.mark.long
def test_the_manuals_recipe_for_infiniband_lets_a_pod_lock_memory(namespace, as_written):
    """In the preflight's pod, which is built as a trainer's is and needs no GPU."""
    recipe = re.search(r"```yaml\n(trainer:[^`]*IPC_LOCK[^`]*)```", (needs.ROOT / "docs/gpus.md").read_text())[1]
    template = yaml.safe_load(recipe)["trainer"]["pod"]["template"]
    [container] = template["spec"]["containers"]
    container["command"] = ["python", "-c", LOCK]
    if not as_written:
        container["securityContext"] = {"capabilities": container["securityContext"]["capabilities"]}
    namespace.cluster.run("kubectl", "label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    namespace.apply(jobs.manifest(jobs.SMALLEST | {"driver": {"pod": {"template": template}}}))
    logs = ["logs", "-l", "rljob.dev/role=preflight"]
    output = until(
        lambda: re.search("Locked: .*", namespace.kubectl(*logs, check=False).stdout), "the pod", 120, pause=1
    )
    assert output[0] == f"Locked: {as_written} {as_written}"
