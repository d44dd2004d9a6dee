"""A client that is interrupted in `Run.result`, once at each place, and must work after each. It prints their number.

It is a program of its own, since an interrupt may leave any lock of its process held. Its argument names a group.
"""

import signal
import sys
from contextlib import suppress

import gpumuster as gm


def interrupt_at_a_new_place(work, tried):
    """Raises where Python looks for signals: as a function begins, and after one in C. False if no place is left."""
    known, is_working = len(tried), True

    def press(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            place = frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti
            if place not in tried:
                tried.add(place)
                raise KeyboardInterrupt

    def press_again(*_):
        """httpcore, as it cleans up, may wait for the very lock that the first press has left held."""
        if is_working:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, press_again)
    signal.alarm(1)
    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(press)
            work()
        finally:
            is_working = False
            sys.setprofile(None)
    signal.alarm(0)
    return len(tried) > known


if __name__ == "__main__":
    group, tried = gm.connect().find(sys.argv[1]), set()
    first = group.submit(lambda: gm.here().rank)
    first.result()
    while interrupt_at_a_new_place((run := group.find_run(first.id)).result, tried):
        assert run.cancel() is False
        assert run.result(timeout=30) == list(range(group.world_size))
    print(len(tried))
