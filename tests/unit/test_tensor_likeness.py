"""What a handle shares with a torch tensor gives torch's result, and the rest says how to get a real tensor."""

import copy
import io
import operator
import pickle
import warnings

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.nn import functional
from torch.utils import data

import gpumuster as gm
from gpumuster_core import limits
from gpumuster_core.rows import create
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization import pickling
from gpumuster_core.serialization.arrays import Spec
from support.peers import node_servers
from support.tables import sharded
from support.values import DTYPES, bits, counting, random_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # So each test also says what must be silent.

HOW = r"table\[:\]"


@pytest.fixture(scope="module")
def link():
    with node_servers(2) as (started, _):
        yield started


@pytest.fixture
def plain():
    return counting(4, 2)


@pytest.fixture
def table(link, plain):
    return sharded(link, plain)


@pytest.fixture
def over_the_limit(link, monkeypatch):
    """A table of 256 KiB and its values, where a result may have 64 KiB."""
    monkeypatch.setattr(limits, "RESULT_BYTES", 64 << 10)
    monkeypatch.setattr("gpumuster_core.rows.client.table._FILL_BYTES", 16 << 10)
    plain = counting(1024, 32)
    table = sharded(link, plain)
    with pytest.raises(gm.LimitError):
        table[:]
    return table, plain


def test_a_comparison_selects_and_assigns(link):
    labels = sharded(link, torch.tensor([1, 0, 1, 2]))
    assert (labels == 1).tolist() == [True, False, True, False]
    assert labels[labels == 1].tolist() == [1, 1]
    labels[labels != 1] = 7
    assert labels[:].tolist() == [1, 7, 1, 7]


def test_comparisons_stream_and_only_their_result_is_limited(over_the_limit):
    table, plain = over_the_limit
    for other in (5000, np.int64(5000), plain.flip(0), plain.flip(0).numpy()):
        expected = plain < torch.as_tensor(other)
        assert bits(torch.as_tensor(table < other)) == bits(torch.as_tensor(other > table)) == bits(expected)
    assert bits(torch.lt(table, 5000)) == bits(torch.gt(torch.tensor(5000), other=table)) == bits(plain < 5000)
    with pytest.raises(gm.LimitError, match="The comparison with"):
        operator.eq(table, torch.zeros(3, 1, 1))


def test_searching_iterating_and_picking_few_values_stream(over_the_limit):
    table, plain = over_the_limit
    assert (32767 in table, -1 in table, counting(3, 1, 1) in table, None in table) == (True, False, True, False)
    assert torch.equal(torch.stack(list(table)), plain)
    assert torch.equal(torch.stack(list(reversed(table))), plain.flip(0))
    for index in (table > 30_000, (None, ..., 3), (torch.arange(1024).flip(0), [5])):
        assert bits(table[index]) == bits(plain[index])
    table[table > 30_000] = -1
    assert torch.equal(table == -1, plain > 30_000)


def test_arrays_that_broadcast_to_too_much_are_refused_before_room_is_made(table):
    index = torch.zeros(1 << 20, 1, dtype=torch.int64), torch.zeros(1 << 20, dtype=torch.int64)
    for use in (lambda: table[index], lambda: operator.setitem(table, index, 1)):
        with pytest.raises(gm.LimitError, match="This selection"):
            use()


def test_an_array_is_compared_by_numpy_where_torch_cannot(link):
    table = sharded(link, counting(3).to(torch.uint32))
    assert (table < np.array([1, 1, 3])).tolist() == [True, False, True]
    with pytest.raises(gm.InvalidError, match=f"torch cannot compare.*{HOW}"):
        operator.lt(table, torch.tensor([1, 1, 3]))


def test_numpy_and_pandas_get_arrays_from_a_comparison(link):
    labels, guesses = sharded(link, torch.tensor([1, 0, 1, 2])), np.array([1, 0, 1, 3])
    series = pd.Series(guesses)
    for equal in (guesses == labels, labels == guesses, np.equal(guesses, labels), series == labels, labels == series):
        assert equal.mean() == 0.75
    assert (series > labels).tolist() == [False, False, False, True]
    assert np.mean(labels == np.int64(1)) == 0.5
    assert (labels == np.ma.masked_equal(guesses, 3)).tolist() == [True, True, True, None]
    assert series.mask(sharded(link, torch.tensor([True, False, True, False])), 7).tolist() == [7, 0, 7, 3]
    tenth = sharded(link, torch.tensor([0.1]))
    assert (np.float64(0.1) == tenth).tolist() == [True]  # As in torch, a number takes the tensor's dtype.


def test_a_mask_is_inverted(link):
    assert (~sharded(link, torch.tensor([True, False]))).tolist() == [False, True]


def test_a_list_is_not_looked_for(table):
    with pytest.raises(TypeError, match="not for a list"):
        operator.contains(table, [0, 1])


def test_torchs_constructors_read_one_dimension_as_a_list(link):
    labels = sharded(link, counting(3))
    assert bits(torch.LongTensor(labels)) == bits(counting(3).new(labels)) == bits(counting(3))
    assert bits(torch.Tensor(labels)) == bits(counting(3).float())
    assert (torch.tensor([0, 0, 2]) == labels).tolist() == [True, False, True]


def test_many_small_additions_to_one_row_add_up_in_16_bits(link):
    for dtype in (torch.float16, torch.bfloat16):
        table = sharded(link, torch.zeros(2, 2, dtype=dtype))
        table.index_add_(0, torch.zeros(4096, dtype=torch.int64), torch.ones(4096, 2, dtype=dtype))
        assert table[:].tolist() == [[4096, 4096], [0, 0]]


def test_a_dropped_tensor_refuses_even_an_empty_result(link):
    table = sharded(link, counting(0, 2))
    gm.drop(table)
    with pytest.raises(gm.NotFoundError):
        operator.eq(table, 1)


def test_an_embedding_takes_a_handle_as_its_input_and_checks_its_weight(link, table):
    words, weight = torch.tensor([[3, 0]]), counting(4, 2)
    assert bits(functional.embedding(sharded(link, words), weight)) == bits(weight[words])
    with pytest.raises(gm.InvalidError, match="2 dimensions"):
        functional.embedding(words, sharded(link, counting(4, 2, 2)))
    with pytest.raises(gm.BadIndexError):
        functional.embedding(words, table, padding_idx=4)


def test_with_anything_else_equality_is_identity_and_a_handle_is_hashable(table):
    for other in (None, "table", [[0, 1]] * 4, object()):
        assert (table == other, table != other) == (False, True)
        with pytest.raises(TypeError):
            operator.lt(table, other)
    assert (operator.eq(table, table), operator.ne(table, table)) == (True, False)
    twin = copy.copy(table)
    assert {table: 1, twin: 2}[table] == 1
    assert table in [None, table]
    assert twin not in {table}


def test_comparing_two_handles_is_identity_and_warns(link, table, plain):
    for other in (sharded(link, plain), copy.copy(table)):
        with pytest.warns(UserWarning, match=r"same Python object.*second\[:\]") as caught:
            assert (table == other, table != other, table in [other, table]) == (False, True, True)
        assert [warning.filename for warning in caught] == [__file__] * 3
        for refused in (operator.lt, operator.contains, torch.eq):
            with pytest.raises(TypeError, match=r"\[:\]"):
                refused(table, other)


def test_one_value_is_a_number_and_many_are_not(link, table):
    zero, half = sharded(link, torch.zeros(1, 1)), sharded(link, torch.tensor([2.5]))
    assert (bool(zero), bool(half), int(half), float(half), complex(half)) == (False, True, 2, 2.5, 2.5)
    for convert in (int, float, complex):
        with pytest.raises(TypeError, match=HOW):
            convert(table)
    for handle, has_rows in ((table, True), (sharded(link, torch.zeros(0, 2)), False)):
        with pytest.warns(UserWarning, match="whether it has rows"):
            assert bool(handle) is has_rows


def test_it_is_measured_as_a_tensor_is(link):
    for plain in (counting(4, 2, 3), torch.zeros(0, 1, dtype=torch.bfloat16), torch.zeros(3, 0, dtype=torch.complex64)):
        table = sharded(link, plain)
        for method in ("size", "dim", "numel", "element_size", "is_floating_point"):
            assert repr(getattr(table, method)()) == repr(getattr(plain, method)())
        assert (table.size(0), table.size(dim=-1)) == (plain.size(0), plain.size(-1))
        assert (torch.numel(table), torch.is_floating_point(table)) == (plain.numel(), plain.is_floating_point())
        for dimension in (plain.ndim, -plain.ndim - 1, 0.0, "rows"):
            with pytest.raises(gm.BadIndexError, match="no dimension"):
                table.size(dimension)


def test_index_select_is_torchs_along_any_dimension(link):
    plain = counting(4, 3, 2)
    table = sharded(link, plain)
    for dim in range(-3, 3):
        for index in (torch.tensor([1, 0, 1]), torch.tensor(1), counting(0), counting(2).int()):
            expected = bits(plain.index_select(dim, index))
            assert bits(table.index_select(dim, index)) == expected
            assert bits(torch.index_select(input=table, dim=dim, index=index)) == expected
        for index in (torch.tensor([-1]), torch.tensor([4]), counting(1, 1), torch.ones(1), torch.ones(4).bool()):
            with pytest.raises(gm.BadIndexError, match="index_select"):
                table.index_select(dim, index)


def test_an_embedding_fetches_only_its_rows(over_the_limit):
    table, plain = over_the_limit
    for words in (torch.tensor([[1023, 0], [7, 7]]), torch.tensor(3), counting(0, 2)):
        assert bits(functional.embedding(words, table, padding_idx=7)) == bits(functional.embedding(words, plain, 7))
    with pytest.raises(gm.BadIndexError):
        functional.embedding(torch.tensor([-1]), table)
    with pytest.raises(TypeError, match=f"max_norm.*{HOW}"):
        functional.embedding(torch.tensor([0]), table, max_norm=1)


def test_index_add_has_torchs_form_beside_its_own(table, plain):
    rows, values = torch.tensor([3, 0, 3]), counting(3, 2, start=10)
    assert table.index_add_(0, rows, values) is table
    table.index_add_(-2, rows.int(), source=values, alpha=2)
    table.index_add_(rows=rows, values=values)
    table.index_add_(0, 5)
    expected = plain.index_add(0, rows, values, alpha=4)
    expected[0] += 5
    for arguments, error, said in [
        ((1, rows, values), gm.BadIndexError, "dim must be 0"),
        ((rows, values, 2), gm.BadIndexError, "dim must be 0"),
        ((0, -rows, values), gm.BadIndexError, "does not count from the end"),
        ((0, rows[None], values), gm.BadIndexError, "flat index"),
        ((0, rows, values[0]), gm.MismatchError, r"shape \(3, 2\)"),
        ((0, rows, None), gm.InvalidError, "NoneType"),
    ]:
        with pytest.raises(error, match=said):
            table.index_add_(*arguments)
    assert torch.equal(table[:], expected)


def test_torchs_uint8_is_a_mask_in_brackets_and_warns(table):
    index = torch.tensor([1, 0, 1, 0], dtype=torch.uint8)
    with pytest.warns(UserWarning, match="uint8 is a mask") as caught:
        assert (table[index].tolist(), table[index, 1].tolist()) == ([[0, 1], [4, 5]], [1, 5])
        table[index] = -1
    assert [warning.filename for warning in caught] == [__file__] * 3
    assert table[:, 0].tolist() == [-1, 2, -1, 6]


def test_numpys_uint8_and_every_rows_argument_are_row_numbers(link, table, plain):
    index = torch.tensor([1, 0, 1, 0], dtype=torch.uint8)
    found = [table[index.numpy()], table[list(index.numpy())], table.gather(index), table.gather(sharded(link, index))]
    found += [table.gather_future(index).result(), *(torch.stack(table.__getitems__(i)) for i in (index, list(index)))]
    assert list(map(bits, found)) == [bits(plain[[1, 0, 1, 0]])] * 7
    table.index_add_(index, 1).index_add_(0, index, torch.ones(4, 2, dtype=torch.int64))
    assert table[:, 0].tolist() == [4, 6, 4, 6]


def test_a_tuple_inside_an_index_keeps_its_dimension(table):
    assert table[(1,),].tolist() == [[2, 3]]
    assert table[(1, 0), :].tolist() == [[2, 3], [0, 1]]


def test_a_nested_list_is_row_numbers_and_warns_where_torch_differs(table, plain):
    rows, columns = torch.tensor([3, 2]), torch.tensor([0, 1])
    for index in ([rows, columns], [[3, 2], [0, 1]], [3, columns[1]]):
        with pytest.warns(UserWarning, match=r"Write table\[a, b\]"):
            assert bits(table[index]) == bits(plain[torch.tensor(np.array(index))])
    assert table[[[3, 2]] * 32].shape == (32, 2, 2)
    assert table.gather([rows, columns]).shape == (2, 2, 2)
    with pytest.raises(gm.BadIndexError, match="in a tuple"):
        table[[0, slice(None)]]
    with pytest.warns(UserWarning, match="whole rows"):
        table[[rows[:1], columns[:1]]] = -1
    assert table[:].tolist() == [[-1, -1], [2, 3], [4, 5], [-1, -1]]


def test_a_handle_serves_as_an_index_and_as_values(link, table, plain):
    order = sharded(link, torch.tensor([3, 1, 0, 2]))
    assert bits(table[order]) == bits(plain[order, :]) == bits(plain[order[:]])
    for index in (counting(40).flip(0), counting(40) % 3 == 0):
        assert bits(counting(40, 2)[sharded(link, index)]) == bits(counting(40, 2)[index])
    table[order] = table
    plain[order, :] = sharded(link, plain)
    table.index_add_(order, table).index_add_(0, order, sharded(link, plain))
    assert torch.equal(table[:], plain.index_add(0, order[:], plain, alpha=2))


def test_numbers_are_written_to_every_dtype(link):
    for dtype in DTYPES:
        table = sharded(link, torch.zeros(4, dtype=dtype))
        table[0], table[1], table[2], table[3] = 1, 2.0, np.float32(3), np.uint8(4)
        assert bits(table[:]) == bits(torch.tensor([1, 2, 3, 4]).to(dtype))
    table = sharded(link, torch.zeros(2, dtype=torch.uint64))
    table[0], table[1] = 2**64 - 1, np.uint64(2**63)
    assert table[:].tolist() == [2**64 - 1, 2**63]


def test_an_operator_on_an_index_reads_and_writes_back(table, plain):
    for tensor in (table, plain):
        tensor[1] += 5
        tensor[[0, 0], 1] *= 3
        tensor[:] -= 1
    assert torch.equal(table[:], plain)


def test_arithmetic_is_refused_with_the_remedy(table, plain):
    for name in "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
        for pair in ((table, 2), (2, table), (table, plain), (plain, table), (table, table)):
            with pytest.raises(TypeError, match=HOW):
                getattr(operator, f"__{name}__")(*pair)
        for other in (2, plain.numpy()):
            with pytest.raises(TypeError, match=f"{HOW}.*index_add_"):
                getattr(operator, f"__i{name}__")(table, other)
    for unary in (operator.neg, operator.pos, abs, lambda table: operator.delitem(table, 0)):
        with pytest.raises(TypeError, match=HOW):
            unary(table)
    assert torch.equal(table[:], plain)


def test_other_functions_and_methods_of_torch_are_refused_with_the_remedy(table, plain):
    uses = [torch.sum, torch.zeros_like, functional.relu, torch.nn.Linear(2, 2), plain.copy_]
    uses += [lambda table: torch.cat([plain, table]), lambda table: torch.eq(table, 1, out=plain)]
    uses += [lambda table: torch.index_select(table, 0, counting(4), out=plain)]
    for use in uses:
        with pytest.raises(TypeError, match=HOW):
            use(table)
    for name in ("sum", "to", "cpu", "T", "item", "requires_grad"):
        with pytest.raises(AttributeError, match=f"{name}.*{HOW}"):
            getattr(table, name)
    with pytest.raises(AttributeError, match=r"has no attribute 'shap'$"):
        table.shap  # noqa: B018
    with pytest.raises(gm.MismatchError, match=rf"torch's gather.*{HOW}"):
        table.gather(1, counting(4, 1) * 0)


def test_torch_makes_a_real_tensor_of_it(link):
    for dtype in DTYPES:
        plain = random_bits((3, 2), dtype)
        table = sharded(link, plain)
        assert [bits(make(table)) for make in (torch.as_tensor, torch.tensor, torch.asarray)] == [bits(plain)] * 3
    assert torch.as_tensor(sharded(link, counting(2, 1)), dtype=torch.float16).dtype == torch.float16
    with pytest.raises(BufferError, match=HOW):
        np.from_dlpack(table, copy=False)


def test_numpy_takes_it_for_an_array(table, plain):
    array = plain.numpy()
    uses = [np.asarray, np.sum, np.mean, np.exp, np.transpose, np.concatenate, np.add.accumulate, np.zeros_like]
    uses += [lambda x: array + x, lambda x: x * np.float32(2), lambda x: np.equal(x, 1), lambda x: np.stack([x, array])]
    uses += [lambda x: np.less(array, x, out=np.ones((4, 2), bool)), lambda x: np.take(x, [1], axis=1)]
    for use in uses:
        assert repr(use(table)) == repr(use(array))
    total = np.ones((4, 2))
    assert operator.iadd(total, table) is total
    assert np.array_equal(total, array + 1)
    for write in (lambda: np.add(array, 1, out=table), lambda: np.add.at(table, [0], 1)):
        with pytest.raises(TypeError, match="cannot write into"):
            write()


def test_numpy_measures_it_without_reading_it(link):
    table = ShardedTensor(create.zeros(link, "countless", Spec((2**50, 0), "int8"), "cpu"))
    assert (np.size(table), np.size(table, axis=0), np.ndim(table), np.shape(table)) == (0, 2**50, 2, (2**50, 0))
    assert ((table == 1).shape, 1 in table) == ((2**50, 0), False)


def test_torchs_datasets_take_it(link, table, plain):
    def batches(features, labels):
        datasets = [data.TensorDataset(features, labels), data.StackDataset(features, labels)]
        datasets += [data.ConcatDataset([features, features]), data.Subset(features, torch.tensor([3, 0, 1]))]
        datasets += data.random_split(features, [3, 1], torch.Generator().manual_seed(0))
        return repr([list(data.DataLoader(dataset, 2)) for dataset in datasets])

    assert batches(table, sharded(link, counting(4, start=9))) == batches(plain, counting(4, start=9))


def test_a_copy_of_a_handle_leads_to_the_same_rows(table):
    copy.copy(table)[0] = 7
    copy.deepcopy({"table": table})["table"][1] = 8
    assert table[:2].tolist() == [[7, 7], [8, 8]]


@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}, {"pickle_module": cloudpickle}]
)
def test_torch_save_warns_that_it_holds_no_rows(table, plain, options):
    file = io.BytesIO()
    with pytest.warns(UserWarning, match=rf"holds no rows.*{table.name}.*table\.save\(folder\)") as caught:
        torch.save({"w": table}, file, **options)
    assert [warning.filename for warning in caught] == [__file__]
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)["w"][:], plain)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_warns_in_the_thread_that_asks_for_it(table, tmp_path):
    def warned(save):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            save({"w": table, "step": torch.ones(1)})
        return __file__ in [warning.filename for warning in caught if "holds no rows" in str(warning.message)]

    stager = dcp.staging.DefaultStager(dcp.staging.StagingOptions(False, False, False, False))
    assert warned(lambda state: dcp.save(state, checkpoint_id=tmp_path / "sync"))
    assert warned(lambda state: dcp.async_save(state, checkpoint_id=tmp_path / "async").result())
    assert warned(lambda state: dcp.async_save(state, checkpoint_id=tmp_path / "own", async_stager=stager).result())


def test_other_pickling_is_silent(table, plain):
    frame = pickling.dump(table, "The handle")
    for again in (pickling.load(frame), *(pickle.loads(module.dumps(table)) for module in (pickle, cloudpickle))):
        assert torch.equal(again[:], plain)
