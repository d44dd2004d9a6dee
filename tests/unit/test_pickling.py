import functools
import threading
import types
from os import environ

import numpy as np
import pytest
import torch

from gpumuster_core.errors import InvalidError
from gpumuster_core.serialization import pickling
from gpumuster_core.serialization.tensors import TORCH_DTYPES
from gpumuster_core.wire.frames import Frame

TABLE = torch.arange(200_000, dtype=torch.float32).view(2000, 100)


def sent(value):
    return pickling.dump(value, "The value").to_bytes()


def carried(value):
    return pickling.load(Frame.from_bytes(sent(value)))


@pytest.mark.parametrize("rows", [3, 700])
@pytest.mark.parametrize("dtype", TORCH_DTYPES.values(), ids=str)
def test_every_dtype_comes_back_bit_for_bit(dtype, rows):
    shape = (rows, 8 * dtype.itemsize)
    bits = torch.randint(2 if dtype is torch.bool else 256, shape, generator=torch.Generator().manual_seed(1)).byte()
    back = carried(bits.view(dtype))
    assert (back.dtype, back.shape) == (dtype, (rows, 8))
    assert torch.equal(back.view(torch.uint8), bits)


@pytest.mark.parametrize(
    "view",
    [TABLE[7], TABLE[:50, 3], TABLE[5:9, 10:30:3].T, TABLE[3, 4], TABLE[9:10, 2], TABLE[4:4], TABLE[1].expand(2, 100)],
    ids=["row", "column", "transposed", "scalar", "one strided element", "empty", "expanded"],
)
def test_a_view_sends_only_its_own_elements(view):
    assert len(sent({"batch": [view]})) < view.nbytes + 400
    assert torch.equal(carried(view), view)


def test_lazy_conjugates_and_negations_arrive_as_their_values():
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    assert carried(numbers.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert carried(numbers.conj().imag).tolist() == [-2, 4]


def test_tensors_and_arrays_travel_beside_the_pickle_and_arrive_writable():
    frame = pickling.dump([TABLE[:20], TABLE[20:50].numpy()], "The value")
    assert [buffer.nbytes for buffer in frame.buffers] == [8000, 12_000]
    tensor, array = pickling.load(Frame.from_bytes(frame.to_bytes()))
    tensor += 1
    array += 2
    assert torch.equal(tensor, TABLE[:20] + 1)
    assert np.array_equal(array, TABLE[20:50].numpy() + 2)


def test_a_model_keeps_its_parameters_trainable_and_tied():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    back = carried(model)
    assert back[1].weight is back[0].weight
    assert isinstance(back[0].bias, torch.nn.Parameter) and back[0].bias.requires_grad
    assert torch.equal(back(TABLE[:2, :3]), model(TABLE[:2, :3]))


def test_a_loss_arrives_without_its_graph():
    loss = carried((torch.tensor([2.0, 3.0], requires_grad=True) ** 2).sum())
    assert (loss.item(), loss.grad_fn) == (13, None)


def test_sparse_and_meta_tensors_keep_their_kind():
    sparse, meta = carried([TABLE[:2, :3].to_sparse(), torch.empty(4, 5, device="meta")])
    assert sparse.is_sparse and torch.equal(sparse.to_dense(), TABLE[:2, :3])
    assert meta.is_meta and meta.shape == (4, 5)


def test_a_closure_travels_with_what_it_holds():
    row = TABLE[2]
    assert carried(lambda column: row[column].item())(5) == 205


def test_a_value_that_cannot_be_pickled_is_named_with_the_cause():
    with pytest.raises(InvalidError, match=r"The function's result cannot be pickled, .*_thread\.lock"):
        pickling.dump({"lock": threading.Lock()}, "The function's result")


LOCK = threading.Lock()
JOURNAL = types.SimpleNamespace(handlers=[types.SimpleNamespace(lock=LOCK)])


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def method(self):
        pass


class Labelled(torch.Tensor):
    pass


class LabelledArray(np.ndarray):
    pass


def calls_that_cannot_be_sent():
    held = {"a": [1, {LOCK}]}
    cycle = []
    cycle += [cycle, Slotted(LOCK)]
    model = torch.nn.Sequential(torch.nn.ReLU())
    model[0].guard = LOCK

    def train(data=None, *more):
        pass

    def log():
        return JOURNAL

    def guarded(guard=LOCK):
        pass

    class Agent:
        guard = LOCK

    return {
        "the global 'JOURNAL' of log, in JOURNAL.handlers[0].lock": (lambda: log(), (), {}),
        "the closure variable 'held' of <lambda>, in held['a'][1]": (lambda: held, (), {}),
        "the default 'guard' of guarded": (guarded, (), {}),
        "the attribute 'guard' of the class Agent": (train, (Agent(),), {}),
        "the argument 'data', in data[1].inner": (train, (cycle,), {}),
        "the argument 'data', in data.0.guard": (train, (), {"data": model}),
        "the argument 'data'": ((), (), ".share", ("entry", train, (LOCK,), {}), {}),
        "the argument 'rows'": (functools.partial(train, rows=(row for row in "ab")), (), {}),
        "argument 2, at [0]": ((), (), "add", (1, [LOCK]), {}),
        "the callable, in self.inner": (Slotted(LOCK).method, (), {}),
    }


@pytest.mark.parametrize("holder", calls_that_cannot_be_sent())
def test_the_variable_that_holds_what_cannot_be_sent_is_named(holder):
    with pytest.raises(InvalidError, match="cannot be pickled") as caught:
        pickling.dump(calls_that_cannot_be_sent()[holder], "The call")
    assert str(caught.value).endswith(f" object. It is held by {holder}.")


@pytest.mark.parametrize(
    "make",
    [
        lambda: TABLE[1].clone(),
        lambda: TABLE[1].bfloat16(),
        lambda: TABLE[:2, :3].to_sparse(),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.nn.Parameter(TABLE[1].clone()),
        lambda: torch.nn.Buffer(TABLE[1].clone()),
        lambda: TABLE[1].clone().as_subclass(Labelled),
    ],
    ids=["plain", "bfloat16", "sparse", "meta", "parameter", "buffer", "subclass"],
)
def test_a_tensor_keeps_its_own_attributes(make):
    tensor = make()
    tensor.unit = "metres"
    back = carried(tensor)
    assert (type(back), vars(back)) == (type(tensor), vars(tensor))


def test_a_tensor_goes_without_those_attributes_that_cannot_be_pickled():
    tensor = torch.ones(2)
    tensor.unit, tensor.guard, tensor.itself = "metres", {"lock": threading.Lock()}, [tensor]
    back = carried(tensor)
    assert (sorted(vars(back)), back.unit, back.itself[0] is back) == (["itself", "unit"], "metres", True)


@pytest.mark.parametrize(("layout", "shape"), [("channels_last", (2, 3, 4, 5)), ("channels_last_3d", (2, 3, 2, 2, 5))])
def test_a_tensor_keeps_its_memory_format(layout, shape):
    tensor = TABLE.view(-1)[:120].view(shape).contiguous(memory_format=getattr(torch, layout)).requires_grad_()
    back = carried(tensor)
    assert (back.stride(), back.is_leaf, back.requires_grad) == (tensor.stride(), True, True)
    assert torch.equal(back, tensor)


def test_arrays_keep_their_class_their_mask_and_their_order():
    rows = TABLE[:2, :3].numpy()
    labelled, masked, fortran = carried([rows.view(LabelledArray), np.ma.masked_less(rows, 2), np.asfortranarray(rows)])
    assert (type(labelled), masked.count(), fortran.flags.f_contiguous) == (LabelledArray, 4, True)


@pytest.mark.parametrize(
    "module", [torch.backends, torch.backends.cudnn, torch.backends.mkldnn, torch.ops, torch.ops.aten], ids=str
)
def test_modules_of_a_librarys_own_class_go_by_name(module):
    assert carried(module) is module


def test_a_function_reads_the_environment_of_the_process_that_it_runs_in():
    assert carried(lambda: environ)() is environ
