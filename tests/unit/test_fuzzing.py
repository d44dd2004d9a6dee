from hypothesis import given, settings
from hypothesis import strategies as st

from gpumuster_core.wire.frames import Frame
from support.fuzzing import feed

STARTS = [b"", b"gpumstr5" + bytes(16) + b"+", b"g".ljust(32, b"\0"), Frame.of_json([1], [b"ab"]).to_bytes()[:-4]]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.sampled_from(STARTS), st.binary(max_size=8) | st.binary(min_size=48, max_size=200))
def test_no_bytes_upset_the_parser_or_pass_the_handshake(start, rest):
    feed(start + rest)
