"""If another thread changes the row numbers during a request, each position counts as one row that it has named."""

import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from gpumuster_core.errors import BadIndexError

pytestmark = pytest.mark.timeout(120)

ROWS, HALF, ROUNDS = 1000, 100_000, 10
TURNS = {"in range": (999, 0), "out of range too": (2**50, 999, 0, -1, -(2**50), 0, 999, 0)}


@contextmanager
def changing_rows(turns):
    """The first half is always row 1. The second changes between rows that lie on different nodes."""
    rows, done = np.repeat([1, 0], HALF), threading.Event()

    def change():
        while not done.is_set():
            for row in turns:
                # With many rows out of range, hardly any request would find a moment at which there is none.
                rows[HALF if abs(row) < ROWS else -1 :] = row

    changer = threading.Thread(target=change)
    changer.start()
    try:
        yield rows
    finally:
        done.set()
        changer.join()


def results_of(request):
    """The results of the first few tries that are not refused."""
    results = []
    while len(results) < ROUNDS:
        with suppress(BadIndexError):
            results.append(request())
    return results


@pytest.mark.parametrize("turns", TURNS.values(), ids=TURNS)
def test_a_gather_gives_only_rows_that_were_named(alike, turns):
    table = alike.put(np.arange(ROWS))
    with changing_rows(turns) as rows:
        results = results_of(lambda: table.gather(rows, np.full(len(rows), -1)))
    for result in results:
        assert set(result[:HALF].tolist()) == {1}
        assert set(result[HALF:].tolist()) <= {0, 999}


@pytest.mark.parametrize("turns", TURNS.values(), ids=TURNS)
def test_each_addition_lands_once_on_a_row_that_was_named_and_a_refused_one_lands_nowhere(alike, turns):
    table, ones = alike.zeros((ROWS,), "int64"), np.ones(2 * HALF, np.int64)
    with changing_rows(turns) as rows:
        results_of(lambda: table.write(rows, ones, add=True))
    sums = table.gather(np.arange(ROWS))
    assert (sums[1], sums[0] + sums[999], sums.sum()) == (ROUNDS * HALF, ROUNDS * HALF, 2 * ROUNDS * HALF)
