"""Decides from test results which node is at fault. A node is blamed only on evidence that sets it apart."""

from collections.abc import Callable, Mapping, Sequence

from rljob.hardware.messages import DeviceFaultKind

# Tests the collectives of several groups of nodes at once, and returns whether each passed. No node is in two groups.
GroupTest = Callable[[Sequence[Sequence[str]]], list[bool]]


def node_with_bad_device(faults: Mapping[str, DeviceFaultKind | None]) -> str | None:
    """Returns a node to keep off, given the fault of each of the job's nodes.

    A fault that all of several nodes have is not theirs. Neither is a problem of the set-up, unless some node is sound.
    """
    kinds = set(faults.values())
    if len(faults) > 1 and len(kinds) == 1:
        return None
    excused = (None,) if None in kinds else (None, DeviceFaultKind.SETUP)
    return next((node for node, kind in faults.items() if kind not in excused), None)


def node_with_bad_collectives(nodes: Sequence[str], test: GroupTest) -> str | None:
    """Finds the node that keeps the collectives of several nodes from working, or returns None if that is not known.

    First each node is tested alone, and then with each of its two neighbours in a ring. A node is at fault if it fails
    alone while another passes, or fails with both neighbours while one of them passes with its other neighbour. So of
    two nodes that only fail together, neither is blamed.
    """
    passes_alone = test([[node] for node in nodes])
    if not all(passes_alone):
        return nodes[passes_alone.index(False)] if any(passes_alone) else None
    count = len(nodes)
    if count < 3:
        return None
    # Link i joins the nodes i and i + 1. The last link shares a node with the first, and so may need a round alone.
    links = range(count)
    rounds = [links[:-1:2], links[1:-1:2], links[-1:]] if count % 2 else [links[::2], links[1::2]]
    works: dict[int, bool] = {}
    for tested in rounds:
        works.update(zip(tested, test([[nodes[link], nodes[(link + 1) % count]] for link in tested]), strict=True))
    for index, node in enumerate(nodes):
        outer_left, left, right, outer_right = (works[(index + offset) % count] for offset in (-2, -1, 0, 1))
        if not (left or right) and (outer_left or outer_right):
            return node
    return None
