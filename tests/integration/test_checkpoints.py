"""Checkpoints of real ranks: what a restore moves, and what it leaves the trainer computing with."""

import pytest

from tests.support import checkpoints, reference, tiny


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """A model whose tensors outweigh the messages about them, and are mostly too large to stay gathered under ZeRO-3."""
    folder = tmp_path_factory.mktemp("wide")
    return tiny.make_random(folder, "llama", hidden_size=256, intermediate_size=2048, initializer_range=0.02)


@pytest.fixture(scope="module")
def checkpoint(ranks, wide_model, tmp_path_factory):
    ranks(3).start(reference.config(wide_model, zero=3, bf16=True))
    ranks(3).learn(reference.episodes(wide_model, [1, -1]))
    return ranks(3).save(tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("zero", "shared"),
    [
        (3, True),
        (2, False),
        pytest.param(3, False, marks=pytest.mark.long),
        pytest.param(1, True, marks=pytest.mark.long),
    ],
)
def test_a_restore_reads_each_byte_once_and_gives_a_rank_little_more_than_its_share(
    ranks, wide_model, checkpoint, zero, shared
):
    size = sum(checksum.bytes for checksum in checkpoint.manifest.files.values())
    ranks(2).start(reference.config(wide_model, zero=zero, bf16=True))
    read_by_driver, by_rank = checkpoints.count_bytes_of_restore(ranks(2), checkpoint, shared)
    # A rank reads what the driver sends it from a pipe.
    read_from_storage = read_by_driver + sum(read for read, _ in by_rank) if shared else read_by_driver
    assert size <= read_from_storage < 1.02 * size
    for read, received in by_rank:
        assert 0.99 * size / 2 < read + received <= 1.2 * size / 2
        assert received > (0.1 * size / 2 if zero < 3 else 0), "the count must include the other rank's weights"
