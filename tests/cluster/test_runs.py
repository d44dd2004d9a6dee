"""Functions and commands on the ranks of a group."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from gpumuster_core import limits
from gpumuster_core.serialization import shipping
from support.programs import output_of, pointing_at, script
from support.values import counting
from support.waiting import eventually, is_running


def add_up_ranks():
    dist.all_reduce(total := torch.tensor(dist.get_rank()))
    return int(total)


def test_results_come_by_rank_and_keywords_belong_to_the_function(group):
    def scaled(x, timeout):
        return {"value": x * timeout + gm.here().rank}

    assert [r["value"].tolist() for r in group.run(scaled, counting(2), timeout=10)] == [[r, 10 + r] for r in range(4)]


def test_here_is_refused_outside_a_rank():
    with pytest.raises(gm.StateError, match="only inside a rank"):
        gm.here()


def test_a_rank_that_raises_is_named_while_the_others_wait_for_it(group):
    table = group.put("table", counting(8))

    def stumble():
        if gm.here().rank == 1:
            raise ValueError("bad batch")
        dist.barrier()

    with pytest.raises(gm.RankError) as caught:
        group.run(stumble)
    assert (caught.value.rank, caught.value.host) == (1, group.ranks[1].host)
    assert "ValueError: bad batch" in str(caught.value)
    assert "in stumble" in str(caught.value)
    assert "Rank 0" not in str(caught.value)
    assert group.run(add_up_ranks) == [6] * 4
    assert table[:].tolist() == list(range(8))


def test_the_same_error_on_all_ranks_is_told_once(group):
    with pytest.raises(gm.RankError) as caught:
        group.run(lambda: (dist.barrier(), 1 / 0))
    assert caught.value.ranks == [0, 1, 2, 3]
    assert str(caught.value).count("Traceback") == 1


def test_a_rank_that_exits_hard_is_named_and_restart_brings_back_its_shard(group):
    table = group.put("table", counting(8))
    before = group.run(os.getpid)
    with pytest.raises(gm.RankError, match=r"Rank 1 on \S+ exited with code 7") as caught:
        group.run(lambda: os._exit(7) if gm.here().rank == 1 else add_up_ranks())
    assert (caught.value.rank, caught.value.exit_code) == (1, 7)
    assert table[:].tolist() == list(range(8))
    with pytest.raises(gm.RankError, match="Restart it"):
        group.barrier()
    group.restart()
    assert [pid == old for pid, old in zip(group.run(os.getpid), before, strict=True)] == [True, False, True, True]
    assert group.run(lambda: (table.local.tolist(), add_up_ranks()))[1] == ([2, 3], 6)


def test_a_function_may_destroy_the_process_group_or_call_exit(group):
    group.run(dist.destroy_process_group)
    with pytest.raises(gm.RankError, match="SystemExit: 3"):
        group.run(lambda: (dist.barrier(), sys.exit(3)))
    assert group.run(add_up_ranks) == [6] * 4


def test_code_may_install_a_signal_handler(group):
    assert group.run(lambda: signal.signal(signal.SIGUSR1, signal.signal(signal.SIGUSR1, print)) is print) == [True] * 4


def test_a_timeout_shows_where_the_ranks_were_and_frees_them(group):
    def dawdle():
        if gm.here().rank == 2:
            time.sleep(600)
        dist.barrier()

    with pytest.raises(gm.DeadlineError, match=r"(?s)after 2 s.*Ranks 0, 1, 3:.*barrier.*Rank 2:.*sleep"):
        group.options(timeout=2).run(dawdle)
    assert group.run(add_up_ranks) == [6] * 4


def test_a_run_that_is_cancelled_while_it_imports_a_library_leaves_that_whole(group, tmp_path):
    script(tmp_path, "import time; print('importing'); time.sleep(1.5)", "site-packages/slow_to_import.py")

    def use():
        sys.path.append(str(tmp_path / "site-packages"))
        __import__("slow_to_import")
        time.sleep(600)

    run = group.submit(use)
    eventually(lambda: run.logs().count("importing") == 4)
    assert run.cancel()
    assert group.run(lambda: bool(sys.modules.pop("slow_to_import", None))) == [True] * 4


def test_ranks_that_are_cancelled_in_the_middle_of_large_collectives_are_kept(group):
    """gloo never frees a thread whose tensor is cut off, and its rank would have to be replaced."""

    def add_up_for_ever():
        part = torch.zeros(4 << 20)
        dist.all_reduce(part)
        print("begun")
        while True:
            dist.all_reduce(part)

    before = group.run(os.getpid)
    for _ in range(3):
        run = group.submit(add_up_for_ever)
        eventually(lambda run=run: run.logs().count("begun") == 4)
        assert run.cancel()
        assert group.run(os.getpid) == before


def test_a_cancel_waits_for_the_traffic_of_all_ranks_and_lets_no_collective_begin_meanwhile(group):
    """Ranks 2 and 3 have no traffic of their own. Their last collective must not meet the one that others wait in."""

    def broadcasts_of_half_a_second(pair):
        part, began = torch.zeros(4 << 20), time.monotonic()
        for _ in range(5):
            dist.broadcast(part, 0, pair)
        count = torch.tensor(min(400, int(2.5 / (time.monotonic() - began))))
        dist.broadcast(count, 0, pair)
        return [dist.broadcast(part, 0, pair, async_op=True) for _ in range(count)]

    def work():
        pair, sys.works, sys.refused = dist.new_group([0, 1]), [], False
        try:
            if dist.get_rank() < 2:
                sys.works = broadcasts_of_half_a_second(pair)
                dist.all_reduce(torch.ones(1), async_op=True)
            print("begun")
            time.sleep(600)
        finally:
            try:
                dist.all_reduce(torch.ones(1))
            except RuntimeError:
                sys.refused = True

    run = group.submit(work)
    eventually(lambda: run.logs().count("begun") == 4)
    assert run.cancel()
    eventually(lambda: all(group.run(lambda: all(work.is_completed() for work in sys.works))))
    assert group.run(lambda: (vars(sys).pop("works").clear(), vars(sys).pop("refused"))) == [(None, True)] * 4


def test_runs_queue_in_order_and_can_be_cancelled(group):
    first = group.submit(lambda: (print("waiting"), time.sleep(600)))
    second, third = group.submit(print, "never"), group.submit(add_up_ranks)
    eventually(lambda: first.logs().count("waiting") == 4)
    assert (first.status, second.status) == ("running", "queued")
    with pytest.raises(gm.DeadlineError, match="It goes on"):
        first.result(0.1)
    assert second.cancel()
    assert first.cancel()
    with pytest.raises(gm.CancelledError):
        first.result()
    assert third.result() == third.result() == [6] * 4
    assert not third.cancel()
    assert "never" not in group.logs()


def test_concurrent_callers_reach_all_ranks_in_one_order(group):
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: group.all_reduce([counting(n)] * 4)}))
        for n in range(1, 9)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {n: result.tolist() for n, result in results.items()} == {n: list(range(0, 4 * n, 4)) for n in range(1, 9)}


def test_output_reaches_the_client_with_its_rank_in_front(group, capsys):
    group.run(lambda: (print("to out", gm.here().rank), os.write(2, b"no newline \xff")))
    printed = capsys.readouterr()
    assert sorted(printed.out.splitlines()) == [f"[rank {rank}] to out {rank}" for rank in range(4)]
    assert sorted(printed.err.splitlines()) == [f"[rank {rank}] no newline \ufffd" for rank in range(4)]


def test_only_the_last_lines_are_kept(group):
    group.options(quiet=True).run(lambda: gm.here().rank or print(*range(30_000), sep="\n"))
    lines = group.logs().splitlines()
    assert (len(lines), lines[-1]) == (limits.LOG_LINES, "[rank 0] 29999")


def test_env_and_working_dir_last_for_one_run(group, tmp_path):
    (tmp_path / "data.txt").write_text("rows")

    def look():
        return os.environ.get("MODE"), os.path.exists("data.txt")  # noqa: PTH110

    assert group.options(env={"MODE": "a b;$c"}, working_dir=tmp_path).run(look) == [("a b;$c", True)] * 4
    assert group.run(look) == [(None, False)] * 4


def test_what_cannot_be_pickled_is_named(group):
    with pytest.raises(gm.InvalidError, match="cannot be pickled.*lock"):  # noqa: RUF043
        group.run(print, threading.Lock())
    with pytest.raises(gm.RankError, match="result cannot be pickled"):
        group.run(lambda: threading.Lock())
    assert group.run(add_up_ranks) == [6] * 4


def test_another_python_version_cannot_send_functions_but_can_do_the_rest(group, monkeypatch):
    ours = shipping.PYTHON
    monkeypatch.setattr(shipping, "PYTHON", "3.99")
    with pytest.raises(gm.VersionError, match=f"Python 3.99 .* Python {ours}"):
        group.run(print)
    assert group.put("table", counting(8))[[7]].tolist() == [7]
    assert group.launch(["true"]) == [0] * 4


def test_the_users_own_modules_reach_nodes_that_lack_them(cluster, group, tmp_path):
    """The files are gone by the time that the ranks get to the runs."""
    home = tmp_path / "home"
    script(home, "from tools.deep import FACTOR\ndef scale(x): return FACTOR * x", "helper.py")
    script(home, "FACTOR = 7", "tools/deep.py")
    script(home, "import helper, os; print('scaled', helper.scale(int(os.environ['RANK'])))", "train.py")
    main = script(
        home,
        """
        import os, shutil, time, gpumuster as gm
        def work():
            import helper
            return helper.scale(gm.here().rank)
        group = gm.connect().find("shared")
        blocker = group.submit(time.sleep, 600)
        runs = group.submit(work), group.launch(["python", "train.py"], wait=False)
        shutil.rmtree(os.getcwd())
        blocker.cancel()
        print(*(run.result() for run in runs))
        """,
    )
    printed = output_of(sys.executable, main, cwd=home, env=pointing_at(cluster))
    assert "[0, 7, 14, 21] [0, 0, 0, 0]" in printed
    assert "[rank 3] scaled 21" in printed


def test_launch_returns_each_ranks_exit_code(group):
    assert group.launch(["sh", "-c", "exit $RANK"]) == [0, 1, 2, 3]
    assert group.launch(["no-such-program"]) == [127] * 4
    with pytest.raises(gm.InvalidError, match="as a list"):
        group.launch("python train.py")


def test_when_one_command_fails_the_others_are_ended(group):
    assert group.launch(["sh", "-c", '[ "$RANK" = 2 ] && exit 5; exec sleep 600']) == [-15, -15, 5, -15]
    assert group.run(add_up_ranks) == [6] * 4


def test_release_ends_the_ranks_and_all_that_they_started(cluster):
    def leave_processes_behind():
        daemon = subprocess.check_output("setsid env -i sleep 600 > /dev/null & echo $!", shell=True)
        return os.getpid(), subprocess.Popen(["sleep", "600"]).pid, int(daemon)

    group = cluster.group(gpus=[0])
    (pids,) = group.run(leave_processes_behind)
    run = group.submit(time.sleep, 600)
    assert all(map(is_running, pids))
    group.close()
    assert not any(map(is_running, pids))
    assert cluster.topology().gpus[0].free == 1
    with pytest.raises(gm.NotFoundError, match="released"):
        run.result()
