"""The pieces of state that each rank holds, on the real DeepSpeed."""

import pytest
import torch

from rljob.training.messages import STATE_KINDS
from tests.support import ranks as processes
from tests.support import reference


def pieces_and_whole_tensors(group_rank, kind):
    """Returns copies of this rank's pieces, and the whole tensors as DeepSpeed gathers them."""
    from rljob.training import parameters
    from rljob.training.backends.choice import load_backend

    backend = load_backend()
    module = processes.process_state["rank"].trainers["policy"].network.saved_module
    pieces = list(backend.state_pieces(module, kind))
    for piece in pieces:
        piece.values.add_(1)  # The whole tensors show this only if the pieces are views.
    whole = {name: backend.read_state(value, kind).numpy() for name, value in parameters.trainable(module).items()}
    return [(piece.name, piece.shape, piece.offset, piece.values.numpy()) for piece in pieces], whole


@pytest.mark.parametrize("offload", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.parametrize(("zero", "bf16"), [(1, True), (2, False), (3, True)])
def test_the_ranks_pieces_are_views_that_cover_each_tensor_once(ranks, tiny_model, zero, bf16, offload):
    ranks(3).start(reference.config(tiny_model, zero=zero, bf16=bf16, offload=offload))
    ranks(3).learn(reference.episodes(tiny_model, [1, -1]))
    for kind in STATE_KINDS:
        results = [future.result() for future in ranks(3).submit(pieces_and_whole_tensors, kind)]
        _, whole = results[0]
        assembled = {name: torch.zeros(tensor.shape) for name, tensor in whole.items()}
        for pieces, _ in results:
            for name, shape, offset, values in pieces:
                assert shape == whole[name].shape
                assembled[name].view(-1)[offset : offset + len(values)] += torch.from_numpy(values)
        expected = {name: torch.from_numpy(tensor) for name, tensor in whole.items()}
        torch.testing.assert_close(assembled, expected, rtol=0, atol=0)
