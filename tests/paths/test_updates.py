"""An optimizer's step gives the same bytes on both paths, is atomic for each row, and is never trusted."""

import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from gpumuster_core.errors import InvalidError, NotFoundError
from gpumuster_core.link.membership import ListStoppedRanks
from gpumuster_core.rows import protocol
from gpumuster_core.rows.halves import HALVES, rounded
from gpumuster_core.rows.updates import WORKING_DTYPES, Rule, Update
from gpumuster_core.serialization.arrays import DTYPES
from gpumuster_core.wire.frames import Frame, Kind
from paths.test_agreement import any_bits, with_one_nan


def generation(table):
    return table.entry.generation


def stepped(ends, dtype, rule, width, has_master):
    """Ordinary values in the first 30 rows, and any bits in the rest."""
    random, working = np.random.default_rng(width), WORKING_DTYPES[dtype]

    def values(name):
        ordinary = random.random((30, width)).astype(WORKING_DTYPES[name])
        ordinary = rounded(ordinary, DTYPES[name]) if DTYPES[name] in HALVES else ordinary
        return np.concatenate([ordinary, any_bits(random, (20, width), name)])

    table, states = ends.put(values(dtype)), [ends.put(values(working)) for _ in range(rule + has_master)]
    update = Update(rule, *map(generation, states[:rule]), step_size=0.3, eps=1e-3, first_rate=0.1, second_rate=0.01)
    update = update._replace(master_weights=generation(states[-1]) if has_master else 0)
    for _ in range(3):
        rows = np.unique(random.integers(50, size=60))
        table.update(update, rows, values(working)[rows])
    return [with_one_nan(each.gather(np.arange(50)), each.entry.spec.dtype) for each in (table, *states)]


@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("dtype", WORKING_DTYPES)
def test_both_paths_give_the_same_bytes(all_ends, dtype, rule):
    for width, has_master in [(1, False), (261, dtype != WORKING_DTYPES[dtype])]:
        compiled, python = (
            stepped(all_ends[path, path], dtype, rule, width, has_master) for path in ("compiled", "python")
        )
        assert compiled == python


def frame_of(table, update, numbers, width=2, spare=b""):
    gradients = np.ones((len(numbers), width), np.float32).tobytes()
    body = struct.pack("<4Q4d", *update._replace(step_size=1)) + np.array(numbers, np.int64).tobytes() + gradients
    return Frame(Kind.UPDATE, body + spare, key=generation(table))


def test_an_update_that_does_not_fit_gets_an_error_and_changes_nothing(alike):
    """Node 1 has four of the eight rows."""
    table, state = (alike.zeros((8, 2), "float32") for _ in range(2))
    shapes = [((8, 3), "float32"), ((4, 2), "float32"), ((8, 2), "int32"), ((8, 1), "complex64"), ((8, 2), "float64")]
    strangers, own = [alike.zeros(*shape) for shape in shapes], generation(state)
    updates = [
        *(Update(Rule.ADAGRAD, generation(other)) for other in (table, *strangers)),
        *(Update(Rule.ADAGRAD), Update(Rule.ADAGRAD, 0, own), Update(Rule.ADAM, own), Update(Rule.ADAM, own, own)),
        *(Update(Rule.SGD, own), Update(Rule.SGD, master_weights=own), Update(3, own), Update(2**63, own)),
    ]
    frames = [
        *(frame_of(table, update, [0]) for update in updates),
        *(frame_of(table, Update(Rule.SGD), numbers) for numbers in ([], [0, 4], [-1], [-1, 0], [1, 1], [2, 1])),
        *(frame_of(other, Update(Rule.SGD), [0]) for other in strangers[2:]),
        frame_of(table, Update(Rule.SGD), [0], spare=b"\0"),
        Frame(Kind.UPDATE, bytes(63), key=generation(table)),
    ]
    with closing(alike.link.connect(alike.link.nodes[1])) as connection:
        for frame in frames:
            connection.send(frame)
            with pytest.raises(InvalidError):
                connection.receive().json()
        connection.send(frame_of(table, Update(Rule.ADAGRAD, 1), [0]))
        with pytest.raises(NotFoundError):
            connection.receive().json()
        connection.write(frame_of(table, Update(Rule.ADAGRAD, own), [0, 1]).to_bytes()[:-1])
    assert not any(each.gather(np.arange(each.entry.spec.rows)).any() for each in (table, state, *strangers))


def test_an_update_right_behind_another_request_is_applied_too(alike):
    """On a compiled node server, Python has the connection then."""
    table, state = (alike.zeros((8, 2), "float32") for _ in range(2))
    update = frame_of(table, Update(Rule.ADAGRAD, generation(state)), [1])
    with closing(alike.link.connect(alike.link.nodes[1])) as connection:
        connection.write(ListStoppedRanks().to_frame().to_bytes() + update.to_bytes())
        connection.receive().json()
        protocol.receive_rows_head(connection)
    assert [each.gather(np.array(3)).tolist() for each in (table, state)] == [[-1, -1], [1, 1]]


def test_steps_and_additions_at_once_all_count_and_no_row_is_seen_torn(alike):
    """Each table is also the other's state, so that locks are asked for in both orders. No weight moves."""
    one, other = (alike.zeros((16, 2048), "float32") for _ in range(2))
    rows, ones = np.arange(16), np.ones((16, 2048), np.float32)

    def read():
        found = one.gather(rows)
        assert (found == found[:, :1]).all()

    works = [
        lambda: one.update(Update(Rule.ADAGRAD, generation(other)), rows, ones),
        lambda: other.update(Update(Rule.ADAGRAD, generation(one)), rows, ones),
        lambda: one.update(Update(Rule.SGD, step_size=-1), rows, ones),
        lambda: one.write(rows, ones, add=True),
        read,
    ]
    with ThreadPoolExecutor(len(works)) as pool:
        list(pool.map(lambda work: [work() for _ in range(200)], works))
    assert (one.gather(rows) == 600).all()
    assert (other.gather(rows) == 200).all()
