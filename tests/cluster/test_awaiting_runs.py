"""Awaiting runs, and finding them again from another client."""

import asyncio
import base64
import sys
import threading
import time

import cloudpickle
import pytest
import torch

import gpumuster as gm
from support.programs import output_of, pointing_at, script
from support.waiting import eventually


def wait_for_file(path):
    print("waiting")
    while not path.exists():
        time.sleep(0.01)
    return gm.here().rank


def threads_that_wait():
    return sum(thread.name in ("gpumuster-await", "gpumuster-survey") for thread in threading.enumerate())


def test_awaiting_gives_results_errors_and_output_while_the_loop_goes_on(group, tmp_path, capsys):
    async def release():
        while "[rank 3] waiting" not in capsys.readouterr().out:
            await asyncio.sleep(0.01)
        (tmp_path / "go").touch()

    async def main():
        run = group.submit(wait_for_file, tmp_path / "go")
        return await asyncio.gather(run, group.submit(lambda: 1 / 0), release(), return_exceptions=True), await run

    (first, error, _), again = asyncio.run(main())
    assert first == again == [0, 1, 2, 3]
    assert isinstance(error, gm.RankError)


def test_a_run_goes_on_when_the_task_that_awaits_it_is_cancelled(group, tmp_path):
    run = group.submit(wait_for_file, tmp_path / "go")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(run, 0.1))
    eventually(lambda: not threads_that_wait())
    assert run.status == "running"
    (tmp_path / "go").touch()
    assert asyncio.run(asyncio.wait_for(run, 60)) == [0, 1, 2, 3]


def test_a_timeout_holds_while_a_task_awaits_the_same_run(group, tmp_path):
    async def main():
        run = group.submit(wait_for_file, tmp_path / "go")
        task = asyncio.ensure_future(run)
        await asyncio.sleep(0)
        with pytest.raises(gm.DeadlineError, match="It goes on"):
            run.result(0.1)
        (tmp_path / "go").touch()
        return await task

    assert asyncio.run(main()) == [0, 1, 2, 3]


def test_many_awaited_runs_take_few_threads_and_hold_up_none_that_ends_out_of_turn(group, tmp_path):
    async def main():
        first, second = (group.submit(wait_for_file, tmp_path / name) for name in ("first", "second"))
        queued = [group.submit(int, number) for number in range(60)]
        last = group.submit(int)
        rest = asyncio.gather(*queued[::-1])
        early, cancelled = asyncio.ensure_future(first), asyncio.ensure_future(last)
        await asyncio.sleep(0)
        assert 0 < threads_that_wait() < 20
        last.cancel()
        with pytest.raises(gm.CancelledError):
            await cancelled
        (tmp_path / "first").touch()
        assert await early == [0, 1, 2, 3]
        second.cancel()
        return await rest

    assert asyncio.run(asyncio.wait_for(main(), 60)) == [[number] * 4 for number in reversed(range(60))]
    eventually(lambda: not threads_that_wait())


def test_the_runs_of_a_client_that_has_gone_are_found_again(cluster, group, tmp_path, capsys):
    source = f"""
        import os, time, gpumuster as gm
        def stumble():
            raise ValueError("bad batch")
        def train():
            print("training")
            while not os.path.exists({str(tmp_path / "go")!r}):
                time.sleep(0.01)
            return gm.here().rank
        group = gm.connect().find({group.name!r})
        group.run(pow, 2, 3)
        group.launch(["sh", "-c", "echo hello; exit $RANK"], wait=False)
        group.submit(stumble)
        print(group.options(ranks=[2]).submit(train).id)
        """
    id = output_of(sys.executable, script(tmp_path, source), env=pointing_at(cluster)).strip()
    going = group.find_run(id)
    eventually(lambda: going.logs() == "[rank 2] training\n")
    fetched, command, failed, last = group.runs()[-4:]
    assert [repr(last), repr(failed)] == [f"<Run {id} 'train': running>", f"<Run {failed.id} 'stumble': failed>"]
    (tmp_path / "go").touch()
    assert (going.result(), capsys.readouterr().out) == ([2], "[rank 2] training\n")
    assert (fetched.result(), command.result(), command.logs().count("hello")) == ([8] * 4, [0, 1, 2, 3], 4)
    with pytest.raises(gm.RankError, match="bad batch"):
        failed.result()
    eventually(lambda: repr(last) == f"<Run {id} 'train': succeeded>")


def test_a_large_result_can_be_fetched_once_and_its_logs_stay(group):
    id = group.options(ranks=[0]).submit(lambda: print("made") or torch.arange(1 << 16)).id
    eventually(lambda: group.find_run(id).done())
    assert int(group.find_run(id).result()[0][-1]) == (1 << 16) - 1
    again = group.find_run(id)
    assert (again.status, again.logs()) == ("succeeded", "[rank 0] made\n")
    with pytest.raises(gm.StateError, match="fetched already, and those over 64 KiB"):
        again.result()


@pytest.mark.parametrize("length", [1, 1 << 17])
def test_a_run_that_was_sent_as_json_is_found_and_is_still_there_for_its_sender(group, http, length):
    function = base64.b64encode(cloudpickle.dumps(lambda length: {"text": "x" * length})).decode()
    path = f"/v1/groups/{group.id}/runs"
    id = http.post(path, json={"function": function, "args": [length]}).json()["id"]
    assert group.find_run(id).result() == http.get(f"{path}/{id}").json()["results"] == [{"text": "x" * length}] * 4


def test_an_unknown_or_odd_id_is_refused(group):
    with pytest.raises(gm.NotFoundError, match="has no run 'r-0'"):
        group.find_run("r-0")
    for odd in ("", "..", "../logs", "a/logs", "a?after=0", "a#", "%2e", "a\n", None, 3):
        with pytest.raises(gm.InvalidError, match="cannot name a run"):
            group.find_run(odd)
