"""Chooses how an engine receives weights."""

import torch

from rljob.weights.broadcast import WeightBroadcast
from rljob.weights.handover import HandoverReceiver
from rljob.weights.rendezvous import GroupRank

WeightReceiver = WeightBroadcast | HandoverReceiver


def join(member: GroupRank, device: torch.device) -> WeightReceiver:
    """Connects to the trainer, and returns a receiver of weights for `device`."""
    return HandoverReceiver(member, device) if member.colocated else WeightBroadcast(member, device)
