"""`async def` functions on the ranks."""

import asyncio
import os
import sys
import threading
import time

import pytest

import gpumuster as gm
from support.recovery import add_up_ranks
from support.waiting import eventually


async def double(number):
    await asyncio.sleep(0)
    return 2 * number


def test_an_async_function_runs_on_the_main_thread_with_the_runs_options(group):
    async def look(step):
        child = await asyncio.create_subprocess_exec("sh", "-c", "exit $CODE")
        return await double(step), await child.wait(), add_up_ranks(), threading.current_thread().name

    assert group.options(env={"CODE": 7}).run(look, 4) == [(8, 7, 10, "MainThread")] * 4
    assert group.submit(lambda: double(gm.here().rank)).result() == [0, 2, 4, 6]


def test_what_one_run_makes_works_in_a_later_one_whatever_comes_between(group):
    async def start():
        async def serve(questions):
            while True:
                number, answer = await questions.get()
                answer.set_result(2 * number)

        asyncio.questions = asyncio.Queue()
        asyncio.server = asyncio.create_task(serve(asyncio.questions))
        await asyncio.sleep(0)

    async def ask():
        answer = asyncio.get_running_loop().create_future()
        await asyncio.questions.put((21, answer))
        await answer
        vars(asyncio).pop("server").cancel()
        del asyncio.questions
        return answer.result()

    async def wait_for_ever():
        await asyncio.Event().wait()

    group.run(start)
    assert group.run(lambda: asyncio.run(double(1))) == [2] * 4
    with pytest.raises(gm.DeadlineError, match=r"(?s)is awaiting:.*in wait_for_ever"):
        group.options(timeout=0.5).run(wait_for_ever)
    assert group.options(timeout=60).run(ask) == [42] * 4


@pytest.mark.parametrize("blocking", [None, "function", "task"])
def test_cancelling_lets_the_function_and_its_tasks_clean_up(group, tmp_path, blocking):
    async def linger(who):
        try:
            await asyncio.sleep(0.01)
            print(who, "waits")
            if who == blocking:
                await asyncio.sleep(0.01)
                print("blocked")
                time.sleep(600)
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0.01)
            (tmp_path / who).touch()

    async def work():
        task = asyncio.create_task(linger("task"))
        await linger("function")
        await task

    async def look():
        return os.getpid(), len(asyncio.all_tasks())

    one = group.options(ranks=[2], quiet=True)
    before, run = one.run(look), one.submit(work)
    eventually(lambda: len(run.logs().splitlines()) == 2 + bool(blocking))
    assert run.cancel()
    assert one.run(look) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["function", "task"]


def test_an_error_shows_only_the_users_frames_and_leaves_no_task_behind(group):
    async def stumble():
        await asyncio.gather(asyncio.sleep(600), double(None))

    async def leave():
        sys.exit(3)

    async def count_tasks():
        return len(asyncio.all_tasks())

    with pytest.raises(gm.RankError, match=r"last\):\n.*in stumble\n(.|\n)*in double\n"):
        group.run(stumble)
    with pytest.raises(gm.RankError, match="SystemExit: 3"):
        group.run(leave)
    assert group.run(count_tasks) == [1] * 4
