"""What a call and its reply look like."""

import enum
import struct
import traceback
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, ClassMethodDescriptorType, FunctionType, MethodDescriptorType, NoneType
from typing import Any, NamedTuple

import numpy as np

from gpumuster_core.errors import RankError
from gpumuster_core.serialization import pickling
from gpumuster_core.wire.frames import Frame, Kind
from gpumuster_core.wire.messages import Request


class Epoch(NamedTuple):
    """One life of a spawn's process group. They are numbered from 1, and each has a store with its own port."""

    number: int
    port: int


_GRANT = struct.Struct("<QII?")


class Grant(NamedTuple):
    """Rank 0's answer to a caller that now has the lease. It is `uncontested` if no other has been seen lately."""

    lease: int
    epoch: Epoch
    uncontested: bool

    def to_frame(self) -> Frame:
        return Frame(Kind.LEASE, _GRANT.pack(self.lease, *self.epoch, self.uncontested))

    @classmethod
    def from_frame(cls, frame: Frame) -> "Grant":
        if frame.kind != Kind.LEASE:
            frame.json()  # It raises rank 0's error.
        lease, number, port, uncontested = _GRANT.unpack(frame.body)
        return cls(lease, Epoch(number, port), uncontested)


_NO_EPOCH = Epoch(0, 0)
_FIXED = struct.Struct("<IQIIHH")  # flags, lease, epoch, number of causes, number of ranks that are present
_HEADER = struct.Struct("<Q" + _FIXED.format[1:])

CALL_START = struct.Struct(f"<Q{_FIXED.size}s")
"""The body of a call begins with its id, and the part of its header that seldom changes from call to call."""


@dataclass(slots=True)
class CallHeader:
    """What comes between a call's id and its `Message`. Calls share one, so it must not be changed.

    Attributes:
        lease: For a call to all ranks, the number of its caller's sequencer lease, or 0 if it asks rank 0 for one.
        epoch: The one in which that call runs.
        causes: The ids of the calls that led to it, and the generations of the spawns that it or they call as a whole.
        present: The ranks that do the work, if those are only some of a spawn's.
        counts: How many causes and ranks are still to be read by `with_numbers`.
        end: Where the message begins.
    """

    is_marshalled: bool
    is_packed: bool
    as_json: bool
    is_to_all: bool
    creates: bool
    wants_output: bool
    lease: int
    epoch: Epoch
    causes: tuple[int, ...]
    present: tuple[int, ...] = ()
    counts: tuple[int, int] | None = None
    end: int = CALL_START.size

    def with_numbers(self, body: memoryview) -> "CallHeader":
        assert self.counts
        numbers = struct.unpack_from(f"<{sum(self.counts)}Q", body, self.end)
        causes, present = numbers[: self.counts[0]] + self.causes, numbers[self.counts[0] :]
        flags = self.is_marshalled, self.is_packed, self.as_json, self.is_to_all, self.creates, self.wants_output
        return CallHeader(*flags, self.lease, self.epoch, causes, present, None, self.end + 8 * len(numbers))


@lru_cache
def fixed_header(fixed: bytes, generation: int) -> CallHeader:
    flags, lease, epoch_number, epoch_port, cause_count, rank_count = _FIXED.unpack(fixed)
    return CallHeader(
        is_marshalled=bool(flags & MARSHALLED),
        is_packed=bool(flags & PACKED),
        as_json=bool(flags & AS_JSON),
        is_to_all=bool(flags & TO_ALL),
        creates=bool(flags & CREATE),
        wants_output=bool(flags & WITH_OUTPUT),
        lease=lease,
        epoch=Epoch(epoch_number, epoch_port),
        causes=(generation,) if flags & TO_ALL else (),
        counts=(cause_count, rank_count) if cause_count or rank_count else None,
    )


def pack_header(
    flags: int, causes: tuple[int, ...], present: tuple[int, ...], call_id: int, grant: Grant | None = None
) -> bytes:
    """The bytes of a call's id and its `CallHeader`."""
    lease, (number, port) = (grant.lease, grant.epoch) if grant else (0, _NO_EPOCH)
    fixed = _HEADER.pack(call_id, flags, lease, number, port, len(causes), len(present))
    return fixed + struct.pack(f"<{len(causes) + len(present)}Q", *causes, *present) if causes or present else fixed


@dataclass(frozen=True)
class InterruptCall(Request[None]):
    """Raise in the method that serves this call, or keep it from beginning."""

    call_id: int


@dataclass(frozen=True)
class Discard(Request[None]):
    """Free a rank's instance of an object. Calls that have begun are finished."""

    is_long = True
    generation: int


Message = tuple[tuple[str, ...], str, tuple[Any, ...], dict[str, Any]]
"""The attributes that lead to the target, the method, and its arguments.

Methods whose names start with a dot stand for Python's operations, such as `.len`.
"""

PACKED = 1  # The pickle comes with the user's modules that it needs.
AS_JSON = 2  # The caller is the service, which unpickles nothing.
TO_ALL = 4
CREATE = 8
WITH_OUTPUT = 16  # The caller wants what the method prints.
MARSHALLED = 32  # The message has only `ATOMS` for arguments. `marshal` starts faster than any pickler.

MARSHAL_VERSION = 4  # Every supported Python reads it.

ATOMS = frozenset({NoneType, bool, int, float, str, bytes})
"""Values that need none of our pickler, which is slow to start. Such arguments are marshalled, and results pickled."""

_METHODS = (
    FunctionType,
    staticmethod,
    classmethod,
    BuiltinFunctionType,
    MethodDescriptorType,
    ClassMethodDescriptorType,
)

_DATA = (
    *(NoneType, Number, str, bytes, bytearray, enum.Enum, type, BaseException, PurePath, np.dtype),
    *(tuple, list, dict, set, frozenset, deque, range, slice),
)


class RemoteTraceback(Exception):
    """The cause of an exception that came from another process. It shows where that was raised."""


def method_names(target: object) -> tuple[str, ...]:
    """A proxy hands these out without asking, and asks for any other name."""
    members = {name: member for kind in reversed(type(target).__mro__) for name, member in vars(kind).items()}
    return tuple(name for name, member in members.items() if isinstance(member, _METHODS) and name[:2] != "__")


def is_data(value: object) -> bool:
    """An attribute that is data is copied to the caller. Any other stays, and the caller gets a proxy."""
    kind = type(value)
    return (
        isinstance(value, _DATA)
        or hasattr(kind, "__array_interface__")
        or any(parent.__name__ in ("Tensor", "TensorCollection", "TensorDictBase") for parent in kind.__mro__)
        or kind.__module__ in ("torch", "datetime", "uuid", "argparse")  # Devices and dtypes, for one.
        or getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    )


def is_lost_peer(failure: str) -> bool:
    """Whether a rank failed only because another one had."""
    return any(sign in failure for sign in ("gloo/transport", "DistNetworkError", "DistBackendError", "lost a peer"))


def raised(error: BaseException, rank: int, host: str, *, as_json: bool) -> Frame:
    """An exception as a reply. Beside the pickle goes the text, for a caller that cannot unpickle it."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(("gpumuster_core", "gpumuster_workers")):
        entry = entry.tb_next
    trace = "".join(traceback.format_exception(type(error), error, entry)).rstrip()
    about = {"rank": rank, "host": host, "headline": f"{type(error).__name__}: {_text(error):.2000}", "trace": trace}
    pickled = None if as_json or not isinstance(error, Exception) else _pickled(error)
    return Frame.of_json(about, [pickled] if pickled else [])._replace(kind=Kind.RAISED)


def exception_of(reply: Frame) -> Exception:
    about = reply._replace(kind=Kind.JSON).json()
    where = f"Rank {about['rank']} on {about['host']}"
    try:
        error: Exception = pickling.load(Frame.from_bytes(reply.buffers[0]))
    except Exception:  # There is no pickle, or this process lacks its class.
        return RankError(f"{where} raised {about['headline']}\n\n{about['trace']}", about["rank"], about["host"])
    error.__cause__ = RemoteTraceback(f"{where}:\n{about['trace']}")
    return error


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text cannot be shown)"


def _pickled(error: Exception) -> bytes | None:
    """A class that cannot be made again from its `args`, or comes out changed, is rebuilt without `__init__`."""
    fields = {name: value for name, value in vars(error).items() if pickling.can_pickle(value)}
    args = tuple(arg if pickling.can_pickle(arg) else repr(arg) for arg in error.args)
    for form in (error, _Rebuilt(type(error), args, fields)):
        try:
            data = pickling.dump(form, "").to_bytes()
            copy = pickling.load(Frame.from_bytes(data))
        except Exception:
            continue
        if form is not error or (type(copy) is type(error) and _text(copy) == _text(error)):
            return data
    return None


class _Rebuilt:
    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[Exception], args: tuple[Any, ...], fields: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error
