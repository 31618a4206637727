"""The start-up check of routing replay: that it works on the model, and that the engines' routing fits the trainer's.

Tensor suffixes: T token, L layer, K chosen expert, N sampled token.
"""

from collections.abc import Mapping, Sequence

import torch

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Experts, Row
from rljob.models.routers import Choice, Routers
from rljob.training.networks import Policy
from rljob.training.probes import TOLERANCES
from rljob.training.routing_replay import RoutingReplay
from rljob.training.trainer import Trainer

# With the same weights, only rounding makes choices differ. Unrelated choices differ in at least half, unless a token
# goes to most of the experts.
MAX_MISMATCH = 0.25


def enable_replay(trainer: Trainer, rows: Sequence[Row]) -> str | None:
    """Turns the policy's routing replay on, or returns why it stays off. This is collective.

    The engines must have sampled `rows` with the weights that the policy has now.
    """
    policy = trainer.network
    assert isinstance(policy, Policy)
    routers = Routers(policy.model)
    with policy.scoring_with(Distribution()):
        with routers.recording() as own:
            expected_N = trainer.predict(rows[:1])
        if not own or len(own) != len(routers.layers):
            return "this model's routers do not choose their experts with topk"
        # The engines report a token's experts in ascending order.
        routers.override = lambda layer, _: own[layer].experts_TK.sort().values
        replayed_N = trainer.predict(rows[:1])
        routers.override = lambda layer, _: (own[layer].experts_TK + 1) % own[layer].expert_count
        rerouted_N = trainer.predict(rows[:1])
        routers.override = None
    tolerance, _ = TOLERANCES[policy.model.dtype]
    if not (replayed_N - expected_N).abs().mean() < tolerance:
        return "replaying this model's own routing changes its results"
    if torch.equal(rerouted_N, expected_N):
        return "another routing does not change this model's results"

    for row in rows:
        if row.experts_TLK is None:
            return "the engines cannot report theirs"
        if not _fits(row.experts_TLK, own):
            return "the engines count layers or experts differently"
    replay = RoutingReplay(routers, policy.device)
    policy.routing_replay = replay
    trainer.predict(rows)
    mismatch = replay.mismatch() or 0.0
    if mismatch <= MAX_MISMATCH:
        return None
    replay.start_pass(None)
    policy.routing_replay = None
    return f"with the same weights, {mismatch:.0%} of the engines' choices differ from the trainer's"


def _fits(experts_TLK: Experts, own: Mapping[int, Choice]) -> bool:
    """Returns whether an engine's routing has a valid choice for each of the trainer's routers."""
    _, layers, chosen = experts_TLK.shape
    return all(
        layer < layers and chosen == choice.experts_TK.shape[1] and experts_TLK[:, layer].max() < choice.expert_count
        for layer, choice in own.items()
    )
