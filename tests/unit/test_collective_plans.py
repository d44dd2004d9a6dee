import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpumuster_core.errors import InvalidError, MismatchError
from gpumuster_core.rows.collectives import plan
from gpumuster_core.serialization.arrays import Spec
from unit.made_up import repeatable


def specs(*shapes, dtype="float32"):
    return [Spec(shape, dtype) for shape in shapes]


def shapes(planned):
    return [spec.shape for spec in planned.outputs]


@pytest.mark.parametrize(
    ("collective", "inputs", "outputs"),
    [
        ("all_reduce", [(7, 2)] * 3, [(7, 2)] * 3),
        ("all_reduce", [()] * 3, [()] * 3),
        ("reduce", [(7, 2)] * 3, [(0, 2), (7, 2), (0, 2)]),
        ("reduce_scatter", [(7, 2)] * 3, [(3, 2), (2, 2), (2, 2)]),
        ("broadcast", [(7, 2)], [(7, 2)] * 3),
        ("all_gather", [(4, 2), (0, 2), (1, 2)], [(5, 2)] * 3),
        ("all_gather", [()] * 3, [(3,)] * 3),
        ("gather", [(4, 2), (0, 2), (1, 2)], [(0, 2), (5, 2), (0, 2)]),
        ("scatter", [(2, 5)], [(1, 5), (1, 5), (0, 5)]),
        ("scatter", [(0, 5), (8, 5), (1, 5)], [(3, 5), (3, 5), (2, 5)]),
        ("barrier", [], []),
    ],
)
def test_each_rank_is_told_the_shape_of_its_output(collective, inputs, outputs):
    assert shapes(plan(collective, specs(*inputs), 3, root=1)) == outputs


@repeatable
@given(st.lists(st.integers(0, 12), min_size=1, max_size=5))
def test_all_to_all_gives_each_rank_its_part_of_every_input(rows):
    parts = [torch.empty(count, 2).tensor_split(len(rows)) for count in rows]
    expected = [torch.cat(received).shape for received in zip(*parts, strict=True)]
    assert shapes(plan("all_to_all", specs(*((count, 2) for count in rows)), len(rows))) == expected


@pytest.mark.parametrize("collective", ["all_reduce", "reduce", "reduce_scatter", "broadcast"])
def test_unequal_shapes_are_refused_with_the_shape_of_each_rank(collective):
    with pytest.raises(MismatchError) as caught:
        plan(collective, specs((4,), (6,), (4,)), 3)
    assert str(caught.value) == (
        f"{collective} needs the same shape and dtype on every rank, "
        "but got ranks 0, 2: (4,) float32; rank 1: (6,) float32."
    )


@pytest.mark.parametrize("collective", ["all_gather", "gather", "all_to_all"])
def test_rows_of_unequal_shape_are_refused_with_the_shape_of_each_rank(collective):
    with pytest.raises(MismatchError, match=r"rank 0: \(4, 2\) float32; rank 1: \(4, 3\) float32"):
        plan(collective, specs((4, 2), (4, 3)), 2)


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather"])
def test_unequal_dtypes_of_one_size_are_refused(collective):
    with pytest.raises(MismatchError, match=r"rank 0: \(4,\) float32; rank 1: \(4,\) int32"):
        plan(collective, [Spec((4,), "float32"), Spec((4,), "int32")], 2)


@pytest.mark.parametrize(
    ("collective", "inputs", "options", "message"),
    [
        ("all_reduce", specs((4,)), {}, "one input for each of the 2 ranks, but got 1"),
        ("broadcast", [], {}, "but got 0"),
        ("allreduce", specs((4,), (4,)), {}, "no collective 'allreduce'. Use one of all_reduce, "),
        ("all_reduce", specs((4,), (4,)), {"op": "mean"}, "no op 'mean'. Use one of sum, avg, min, max, product"),
        ("reduce", specs((4,), (4,)), {"root": 2}, "root is 2, but the group has ranks 0 to 1"),
        ("reduce", specs((4,), (4,)), {"root": -1}, "root is -1"),
        ("barrier", specs((4,)), {}, "takes no inputs"),
        ("scatter", specs(()), {}, "a scalar has none"),
        ("all_reduce", specs((4,), (4,), dtype="complex64"), {"op": "max"}, "Complex numbers have no max"),
        ("all_reduce", specs((4,), (4,), dtype="float8_e5m2"), {}, "cannot be reduced"),
    ],
)
def test_a_collective_that_cannot_work_is_refused_with_its_cause(collective, inputs, options, message):
    with pytest.raises(InvalidError, match=message):
        plan(collective, inputs, 2, **options)


@pytest.mark.parametrize(
    ("dtype", "op", "result"), [("int32", "avg", "float64"), ("bfloat16", "avg", "bfloat16"), ("int8", "sum", "int8")]
)
def test_only_the_mean_of_integers_changes_the_dtype(dtype, op, result):
    assert plan("all_reduce", specs((4,), (4,), dtype=dtype), 2, op).outputs == (Spec((4,), result),) * 2
