"""The rehearsal's passes over rows with images, which compare the trainer with the model's own code for pixels.

Tensor suffixes: T token of a row or packed sequence, N sampled token, H hidden size.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rljob.episodes import PlacedImage, Row
from rljob.images import Image
from rljob.models import structure
from rljob.models.image_processor import sample_image
from rljob.training.networks import Network
from rljob.training.prefix_tree import PrefixTree
from rljob.training.probes import PROBE_TOKENS, ProbeResult, probe, results_match, true_on_all_ranks, try_probe
from rljob.training.trainer import Trainer
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

LEADING_TOKENS = 4


def verify(trainer: Trainer) -> Iterator[str]:
    """Fails the job unless the trainer computes a row with an image as the model does. Collective.

    Turns prefix sharing or packing off if only that changes the results, and then yields a notice.
    """
    policy = trainer.network
    if policy.images is None:
        return
    rows = probe_rows(policy)
    with policy.unoptimized(eager=True), policy.images.as_pixels(), _bidirectional_layers(policy, rows[-1]) as layers:
        expected = probe(trainer, rows[-1:])
    policy.images.bidirectional_layers = frozenset(layers)
    if policy.shares_prefixes and not _matches(trainer, rows, expected):
        policy.pack(enabled=True, share=False)
        yield "This model's rows with images cannot share their prompts, so each row computes its own."
    if policy.packs_rows and not policy.shares_prefixes and not _matches(trainer, rows, expected):
        policy.pack(enabled=False)
        yield "This model's rows with images cannot be packed, so each row takes a pass of its own."
    if not policy.packs_rows and not _matches(trainer, rows[-1:], expected):
        raise Failure(
            Reason.MODEL_MISMATCH,
            "The trainer cannot compute a row with an image as this model's own code does. Use another model, or "
            "train this one on text with spec.model.readsImages: false.",
        )


def probe_rows(network: Network) -> list[Row]:
    """Returns three rows. The last differs from the first only in its image, and from the second only after it."""
    first, second = sample_image(1), sample_image(2)
    return [_probe_row(network, first, 1), _probe_row(network, second, 2), _probe_row(network, second, 1)]


def with_largest_images(network: Network, rows: Sequence[Row]) -> list[Row]:
    """Returns the rows with images in the place of some tokens, so that a pass needs the tower's peak memory.

    A frozen tower keeps nothing from one image to the next, so one image is enough. A trained one fills every row.
    """
    if network.images is None:
        return list(rows)
    reader = network.images.reader
    seeds = itertools.count()
    filled = list(rows)
    for index, row in enumerate(rows if reader.trains_tower else rows[:1]):
        room = len(row) - LEADING_TOKENS - 1
        if size := reader.processor.largest_size(room - 1):
            count = room // (len(reader.processor.layout(size).ids) + 1) if reader.trains_tower else 1
            filled[index] = _with_images(network, row, [sample_image(next(seeds), size) for _ in range(count)])
    return filled


def _probe_row(network: Network, image: Image, seed: int) -> Row:
    """Returns a row of random tokens around the image. `seed` decides only the sampled tokens after it."""
    assert network.images
    processor = network.images.reader.processor
    vocabulary = np.setdiff1d(np.arange(structure.setting(network.model.config, "vocab_size")), [processor.token_id])
    prompt = np.random.RandomState(0).choice(vocabulary, LEADING_TOKENS + len(processor.layout(image.size).ids) + 1)
    reply = np.random.RandomState(seed).choice(vocabulary, PROBE_TOKENS)
    return _with_images(network, Row.with_sampled_suffix([*prompt, *reply], PROBE_TOKENS), [image])


def _with_images(network: Network, row: Row, images: Sequence[Image]) -> Row:
    """Returns the row with the images written over its tokens, near its start and with one token between them."""
    assert network.images
    processor = network.images.reader.processor
    tokens_T = row.tokens_T.copy()
    placed = []
    start = LEADING_TOKENS
    for image in images:
        ids = processor.layout(image.size).ids
        tokens_T[start : start + len(ids)] = ids
        own = start + np.flatnonzero(np.equal(ids, processor.token_id))
        placed.append(PlacedImage(image, int(own[0]), int(own[-1]) + 1))
        start += len(ids) + 1
    sampled_T = row.sampled_T & (tokens_T != processor.token_id)  # That token may lie beyond the output head.
    return Row(tokens_T, sampled_T, row.log_mu_N[: sampled_T.sum()], images=tuple(placed))


def _matches(trainer: Trainer, rows: Sequence[Row], expected: ProbeResult) -> bool:
    """Returns whether the last row has the expected results in a pass with the others, and gives them no gradient."""
    policy = trainer.network
    result = try_probe(trainer, rows)
    if result is None:
        return False
    log_pi_N, gradient_TH = result
    tree = PrefixTree.of([row.input_T for row in rows], policy.shares_prefixes, [row.prefix_keys_T for row in rows])
    path = torch.from_numpy(tree.paths[-1]).to(policy.device)
    matches = results_match((log_pi_N, gradient_TH[path]), expected, policy.model.dtype)
    return true_on_all_ranks(matches & ~gradient_TH.index_fill(0, path, 0).any())


@contextlib.contextmanager
def _bidirectional_layers(network: Network, row: Row) -> Iterator[set[int]]:
    """Yields a set that receives each layer whose mask lets the row's first image token see the next one."""
    layers: set[int] = set()
    start = row.images[0].start

    def inspect_mask(module: Any, _arguments: object, options: dict[str, Any]) -> None:
        mask = options.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.dim() == 4 and mask[0, 0, start, start + 1] == 0:
            layers.add(module.layer_idx)

    with contextlib.ExitStack() as hooks:
        for module in structure.backbone(network.model).get_decoder().modules():
            if hasattr(module, "layer_idx"):
                hooks.enter_context(module.register_forward_pre_hook(inspect_mask, with_kwargs=True))
        yield layers
