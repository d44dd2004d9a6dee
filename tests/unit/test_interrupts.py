import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpumuster_core.objects.interrupts import Interrupted, Interrupts


def test_only_the_call_that_is_named_is_stopped():
    interrupts, begun, over = Interrupts(), threading.Barrier(3), threading.Event()

    def loop():
        begun.wait()
        while not over.wait(0.001):
            pass
        return "finished"

    with ThreadPoolExecutor(2) as pool:
        first, second = (pool.submit(interrupts.run, call, loop) for call in (1, 2))
        begun.wait()
        interrupts.interrupt(1)
        try:
            assert isinstance(first.exception(10), Interrupted)
        finally:
            over.set()
    assert second.result() == "finished"


def test_an_interrupt_that_overtakes_its_call_keeps_it_from_starting():
    interrupts = Interrupts()
    interrupts.interrupt(1)
    with pytest.raises(Interrupted):
        interrupts.run(1, pytest.fail)


def test_an_interrupt_that_comes_late_does_not_hit_the_threads_next_call():
    interrupts = Interrupts()
    interrupts.run(1, list)
    interrupts.interrupt(1)
    assert interrupts.run(2, lambda: time.sleep(0.01) or "finished") == "finished"
