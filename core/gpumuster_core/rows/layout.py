"""Which node holds which rows of a tensor, and where in its segment."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from gpumuster_core.arrays import Array
from gpumuster_core.errors import BadIndexError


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


Share = tuple[int, Array | None, Array]
"""A node, the positions in the batch that it serves (None for all), and their rows in its segment."""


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
        self._bounds = np.array([0, *(span.stop for span in self.spans)], np.int64)
        self._narrow = np.min_scalar_type(len(self._bounds))

    def split(self, rows: Array) -> list[Share]:
        """Share out a batch of int64 row numbers among the nodes. Repeated rows keep their order."""
        if not len(rows):
            return []
        if len(self.spans) == 1:
            # Seen as unsigned, a negative row is too large, so one pass finds both.
            if np.maximum.reduce(rows.view(np.uint64)) >= self.rows:
                rows = self.wrap(rows)
            return [(self.spans[0].node, None, rows)]
        owners = self._bounds.searchsorted(rows, "right")
        counts = np.bincount(owners, minlength=len(self._bounds) + 1).tolist()
        if counts[0] or counts[-1]:
            return self.split(self.wrap(rows))
        # NumPy sorts narrow integers by radix, which pays for the conversion from a few dozen rows on.
        order = (owners if len(rows) < 32 else owners.astype(self._narrow)).argsort(kind="stable")
        shares: list[Share] = []
        done = 0
        for span, count in zip(self.spans, counts[1:], strict=False):
            if count:
                positions = order[done : done + count]
                done += count
                mine = rows[positions]
                if span.start != span.offset:
                    mine -= span.start - span.offset
                shares.append((span.node, None if count == len(rows) else positions, mine))
        return shares

    def wrap(self, rows: Array) -> Array:
        """Count negative rows from the end, and refuse any that is out of range."""
        if len(bad := rows[(rows < -self.rows) | (rows >= self.rows)]):
            raise self.out_of_range(int(bad[0]))
        return np.where(rows < 0, rows + self.rows, rows)

    def out_of_range(self, row: int) -> BadIndexError:
        remedy = f" Use {-self.rows} to {self.rows - 1}." if self.rows else ""
        return BadIndexError(f"Index {row} is out of range for a tensor with {self.rows} rows.{remedy}")
