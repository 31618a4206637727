"""The real Ray, on nodes that only claim to have GPUs."""

import contextlib
import os
from unittest import mock

import pytest

from rljob.actors import ray_node
from rljob_api.worker_groups import worker_groups
from tests.support import jobs
from tests.support.ranks import Ranks

pytestmark = pytest.mark.long


def placed(group_rank, home, specs):
    """In a process of its own, since Ray reads its variables as it is imported. Each spec has one pod to a node."""
    ray_node.restrict_local_access()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(home), CUDA_VISIBLE_DEVICES="7,6,5,4")
    import ray
    from ray.cluster_utils import Cluster

    from rljob.actors.ray_runtime import RayRuntime
    from rljob.actors.supervisor import ActorSupervisor
    from rljob.jobs.language import placement

    small = {"num_cpus": 0, "object_store_memory": 80 * 2**20, "include_dashboard": False}
    with contextlib.ExitStack() as stack:
        stack.callback((cluster := Cluster(initialize_head=True, head_node_args=small | {"num_gpus": 0})).shutdown)
        ray.init(address=cluster.address)
        stack.callback(ray.shutdown)
        found = []
        for spec in specs:
            nodes = {
                f"{group.role} {number}": cluster.add_node(num_gpus=group.gpus, resources=group.resources, **small)
                for group in worker_groups(spec)
                for number in range(group.settings.replicas)
            }
            names = {node.node_id: name for name, node in nodes.items()}
            actors = placement.spawn_all(spec, ActorSupervisor(RayRuntime(), mock.Mock()))
            found.append(
                [
                    [(names[actor.location.node], ",".join(actor.location.devices)) for actor in role]
                    for role in (actors.ranks, actors.engines)
                ]
            )
            for node in nodes.values():
                cluster.remove_node(node)
        return found


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    apart = jobs.spec(trainer={"replicas": 2, "gpus": 2}, inference={"gpus": 4, "tensorParallel": 2})
    shared = jobs.spec(trainer={"replicas": 2, "gpus": 2}, inference={"tensorParallel": 2})
    with contextlib.closing(Ranks(1)) as process:
        return process.run(placed, tmp_path_factory.mktemp("home"), [apart, shared])


def test_each_rank_has_a_gpu_of_its_own_and_a_pods_ranks_are_neighbours(layouts):
    for ranks, _ in layouts:
        assert sorted(ranks) == [(f"trainer {pod}", device) for pod in (0, 1) for device in "67"]
        assert ranks[0][0] == ranks[1][0]


def test_engines_with_gpus_of_their_own_divide_them(layouts):
    engines = layouts[0][1]
    assert [(node, len(devices.split(","))) for node, devices in engines] == [("inference 0", 2)] * 2
    assert sorted(device for _, devices in engines for device in devices.split(",")) == list("4567")


def test_a_colocated_engine_has_the_gpus_of_the_ranks_beside_it(layouts):
    assert sorted(layouts[1][1]) == [("trainer 0", "6,7"), ("trainer 1", "6,7")]
