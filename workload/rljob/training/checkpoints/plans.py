"""Plans which rank writes and reads which bytes of a checkpoint. These functions are pure."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from rljob.storage.tensor_files import ELEMENT_BYTES, StoredRange, TensorRange
from rljob.training import parameters
from rljob.training.messages import NetworkRole, StateKind

T = TypeVar("T")


class PieceSpan(NamedTuple):
    """Consecutive elements of one of a rank's pieces of state."""

    piece: int
    """The piece's index among the rank's."""
    start: int
    """The position in the piece of the first element."""
    elements: int

    @property
    def size(self) -> int:
        return self.elements * ELEMENT_BYTES


@dataclass(frozen=True)
class Transfer:
    """Consecutive bytes of a file, and the spans of one rank's state that they are the values of, in order."""

    role: NetworkRole
    kind: StateKind
    file: str
    position: int
    spans: tuple[PieceSpan, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


def split_into_files(pieces_by_rank: Sequence[Sequence[TensorRange]], max_elements: int) -> list[list[list[PieceSpan]]]:
    """Returns the spans in each file of each rank. Of the ranks that hold the same piece, the first writes it."""
    assigned: set[TensorRange] = set()
    files_by_rank = []
    for pieces in pieces_by_rank:
        spans = [
            PieceSpan(index, start, min(max_elements, piece.elements - start))
            for index, piece in enumerate(pieces)
            if piece not in assigned
            for start in range(0, piece.elements, max_elements)
        ]
        assigned.update(pieces)
        files_by_rank.append(parameters.buckets({span: span.elements for span in spans}, max_elements))
    return files_by_rank


def range_of(span: PieceSpan, pieces: Sequence[TensorRange]) -> TensorRange:
    """Returns which elements of which tensor a span of a rank's `pieces` is."""
    piece = pieces[span.piece]
    start = piece.start + span.start
    return piece._replace(start=start, stop=start + span.elements)


def reads_of_rank(
    role: NetworkRole,
    kind: StateKind,
    pieces: Sequence[TensorRange],
    stored: Mapping[str, Sequence[StoredRange]],
    max_elements: int,
) -> Iterator[Transfer]:
    """Yields the reads that fill a rank's pieces and fetch nothing else. Neighbours in a file share a read."""
    spans_by_file: dict[str, dict[int, PieceSpan]] = defaultdict(dict)
    for index, piece in enumerate(pieces):
        for part, file, position in _overlapping(stored[piece.name], piece):
            stop = min(piece.stop, part.stop)
            for start in range(max(piece.start, part.start), stop, max_elements):
                span = PieceSpan(index, start - piece.start, min(max_elements, stop - start))
                spans_by_file[file][position + (start - part.start) * ELEMENT_BYTES] = span
    for file, spans in spans_by_file.items():
        for positions in _adjacent_runs(spans):
            for group in parameters.buckets(
                {position: spans[position].elements for position in positions}, max_elements
            ):
                yield Transfer(role, kind, file, group[0], tuple(spans[position] for position in group))


def interleave(items_by_rank: Sequence[Sequence[T]]) -> Iterator[list[tuple[int, T]]]:
    """Yields *rounds*: the first item of each rank with that rank's number, then the second of each, and so on."""
    for items in itertools.zip_longest(*items_by_rank):
        yield [(rank, item) for rank, item in enumerate(items) if item is not None]


def _overlapping(stored: Sequence[StoredRange], piece: TensorRange) -> Sequence[StoredRange]:
    """Returns those of a tensor's stored ranges, which are in order, that have elements of the piece."""
    first = bisect.bisect_right(stored, piece.start, key=lambda found: found.range.stop)
    end = bisect.bisect_left(stored, piece.stop, key=lambda found: found.range.start)
    return stored[first:end]


def _adjacent_runs(spans: Mapping[int, PieceSpan]) -> list[list[int]]:
    """Groups the spans' positions in a file into runs, in which each span begins where the one before it ends."""
    runs: list[list[int]] = []
    end = None
    for position in sorted(spans):
        if position != end:
            runs.append([])
        runs[-1].append(position)
        end = position + spans[position].size
    return runs
