"""An object's own thread, and the sockets that it reads, on the compiled path and on the Python one."""

import asyncio
import concurrent.futures
import os
import random
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpumuster as gm
from gpumuster_core.link.connection import PeerConnection
from gpumuster_core.objects import borrowing
from gpumuster_core.serialization.shipping import Unpacker
from gpumuster_core.wire.frames import HEAD, Kind
from support.objects import rank_in_this_process
from support.peers import descriptors_of, node_servers
from support.waiting import eventually

# The objects are in this process, and these classes go by name. So a test can reach into a method through these.
entered, released = threading.Event(), threading.Event()
seen = []


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    interval = sys.getswitchinterval()
    with node_servers(1, silence=30) as (link, _), rank_in_this_process(link, tmp_path_factory.mktemp("code")) as place:
        yield place
    sys.setswitchinterval(interval)


@pytest.fixture
def place(rank):
    for state in (entered, released, seen):
        state.clear()
    yield rank
    released.set()
    for handle in rank.objects().values():
        gm.drop(handle)


@pytest.fixture(params=["compiled", "python"])
def either_path(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(borrowing, "core", None)


class Ledger:
    def __init__(self):
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table entries (value)")

    def add(self, value, padding=None):
        self.database.execute("insert into entries values (?)", (value,))
        return value

    def total(self):
        return self.database.execute("select sum(value) from entries").fetchone()[0]

    def modes(self):
        return torch.is_grad_enabled(), torch.empty(0).device.type

    def do(self, function, *args):
        return function(self, *args)

    def hold(self):
        entered.set()
        assert released.wait(60)

    def is_read_by_its_thread(self):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "serve_until_woken":
            frame = frame.f_back
        return frame is not None

    def __iter__(self):
        try:
            yield from (value for (value,) in self.database.execute("select value from entries"))
        finally:
            seen.append(self.total())


class Closing(Ledger):
    def __del__(self):
        seen.append(self.total())


def lend_the_connection(ledger):
    eventually(lambda: [ledger.is_read_by_its_thread() for _ in range(3)][-1])


def test_an_object_keeps_its_threads_state_for_all_callers_and_sizes_of_call(place, either_path):
    ledgers = [place.share(f"ledger{number}", Ledger) for number in range(2)]

    def call(seed):
        chance, ledger = random.Random(seed), ledgers[0]
        for value in range(300):
            if chance.random() < 0.1:
                ledger = chance.choice(ledgers)
            padding = chance.choices([None, torch.ones(9), torch.ones(40_000), bytes(70_000)], [30, 9, 1, 1])[0]
            assert ledger.add(1000 * seed + value, padding) == 1000 * seed + value
        return ledger.modes()

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(call, range(4))) == [(False, "meta")] * 4
    assert sum(ledger.total() for ledger in ledgers) == sum(1000 * s + v for s in range(4) for v in range(300))


def test_what_a_method_sets_lasts_too_and_reaches_no_other_object(place):
    ledger, other = place.share("ledger", Ledger), place.share("other", Ledger)
    ledger.do(lambda _: torch.set_grad_enabled(True) and None)
    assert (ledger.modes(), other.modes()) == ((True, "meta"), (False, "meta"))


def test_a_generators_end_and_the_destructor_run_on_the_objects_thread(place):
    ledger = place.share("ledger", Closing)
    ledger.add(3), ledger.add(4)
    assert next(iter(ledger)) == 3
    eventually(lambda: seen == [7])
    ledger.add(1)
    gm.drop(ledger)
    assert seen == [7, 8]


def test_a_concurrent_object_and_a_callback_have_the_constructors_modes(place):
    concurrent = place.options(concurrent=True).share("concurrent", Ledger)
    ledger = place.share("ledger", Ledger)
    assert concurrent.modes() == (False, "meta")
    assert ledger.do(lambda self: concurrent.do(lambda _, caller: caller.modes(), self)) == (False, "meta")
    plain = place.options(concurrent=True).share("probe", lambda: lambda: torch.is_grad_enabled())
    assert plain() is True


def tell_and_go_on(ledger, other):
    ledger.told = other.do.future(call_back, ledger)
    assert entered.wait(60)
    time.sleep(0.05)  # For the call to arrive while its cause is still inside.


def call_back(_, ledger):
    entered.set()
    ledger.add(5)


def test_a_call_that_its_cause_does_not_wait_for_runs_on_the_objects_thread(place):
    ledger, other = place.share("ledger", Ledger), place.share("other", Ledger)

    ledger.do(tell_and_go_on, other)
    eventually(lambda: ledger.total() == 5)


def test_a_busy_object_holds_up_no_other_on_a_connection_that_it_was_reading(place, either_path):
    ledger, other = place.share("ledger", Ledger), place.share("other", Ledger)
    link, peer = place._link, place._link.ranks[0]
    lend_the_connection(ledger)
    lent = link.take(peer)
    holding = ledger.hold.future()
    assert entered.wait(60)
    link.give_back(lent)
    assert other.add(1) == 1
    assert not holding.done()


def test_a_call_whose_caller_has_left_while_it_waited_is_not_made(place):
    ledger = place.share("ledger", Ledger)
    holding = ledger.hold.future()
    assert entered.wait(60)
    with ThreadPoolExecutor(1) as other_caller:
        assert isinstance(other_caller.submit(ledger.add.options(timeout=0.1), 5).exception(), gm.DeadlineError)
    released.set()
    holding.result()
    assert ledger.total() is None


def test_a_second_threads_call_brings_its_modules_while_the_first_is_on_its_way(place, monkeypatch):
    ledger, unpack = place.options(concurrent=True).share("ledger", Ledger), Unpacker.unpack

    def slow_at_first(unpacker, frame):
        seen.append(frame)
        if len(seen) == 1:
            entered.set()
            assert released.wait(60)
        return unpack(unpacker, frame)

    monkeypatch.setattr(Unpacker, "unpack", slow_at_first)
    first = ledger.do.future(Ledger.modes)
    assert entered.wait(60)
    assert (ledger.do(Ledger.modes), len(seen)) == ((False, "meta"), 2)
    released.set()
    assert (first.result(), ledger.do(Ledger.modes), len(seen)) == ((False, "meta"), (False, "meta"), 2)


def test_an_idle_object_takes_no_descriptors_and_a_dropped_one_no_thread(place, either_path):
    def polls():
        return sum("eventpoll" in name for name in descriptors_of(os.getpid()))

    def threads():
        return sum(thread.name == "gpumuster-object" for thread in threading.enumerate())

    eventually(lambda: not threads())
    before, ledger = polls(), place.share("ledger", Ledger)
    with pytest.raises(ZeroDivisionError):
        place.share("failing", lambda: 1 / 0)
    lend_the_connection(ledger)
    eventually(lambda: polls() <= before)
    assert ledger.add(1) == 1
    gm.drop(ledger)
    eventually(lambda: not threads())


class Streamer:
    def __init__(self):
        self.condition = threading.Condition()

    def do(self, function, *args):
        return function(self, *args)

    def stream(self, other=None):
        try:
            with self.condition, torch.no_grad(), np.errstate(all="ignore"):
                while True:
                    yield torch.is_grad_enabled()
        finally:
            seen.append(other.do(lambda _, caller: caller.trains(), self) if other else "closed")

    def trains(self):
        return torch.is_grad_enabled()

    def can_lock(self):
        return self.condition.acquire(timeout=5)


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_generator_keeps_its_grad_mode_to_itself_and_ends_on_the_thread_of_its_steps(place, concurrent):
    streamer = place.options(concurrent=concurrent).share("streamer", Streamer)
    stream = streamer.stream()
    assert [(next(stream), streamer.trains()) for _ in range(3)] == [(False, True)] * 3
    stream.close()
    eventually(lambda: seen == ["closed"])
    assert streamer.can_lock() and streamer.trains()


def test_a_generators_end_can_be_called_back(place):
    stream = place.share("streamer", Streamer).stream(place.share("other", Streamer))
    next(stream)
    stream.close()
    eventually(lambda: seen == [True])


def test_the_connection_of_callbacks_is_not_lent_to_the_object_that_waits_for_them(place, monkeypatch):
    ledger, other = place.share("ledger", Ledger), place.share("other", Ledger)
    monkeypatch.setattr(borrowing.BorrowedSessions, "add", lambda *_: seen.append("lent"))
    ledger.do(lambda self: other.do(lambda _, caller: [caller.modes() for _ in range(5)], self))
    assert seen == []


def test_a_borrowed_connection_may_bring_a_call_in_any_two_pieces(place, either_path, monkeypatch):
    items, write, cuts = place.share("items", list), PeerConnection.write, []

    def write_in_two(connection, data):
        kind, buffers, _, body_size = HEAD.unpack_from(data)
        if kind == Kind.CALL and buffers:
            cut = cuts.pop()(body_size)
            write(connection, data[:cut])
            time.sleep(0.02)
            data = data[cut:]
        write(connection, data)

    monkeypatch.setattr(PeerConnection, "write", write_in_two)
    cuts += [lambda _: 10, lambda _: HEAD.size, lambda body_size: HEAD.size + body_size, lambda _: -1]
    for number in range(4):
        assert [len(items) for _ in range(3)] == [number] * 3
        items.append(torch.full((300,), number))
    assert not cuts
    assert [item.tolist() for item in gm.fetch(items)] == [[number] * 300 for number in range(4)]


def test_simple_arguments_keep_their_values_and_types(place):
    items = place.share("items", list)
    values = [None, True, -(10**40), -0.0, float("inf"), "é\ud800", b"\0", np.str_("a"), np.float64(1), bytearray(2)]
    for value in values:
        items.append(value)
    getattr(items, np.str_("insert"))(0, 1)
    assert [(type(item), repr(item)) for item in gm.fetch(items)] == [(type(one), repr(one)) for one in (1, *values)]
    pairs = place.share("pairs", dict)
    pairs[values[5]] = values[5]
    assert gm.apply(pairs, lambda pairs: [key is value for key, value in pairs.items()]) == [True]


def test_an_argument_that_exits_as_it_is_unpickled_fails_only_its_call(place):
    class Exits:
        def __reduce__(self):
            return sys.exit, (2,)

    ledger = place.share("ledger", Ledger)
    for _ in range(2):  # The first time, the call is larger, since it brings this module.
        lend_the_connection(ledger)
        with pytest.raises(gm.InvalidError, match="SystemExit"):
            ledger.add(Exits())
    assert ledger.add(1) == 1


class Mailbox(Ledger):
    def __init__(self):
        super().__init__()
        self.letters, self.ticks = asyncio.Queue(), 0

    async def post(self, letter):
        await self.letters.put(letter)

    async def take(self):
        entered.set()
        return await self.letters.get(), self.modes()

    async def store(self, value):
        await asyncio.sleep(0)
        return self.add(value)

    async def start_ticking(self):
        async def tick():
            while True:
                self.ticks += 1
                await asyncio.sleep(0.001)

        self.ticking = asyncio.create_task(tick())

    async def countdown(self, start):
        for number in range(start, 0, -1):
            await asyncio.sleep(0)
            yield number

    async def ask(self, other):
        return await other.do.future(lambda _, caller: caller.greet(), self)

    async def greet(self):
        return "called back"

    async def leave(self):
        sys.exit(3)


def test_async_methods_run_on_the_objects_thread_and_one_loop(place):
    mailbox = place.share("mailbox", Mailbox)
    assert [mailbox.store(value) for value in range(4)] == [0, 1, 2, 3]
    mailbox.post("hello")
    assert (mailbox.take(), mailbox.total()) == (("hello", (False, "meta")), 6)
    assert list(mailbox.countdown(3)) == [3, 2, 1]
    assert mailbox.ask(place.share("other", Ledger)) == "called back"
    other = place.share("other", Ledger)
    assert mailbox.do(lambda self: other.do(lambda _, caller: list(caller.countdown(3)), self)) == [3, 2, 1]
    with pytest.raises(sqlite3.ProgrammingError):
        mailbox.store(["not a value"])
    with pytest.raises(gm.RankError, match="SystemExit"):
        mailbox.leave()
    mailbox.do(lambda _: asyncio.get_event_loop().close())
    assert mailbox.store(4) == 4


def test_a_task_that_a_method_starts_goes_on_between_calls(place):
    mailbox = place.share("mailbox", Mailbox)
    mailbox.start_ticking()
    eventually(lambda: mailbox.ticks > 20)


def test_the_async_methods_of_a_concurrent_object_overlap(place):
    async def make():
        return Mailbox()

    mailbox = place.options(concurrent=True).share("mailbox", make)
    taking = mailbox.take.future()
    assert entered.wait(60)
    mailbox.post("hello")
    assert taking.result() == ("hello", (False, "meta"))


def test_futures_can_be_awaited_without_blocking_the_loop(place):
    ledger = place.share("ledger", Ledger)

    def fail(_, error):
        raise error

    async def main():
        holding, never = ledger.hold.future(), ledger.add.future(100)
        assert isinstance(holding, concurrent.futures.Future)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(never, 0.05)
        asyncio.get_running_loop().call_soon(released.set)
        assert await asyncio.gather(holding, ledger.add.future(1), ledger.add.future(2)) == [None, 1, 2]
        with pytest.raises(TimeoutError, match="its own"):
            await ledger.do.future(fail, TimeoutError("its own"))
        with pytest.raises(RuntimeError, match="StopIteration"):
            await ledger.do.future(fail, StopIteration())

    asyncio.run(main())
    assert ledger.total() == 3
