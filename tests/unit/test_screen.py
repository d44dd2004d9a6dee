"""What real progress bars leave in the log, and what is live meanwhile."""

import re

import pytest
from tqdm import tqdm

from gpumuster_core.system.screen import HOLD_SECONDS, Screen


class File:
    """Time passes only in `later`. Lines are taken after every write, as a node may."""

    encoding = "utf-8"

    def __init__(self):
        self.screen, self.now, self.log = Screen(), 0, []

    def write(self, text):
        self.screen.write(text.encode(), self.now)
        self.log += self.screen.take(self.now)

    def flush(self):
        pass

    def bar(self, name, total, **options):
        return tqdm(desc=name, total=total, file=self, mininterval=0, miniters=1, **options)

    def later(self):
        """The live rows."""
        self.now += HOLD_SECONDS
        self.write("")
        return list(map(brief, self.screen.live.splitlines()))

    def end(self):
        return list(map(brief, self.log + self.screen.take(self.now, flush=True)))


def brief(line):
    return re.sub(r": +\d+%\|.*\| (\d+/\d+) \[[^\]]*\]", r" \1", line)


@pytest.fixture
def file():
    return File()


@pytest.mark.parametrize("position", [0, 2])
def test_a_bar_is_live_and_leaves_only_its_last_state(file, position):
    with file.bar("steps", 5, position=position) as bar:
        for step in range(1, 4):
            bar.update()
            assert (file.later(), file.log) == ([f"steps {step}/5"], [])
    assert file.end() == ["steps 3/5"]


@pytest.mark.parametrize("leave", [False, True])
def test_nested_bars_are_live_together(file, leave):
    with file.bar("epochs", 2) as outer:
        for epoch in range(2):
            with file.bar(f"batches{epoch}", 3, leave=leave) as inner:
                for step in range(1, 4):
                    inner.update()
                    assert file.later() == [f"epochs {epoch}/2", f"batches{epoch} {step}/3"]
            outer.update()
    assert file.end() == ["batches0 3/3", "batches1 3/3"] * leave + ["epochs 2/2"]


def test_a_full_bar_is_finished_at_once(file):
    with file.bar("steps", 1) as bar:
        bar.update()
    assert list(map(brief, file.log)) == ["steps 1/1"]


@pytest.mark.parametrize("say", [print, tqdm.write])
def test_lines_that_are_printed_among_bars_stay_whole(file, say):
    with file.bar("epochs", 2) as outer, file.bar("batches", 3, leave=False) as inner:
        for step in range(1, 4):
            say(f"loss [{step}]", file=file)
            inner.update()
            outer.refresh()
            assert file.later() == ["epochs 0/2", f"batches {step}/3"]
    assert file.end() == ["loss [1]", "loss [2]", "loss [3]", "epochs 0/2"]


def test_bars_that_were_never_closed_are_kept_as_they_stood(file):
    with file.bar("epochs", 2), file.bar("batches", 3) as inner:
        inner.update()
        assert file.end() == ["epochs 0/2", "batches 1/3"]


def test_codes_may_arrive_byte_by_byte_and_live_lines_have_none():
    screen = Screen()
    for byte in "\router\n\r\x1b[31minner é\x1b[0m\x1b[1A\r\x1b[2Kouter 2".encode():
        screen.write(bytes([byte]), 0)
    assert (screen.take(1), screen.live) == ([], "outer 2\ninner é")


def test_empty_lines_are_kept_however_many_there_are(file):
    file.write("\n" * 100)
    file.later()
    assert file.log == [""] * 100
