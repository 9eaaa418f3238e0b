"""The large ranges in which a remote checkpoint is fetched."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from convert.containers.stored import StoredTensor, WeightFile

SPAN_BYTES = 2**25
_GAPS_PER_SPAN = 4  # fetching an unwanted quarter of a span beats another request


@dataclass(eq=False, slots=True)
class Span:
    """Neighbouring tensors, or a piece of a large one. A *step* is a stage of the work, such as one output tensor."""

    file: WeightFile
    start: int
    stop: int
    rank: int  # in the order of first use
    first_step: int
    last_step: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def plan_spans(uses: Iterable[tuple[int, StoredTensor]]) -> list[Span]:
    """Spans that cover the tensors, in the order of first use. `uses` are steps and tensors in the order of reading."""
    pieces: dict[WeightFile, list[Span]] = {}
    for rank, (step, tensor) in enumerate(uses):
        end = tensor.offset + tensor.size
        for start in range(tensor.offset, end, SPAN_BYTES):
            piece = Span(tensor.file, start, min(start + SPAN_BYTES, end), rank, step, step)
            pieces.setdefault(tensor.file, []).append(piece)
    spans = [span for of_file in pieces.values() for span in _joined(of_file)]
    return sorted(spans, key=lambda span: (span.rank, span.start))


def _joined(pieces: list[Span]) -> Iterator[Span]:
    span, *others = sorted(pieces, key=lambda piece: piece.start)
    for piece in others:
        if piece.stop - span.start > SPAN_BYTES or piece.start - span.stop > SPAN_BYTES // _GAPS_PER_SPAN:
            yield span
            span = piece
        else:
            span.stop, span.rank = max(span.stop, piece.stop), min(span.rank, piece.rank)
            span.first_step = min(span.first_step, piece.first_step)
            span.last_step = max(span.last_step, piece.last_step)
    yield span
