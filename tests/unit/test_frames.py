import io
import struct
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumuster_core import limits
from gpumuster_core.errors import Error, InvalidError, LimitError
from gpumuster_core.wire.frames import HEAD, Connection, Frame, Kind
from unit.made_up import repeatable

# On both sides of where buffers become arrays, and of where pieces are no longer joined.
sizes = st.sampled_from([0, 1, 7, 4095, 4096, 32767, 32768, 70_001])
contents = st.builds(lambda size, seed: np.random.default_rng(seed).bytes(size), sizes, st.integers(0, 999))
frames = st.builds(Frame, st.sampled_from(Kind), contents, st.lists(contents, max_size=4), st.integers(0, 2**64 - 1))


class Trickle:
    """A stream that hands over at most `step` bytes at a time."""

    def __init__(self, data, step=1 << 30):
        self.file, self.step = io.BytesIO(data), step

    def recv_into(self, buffer):
        return self.file.readinto(memoryview(buffer)[: self.step])


def plain(frame):
    return frame.kind, bytes(frame.body), [bytes(buffer) for buffer in frame.buffers], frame.key


def announcing(body, *buffers):
    return HEAD.pack(Kind.PICKLE, len(buffers), 0, body) + struct.pack(f"<{len(buffers)}Q", *buffers)


@contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@repeatable
@given(frames)
def test_a_frame_comes_back_from_its_bytes(frame):
    assert plain(Frame.from_bytes(frame.to_bytes())) == plain(frame)


@repeatable
@given(st.lists(frames, min_size=1, max_size=3), st.sampled_from([23, 1000, 1 << 20]))
def test_frames_come_back_in_order_however_the_stream_is_cut(sent, step):
    connection = Connection(Trickle(b"".join(frame.to_bytes() for frame in sent), step))
    assert [plain(frame) for frame in [connection.receive() for _ in sent]] == list(map(plain, sent))
    with pytest.raises(ConnectionError):
        connection.receive()


@pytest.mark.parametrize("rows", [0, 3, 5000])
def test_arrays_travel_as_their_bytes_and_arrive_writable_and_aligned(rows):
    body, buffer = np.arange(rows, dtype=np.int64), np.arange(rows * 3, dtype=np.complex128).reshape(rows, 3)
    frame = Frame.from_bytes(Frame(Kind.WRITE, body, [b"odd", buffer]).to_bytes())
    arrived = np.frombuffer(frame.buffers[1], np.complex128)
    assert (bytes(frame.body), arrived.tobytes()) == (body.tobytes(), buffer.tobytes())
    assert arrived.flags.writeable and arrived.flags.aligned


def test_a_small_frame_is_one_piece_and_a_large_buffer_is_not_copied():
    large = bytes(1 << 20)
    assert len(Frame(Kind.PICKLE, b"body", [b"a", b"b"]).pieces()) == 1
    assert Frame(Kind.PICKLE, b"body", [b"a", large, b"b"]).pieces()[1] is large


@pytest.mark.parametrize("parse", [Frame.from_bytes, lambda data: Connection(Trickle(data)).receive()])
@pytest.mark.parametrize(
    "data",
    [
        announcing(limits.FRAME_BYTES + 1),
        announcing(2**64 - 1),
        announcing(1 << 30, limits.FRAME_BYTES),
        announcing(0, 2**63, 2**63),
        HEAD.pack(Kind.PICKLE, limits.FRAME_BUFFERS + 1, 0, 0),
    ],
    ids=["body", "largest body", "body and buffer", "sum that wraps", "buffers"],
)
def test_a_size_over_the_limit_is_refused_without_allocating(parse, data):
    with allocating_little(), pytest.raises(LimitError, match="over the limit"):
        parse(data)


@pytest.mark.parametrize(
    "data",
    [announcing(1 << 30), announcing(0, 1 << 30), HEAD.pack(1, 1 << 20, 0, 0)],
    ids=["body", "buffer", "buffers"],
)
def test_bytes_that_announce_more_than_they_hold_are_refused_without_allocating(data):
    with allocating_little(), pytest.raises(InvalidError, match="cut short"):
        Frame.from_bytes(data)


def test_a_frame_that_the_machine_has_no_memory_for_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "FRAME_BYTES", 1 << 62)
    with pytest.raises(LimitError, match="no memory"):
        Connection(Trickle(announcing(1 << 61))).receive()


@pytest.mark.parametrize("frame", [Frame(Kind.PICKLE, bytes(40_001)), Frame(Kind.PICKLE, b"x", [bytes(40_000)])])
def test_a_frame_over_the_limit_is_not_sent(monkeypatch, frame):
    monkeypatch.setattr(limits, "FRAME_BYTES", 40_000)
    with pytest.raises(LimitError):
        frame.pieces()


def test_every_shorter_or_longer_form_of_a_frame_is_refused():
    data = Frame(Kind.PICKLE, b"body", [b"first", b"second"]).to_bytes()
    for wrong in [*(data[:length] for length in range(len(data))), data + b"x"]:
        with pytest.raises(InvalidError):
            Frame.from_bytes(wrong)


@repeatable
@given(
    head=st.tuples(st.integers(0, 9), st.integers(0, 3) | st.integers(0, 2**32 - 1), st.integers(0, 9)),
    lengths=st.lists(st.integers(0, 4) | st.integers(0, 2**64 - 1), min_size=1, max_size=4),
    rest=st.binary(max_size=12),
)
def test_any_bytes_give_an_error_of_ours_or_the_frame_that_they_encode(head, lengths, rest):
    data = HEAD.pack(*head, lengths[0]) + struct.pack(f"<{len(lengths) - 1}Q", *lengths[1:]) + rest
    with allocating_little(), suppress(InvalidError, LimitError):
        assert Frame.from_bytes(data).to_bytes() == data


@repeatable
@given(st.binary(max_size=30) | st.sampled_from([b"[" * 100_000, b"[]", b'{"type": [], "detail": {}}', b"9" * 5000]))
def test_an_error_frame_raises_an_error_of_ours_whatever_it_holds(body):
    with pytest.raises(Error):
        Frame(Kind.ERROR, body).json()


def test_only_a_json_frame_is_read_as_json():
    assert Frame.from_bytes(Frame.of_json({"rows": [3, "é"]}).to_bytes()).json() == {"rows": [3, "é"]}
    with pytest.raises(InvalidError, match="kind 2"):
        Frame(Kind.PICKLE, b"[]").json()
