"""Tests the collectives of a process group.

`python -m rljob.hardware.collective_probe ADDRESS RANK SIZE BACKEND` joins a group of its own, and exits with 0 if that
works. A process whose collective hangs cannot be trusted with another, so suspect nodes are tested in this way.
"""

import os
import sys

import torch
import torch.distributed as dist

from rljob.weights.rendezvous import GroupRank

# Enough for NCCL to use its protocol for large messages, and several channels.
ELEMENTS = 2**20
# Numbers below this, times any number of ranks, are summed exactly in fp32.
MODULUS = 251


def gives_right_results(device: torch.device) -> bool:
    """Runs an all-reduce and an all-gather in the default group, and returns whether this rank's results are right."""
    size = dist.get_world_size()
    rank = dist.get_rank()
    positions = (torch.arange(ELEMENTS, device=device) % MODULUS).float()
    total = positions + rank
    dist.all_reduce(total)
    part = positions[: ELEMENTS // size]
    gathered = [torch.empty_like(part) for _ in range(size)]
    dist.all_gather(gathered, part + rank)
    sum_is_right = torch.equal(total, positions * size + sum(range(size)))
    return sum_is_right and all(torch.equal(received, part + sender) for sender, received in enumerate(gathered))


def _passes_in_new_group(member: GroupRank) -> bool:
    torch.set_num_threads(1)
    backend = "nccl" if member.nccl else "gloo"
    dist.init_process_group(backend, store=member.store("probe"), rank=member.rank, world_size=member.size)
    passed = gives_right_results(torch.device("cuda" if member.nccl else "cpu"))
    dist.barrier()
    return passed


if __name__ == "__main__":
    address, number, members, transport = sys.argv[1:]
    has_passed = _passes_in_new_group(GroupRank(address, int(number), int(members), nccl=transport == "nccl"))
    os._exit(0 if has_passed else 1)  # An orderly exit may abort while the group still exists.
