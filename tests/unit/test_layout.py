import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumuster_core.rows.layout import Layout, split_evenly
from unit.made_up import repeatable

shard_lists = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2)), min_size=1, max_size=7)


def stored(shards):
    """A layout, and each node's segment as the list of the tensor's rows that it holds."""
    segments, start = {}, 0
    for rows, node in shards:
        segments.setdefault(node, []).extend(range(start, start := start + rows))
    return Layout(*zip(*shards, strict=True)), segments


def gathered(layout, segments, rows):
    result = np.full(len(rows), -1)
    for node, positions, theirs in layout.split(rows):
        assert theirs.dtype == np.int64 and len(theirs) and theirs.min() >= 0
        assert positions is None or positions.tolist() == sorted(positions)  # So the last of repeated writes wins.
        result[slice(None) if positions is None else positions] = np.array(segments[node])[theirs]
    return result.tolist()


@repeatable
@given(st.integers(0, 100), st.integers(1, 12))
def test_an_even_split_gives_the_first_parts_the_spare_rows(rows, parts):
    assert split_evenly(rows, parts) == tuple(map(len, np.array_split(range(rows), parts)))


@repeatable
@given(shard_lists)
def test_each_shard_lies_where_its_span_says(shards):
    layout, segments = stored(shards)
    assert [(span.stop - span.start, span.node) for span in layout.shards] == shards
    for spans in (layout.shards, layout.spans):
        rows = [row for span in spans for row in segments[span.node][span.offset :][: span.stop - span.start]]
        assert rows == list(range(layout.rows))
    assert all(layout.node_rows[node] == len(rows) for node, rows in segments.items())


@settings(repeatable, max_examples=200)
@given(shard_lists, st.sampled_from([0, 1, 5, 31, 32, 90]), st.booleans(), st.integers(0, 999))
def test_the_shares_of_a_batch_give_its_rows_in_order(shards, count, from_the_end, seed):
    layout, segments = stored([*shards, (1, shards[0][1])])
    rows = np.random.default_rng(seed).integers(-layout.rows * from_the_end, layout.rows, count)
    rows.flags.writeable = False  # The batch is the caller's.
    assert gathered(layout, segments, rows) == [row % layout.rows for row in rows]


@repeatable
@given(shard_lists, st.sampled_from([0, 1, 2**62]), st.booleans())
def test_a_row_out_of_range_is_an_index_error_that_names_it(shards, beyond, negative):
    layout, _ = stored(shards)
    bad = -layout.rows - 1 - beyond if negative else layout.rows + beyond
    with pytest.raises(IndexError, match=f"Index {bad} is out of range for a tensor with {layout.rows} rows"):
        layout.split(np.array([*range(layout.rows), bad]))


def test_a_node_gets_one_request_for_all_its_neighbouring_shards():
    layout = Layout([3, 0, 3, 3, 1], [0, 1, 0, 1, 1])
    shares = [(node, at.tolist(), rows.tolist()) for node, at, rows in layout.split(np.array([9, 0, 9, 5, 6]))]
    assert shares == [(0, [1, 3], [0, 5]), (1, [0, 2, 4], [3, 3, 0])]


@pytest.mark.parametrize("nodes", [254, 255, 256, 300])
def test_more_nodes_than_a_byte_counts_are_told_apart(nodes):
    layout, segments = stored([(2, node) for node in range(nodes)])
    rows = np.random.default_rng(0).permutation(2 * nodes)
    assert gathered(layout, segments, rows) == rows.tolist()


def test_a_batch_that_changes_between_two_shares_is_shared_out_as_it_was():
    rows = np.array([0, 3, 1, 2])
    shares = Layout([2, 2], [0, 1]).partition(rows)
    first = next(shares)
    rows[:] = 0
    assert [(node, at.tolist(), theirs.tolist()) for node, at, theirs in (first, *shares)] == [
        (0, [0, 2], [0, 1]),
        (1, [1, 3], [1, 0]),
    ]
