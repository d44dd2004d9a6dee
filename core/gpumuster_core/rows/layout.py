"""Which node holds which rows of a tensor, and where in its segment. For shards on GPUs, each rank counts as a node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpumuster_core.errors import BadIndexError
from gpumuster_core.serialization.arrays import Array

_FEW_SPANS = 4  # Up to here, one pass over the batch for each span is faster than sorting it.


def split_evenly(rows: int, parts: int) -> tuple[int, ...]:
    """The lengths that `torch.tensor_split` gives."""
    each, extra = divmod(rows, parts)
    return tuple(each + (part < extra) for part in range(parts))


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop` of the tensor, which lie from row `offset` on in the segment of `node`."""

    node: int
    start: int
    stop: int
    offset: int


class Share(NamedTuple):
    """What one node serves of a batch: the `positions` in it (None for all), which are these `rows` of its segment."""

    node: int
    positions: Array | None
    rows: Array


class Layout:
    """Shards follow each other by rank, in the tensor and in each node's segment."""

    def __init__(self, shard_rows: Sequence[int], rank_nodes: Sequence[int]) -> None:
        self.rows = sum(shard_rows)
        self.node_rows = [0] * (max(rank_nodes) + 1)
        self.shards: list[Span] = []
        self.spans: list[Span] = []  # Neighbouring shards of one node, joined: one request serves them all.
        for stop, rows, node in zip(accumulate(shard_rows), shard_rows, rank_nodes, strict=True):
            span = Span(node, stop - rows, stop, self.node_rows[node])
            self.node_rows[node] += rows
            self.shards.append(span)
            if rows:
                first = self.spans.pop() if self.spans and self.spans[-1].node == node else span
                self.spans.append(Span(node, first.start, stop, first.offset))
        self._stops = np.array([span.stop for span in self.spans], np.int64)
        self._orders: dict[int | None, list[tuple[int, Span]]] = {}

    def split(self, rows: Array) -> list[Share]:
        """Share out a batch of int64 row numbers among the nodes. Repeated rows keep their order."""
        return list(self.partition(rows))

    def partition(self, rows: Array, last: int | None = None) -> Iterator[Share]:
        """Like `split`, but each share can be sent off while the next is found. The node `last` comes last."""
        if not len(rows):
            return
        rows = _snapshot(rows)
        # Seen as unsigned, a negative row is too large, so one pass finds both.
        unsigned = rows.view(np.uint64)
        if unsigned[unsigned.argmax()] >= self.rows:
            rows = self.wrap(rows)
        if len(self.spans) == 1:
            yield Share(self.spans[0].node, None, rows)
            return
        by_sorting = self._positions_by_sorting(rows) if len(self.spans) > _FEW_SPANS else None
        if last not in self._orders:
            self._orders[last] = sorted(enumerate(self.spans), key=lambda pair: pair[1].node == last)
        for number, span in self._orders[last]:
            if by_sorting:
                positions = by_sorting[number]
            elif span.start and span.stop < self.rows:
                positions = ((rows >= span.start) & (rows < span.stop)).nonzero()[0]
            else:
                positions = (rows >= span.start if span.start else rows < span.stop).nonzero()[0]
            shift = span.start - span.offset
            if len(positions) == len(rows):
                yield Share(span.node, None, rows - shift if shift else rows)
                return
            if len(positions):
                yield Share(span.node, positions, rows.take(positions) - shift if shift else rows.take(positions))

    def _positions_by_sorting(self, rows: Array) -> list[Array]:
        owners = self._stops.searchsorted(rows, "right")
        order = owners.astype(np.min_scalar_type(len(self.spans))).argsort(kind="stable")  # Narrow ones sort by radix.
        ends = np.bincount(owners, minlength=len(self.spans)).cumsum().tolist()
        return [order[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def wrap(self, rows: Array) -> Array:
        """A copy in which negative rows are counted from the end. Refuses any that is out of range."""
        rows = _snapshot(rows)
        bad = rows[(rows < -self.rows) | (rows >= self.rows)]
        if len(bad):
            raise self.out_of_range(int(bad[0]))
        np.add(rows, self.rows, out=rows, where=rows < 0)
        return rows

    def check_range(self, *rows: int) -> None:
        for row in rows:
            if not -self.rows <= row < self.rows:
                raise self.out_of_range(row)

    def out_of_range(self, row: int) -> BadIndexError:
        remedy = f" Use {-self.rows} to {self.rows - 1}." if self.rows else ""
        return BadIndexError(f"Index {row} is out of range for a tensor with {self.rows} rows.{remedy}")


def _snapshot(rows: Array) -> Array:
    """Row numbers are read several times, and another thread may change the caller's meanwhile.

    An addition reads each number whole. `copy` may go byte by byte, and so mix an old number with a new one.
    """
    return np.asarray(rows + 0)
