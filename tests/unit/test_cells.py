"""What a `%%ranks` cell needs from its notebook, and how the ranks' lines are merged."""

import math

import pytest

from gpumuster._notebook.compiling import compile_cell
from gpumuster._notebook.merging import Merger, MergingPrinter, label, merged_values
from gpumuster_core.models import LogLine
from support.waiting import eventually


@pytest.mark.parametrize(
    ("source", "reads", "may_read"),
    [
        ("a = 1\na + b", "b", ""),
        ("a += 1", "a", ""),
        ("import a\ndef f(): return a, b\nclass C(d):\n e = g\n h = e", "b d g", ""),
        ("if a:\n b = 1\nb", "a", "b"),
        ("if a:\n b = 1\nelse:\n b", "a", "b"),
        ("with a as b:\n pass\nb", "a", ""),
        ("[a for a in b if c]", "b c", ""),
        ("await a", "a", ""),
        ("# nothing", "", ""),
    ],
)
def test_the_names_that_a_cell_reads_before_it_binds_them(source, reads, may_read):
    compiled = compile_cell(source)
    assert compiled.reads == set(reads.split())
    assert compiled.may_read == set(may_read.split())


@pytest.mark.parametrize(
    ("ranks", "words"), [([1], "rank 1"), ([3, 0, 1, 2], "ranks 0-3"), ([0, 2, 3, 7], "ranks 0,2-3,7")]
)
def test_ranks_are_labelled_in_spans(ranks, words):
    assert label(ranks) == words


def test_equal_values_are_shown_once_and_none_not_at_all():
    assert merged_values({0: "1", 1: None, 2: "a\nb", 3: "1"}) == "[ranks 0,3] 1\n[rank 2]\na\nb"


def taken(merger, older_than):
    return [(line.rank, line.text) for line in merger.take(older_than)]


def test_a_line_waits_until_all_have_said_it_or_its_time_is_up():
    merger = Merger(2)
    merger.add(LogLine(1, 0, "stdout", "hello"), now=1)
    assert taken(merger, older_than=0) == []
    merger.add(LogLine(2, 1, "stdout", "hello"), now=2)
    merger.add(LogLine(3, 1, "stdout", "alone"), now=2)
    assert taken(merger, older_than=0) == [("ranks 0-1", "hello")]
    assert taken(merger, older_than=3) == [("rank 1", "alone")]


def test_lines_merge_around_those_of_one_rank_and_each_rank_keeps_its_order():
    merger = Merger(2)
    for now, (rank, text) in enumerate([(1, "done"), (1, "done"), (0, "loss"), (0, "done"), (0, "done"), (0, "done")]):
        merger.add(LogLine(now, rank, "stdout", text), now)
    assert taken(merger, math.inf) == [("rank 0", "loss"), *[("ranks 0-1", "done")] * 2, ("rank 0", "done")]


def test_a_line_of_one_rank_is_shown_although_nothing_follows_it(capsys):
    printer = MergingPrinter(2)
    printer.show([LogLine(1, 0, "stdout", "alone")])
    eventually(lambda: capsys.readouterr().out == "[rank 0] alone\n")
    printer.close()
