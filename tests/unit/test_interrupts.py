import sys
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


@pytest.mark.parametrize(("folder", "is_whole"), [("site-packages", True), ("project", False)])
def test_a_library_is_imported_to_its_end_but_the_users_module_is_not(tmp_path, monkeypatch, folder, is_whole):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "slow_to_import.py").write_text(
        "import sys, time\nsys.interrupt_now()\nfor _ in range(20): time.sleep(0.005)\n"
    )
    monkeypatch.syspath_prepend(tmp_path / folder)
    interrupts = Interrupts()

    def import_and_loop():
        import slow_to_import  # noqa: F401

        for _ in range(10_000):
            time.sleep(0.001)

    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(sys, "interrupt_now", lambda: pool.submit(interrupts.interrupt, 1), raising=False)
        assert isinstance(pool.submit(interrupts.run, 1, import_and_loop).exception(), Interrupted)
    assert bool(sys.modules.pop("slow_to_import", None)) == is_whole
