from gpumuster_core.diagnostics.diagnosis import StackDump, diagnose


def test_equal_stacks_are_shown_once_below_who_waits_for_whom():
    seen = [StackDump(0, "  a\n", "barrier", 2), StackDump(1, "  b\n", None, 1), StackDump(2, "  a\n", "barrier", 2)]
    assert str(diagnose([*seen, StackDump(3, "", None, 1)])) == (
        "Ranks 0, 2 are waiting in barrier. Ranks 1, 3 have not reached it.\n\n"
        "Ranks 0, 2:\n  a\n\nRank 1:\n  b\n\nRank 3:\n  idle"
    )


def test_the_count_tells_where_no_stack_shows_a_collective():
    found = diagnose([StackDump(0, "  backward", None, 8), StackDump(1, "  load", None, 7)])
    assert (found.waiting, found.missing) == ((0,), (1,))


def test_ranks_in_different_collectives_are_told_apart():
    found = diagnose([StackDump(0, "", "barrier", 3), StackDump(1, "", "broadcast", 3)])
    assert found.report.startswith("Rank 0 is waiting in barrier. Rank 1 is waiting in broadcast.\n")


def test_busy_ranks_are_not_blamed_when_nobody_waits():
    found = diagnose([StackDump(0, "  train", None, 3), StackDump(1, "  train", None, 3)])
    assert (found.waiting, found.missing, found.report) == ((), (), "Ranks 0, 1:\n  train")


def test_idle_ranks_wait_for_nobody_whatever_their_counts():
    assert diagnose([StackDump(0, "", None, 2), StackDump(1, "", None, 1)]).report == "Ranks 0, 1:\n  idle"


def test_a_stack_counts_for_more_than_a_count():
    found = diagnose(
        [StackDump(0, "  a", "barrier", None), StackDump(1, "  a", "barrier", 1), StackDump(2, "  b", None, 9)]
    )
    assert (found.waiting, found.missing) == ((0, 1), (2,))


def test_only_ranks_with_nccl_collectives_of_two_owners_are_warned_of_a_deadlock():
    both = ("the run", "spawn 'agents'")
    report = diagnose([StackDump(0, "", queued=both), StackDump(1, "", queued=both[:1])]).report
    assert report.startswith("Rank 0 has NCCL collectives of the run and spawn 'agents' on the GPU at once.")
    assert "Rank 1" not in report


def test_ranks_at_breakpoints_are_named_with_their_places_and_the_command():
    held = {"breakpoints": ("step (train.py:7)",), "debug_command": "gpumuster debug g"}
    found = diagnose([StackDump(0, "  a", "barrier"), StackDump(1, "  b", **held), StackDump(2, "  b", **held)])
    assert found.at_breakpoint == (1, 2)
    assert found.report.startswith(
        "Rank 0 is waiting in barrier. Ranks 1, 2 have not reached it. "
        'Ranks 1, 2 are at a breakpoint in step (train.py:7). Attach with "gpumuster debug g".\n'
    )
