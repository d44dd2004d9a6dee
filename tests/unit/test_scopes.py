"""Code that arrives by value, in scopes that stand for a group and for living objects. No process is started."""

import abc
import contextvars
import dataclasses
import pickle
import sqlite3
import textwrap
import typing
import warnings
from pathlib import Path

import pytest

from gpumuster_core.errors import InvalidError
from gpumuster_core.serialization import pickling, scopes, shipping
from gpumuster_core.serialization.scopes import Scope
from gpumuster_core.wire.frames import Frame


class Client:
    """A script that is run piece by piece, like a notebook."""

    def __init__(self, source=""):
        self.scope = Scope()
        self.names = {"__name__": "__main__", "shipping": shipping}
        self.do(source)

    def do(self, source):
        within(self.scope, exec, textwrap.dedent(source), self.names)

    def pack(self, expression, defines=True):
        return within(self.scope, eval, f"shipping.pack({expression}, 'It', defines={defines})", self.names)

    def define(self, scope, expression, defines=True):
        frame = Frame.from_bytes(self.pack(expression, defines).to_bytes())
        return within(scope, shipping.Unpacker(Path("unused")).unpack, frame)

    def pass_to(self, scope, expression):
        return self.define(scope, expression, defines=False)

    def receive(self, scope, value):
        frame = within(scope, pickling.dump, value, "The result")
        return within(self.scope, lambda: pickle.loads(frame.body, buffers=frame.buffers))


def within(scope, function, *args):
    return contextvars.Context().run(lambda: (scope.enter(), function(*args))[1])


@pytest.fixture
def group(monkeypatch):
    scope = Scope()
    monkeypatch.setattr(scopes, "group", None)
    return scope


@pytest.fixture
def as_rank(group, monkeypatch):
    """Loads and calls as a rank does, while packing stays the client's."""

    def load(client, scope, expression, defines=True):
        monkeypatch.setattr(scopes, "group", None)
        frame = Frame.from_bytes(client.pack(expression, defines).to_bytes())
        monkeypatch.setattr(scopes, "group", group)
        monkeypatch.setattr("sys.argv", ["kept"])
        return within(scope, shipping.Unpacker(Path("unused")).unpack, frame)

    return load


COUNTER = """
    STEP = 1
    class Counter:
        start = 10
        def next(self):
            return self.start + STEP
"""


def test_a_global_that_code_sets_lasts_also_for_another_client(group):
    Client("def keep():\n global kept\n kept = 7").define(group, "keep")()
    assert Client().define(group, "lambda: kept")() == 7


def test_the_clients_value_is_sent_each_time_and_assigning_to_it_warns_at_the_users_line(group):
    client = Client("total = 5\ndef add():\n global total\n total += 1\n return total")
    with pytest.warns(UserWarning, match=r"add assigns to the global 'total'.*gm\.here\(\)\.state") as caught:
        assert [client.define(group, "add")() for _ in range(2)] == [6, 6]
    assert {warning.filename for warning in caught} == {"<string>"}
    client.do("del total")
    with warnings.catch_warnings(action="error"):
        assert [client.define(group, "add")() for _ in range(2)] == [7, 8]


def test_a_builtin_is_not_hidden_by_a_variable_of_an_earlier_script(group):
    assert Client("max = 3").define(group, "lambda: max")() == 3
    assert Client().define(group, "lambda: max(1, 2)")() == 2


def test_a_definition_updates_a_class_in_place_and_keeps_what_the_rank_added(group):
    client = Client(COUNTER + "        def gone(self): pass")
    counter = client.define(group, "Counter()")
    type(counter).added = "here"
    client.do("Counter.start, STEP = 20, 2\ndel Counter.gone")
    assert client.define(group, "Counter") is type(counter) is group.namespace().values["Counter"]
    assert (counter.next(), counter.added, hasattr(counter, "gone")) == (22, "here", False)


def test_what_the_rank_uses_follows_the_script_although_a_run_does_not_mention_it(group):
    client = Client(COUNTER)
    counter = client.define(group, "Counter()")
    type(counter).start = 30
    client.define(group, "print")
    assert counter.next() == 31
    client.do("STEP = 2")
    client.define(group, "print")
    assert counter.next() == 32


def test_a_result_never_changes_the_clients_class(group):
    client = Client(COUNTER)
    counter = client.define(group, "Counter()")
    type(counter).start = 99
    back = client.receive(group, counter)
    client.do("STEP = 5")
    assert type(back) is client.names["Counter"]
    assert back.next() == 15


def test_an_argument_never_changes_an_objects_class_and_nor_does_a_run(group):
    client, living = Client(COUNTER), Scope()
    counter = client.define(living, "Counter()")
    type(counter).start = 99
    client.do("STEP = 5")
    assert type(client.pass_to(living, "Counter()")) is type(counter)
    assert client.pass_to(living, "lambda: STEP")() == 5
    assert client.define(group, "Counter()").next() == 15
    assert counter.next() == 100


def test_a_class_that_came_back_to_a_new_client_does_not_put_the_groups_back(group):
    first, second = Client(COUNTER), Client()
    counter = first.define(group, "Counter()")
    second.names["old"] = second.receive(group, counter)
    first.do("Counter.start, STEP = 20, 2")
    first.define(group, "Counter")
    assert type(second.define(group, "old")) is type(counter)
    assert (second.names["old"].next(), counter.next()) == (11, 22)


@pytest.mark.parametrize("holder", ["global connection; connection =", "CACHE['db'] =", "Row.connection ="])
def test_a_result_does_not_fail_over_what_the_rank_has_put_into_its_class_or_globals(group, holder):
    client = Client(f"""
        import sqlite3
        CACHE = {{}}
        class Row:
            def open(self):
                {holder} sqlite3.connect(":memory:")
                return self
    """)
    row = client.define(group, "Row()").open()
    assert type(client.receive(group, row)) is client.names["Row"]
    row.own = sqlite3.connect(":memory:")
    with pytest.raises(InvalidError, match=r"The result cannot be pickled.* at \.own\."):
        client.receive(group, row)


def test_a_large_global_of_the_rank_does_not_travel_with_a_result(group):
    row = Client("class Row:\n def size(self): return len(weights)").define(group, "Row()")
    group.namespace().values["weights"] = bytes(1 << 20)
    assert len(within(group, pickling.dump, row, "").to_bytes()) < 10_000


def test_an_object_shares_with_the_group_the_names_that_the_client_does_not_define(group, as_rank):
    client, living = Client("class Agent:\n def step(self):\n  global steps\n  steps += stride"), Scope()
    agent, shared = as_rank(client, living, "Agent()"), group.namespace().values
    for stride, steps in [(1, 10), (2, 20)]:
        shared.update(stride=stride, steps=steps)
        living.synchronize()
        agent.step()
        living.publish()
        assert shared["steps"] == steps + stride
    client.do("def applied():\n global seen\n seen = steps")
    as_rank(client, living, "applied", defines=False)()
    living.publish()
    assert shared["seen"] == 22


def test_functions_made_in_a_copy_of_the_scripts_globals_keep_their_own(group):
    client = Client("""
        def generated(default):
            names = {**globals(), "_default": default}
            exec("def get(): return _default", names)
            return names["get"]
        one, two = generated(1), generated(2)
    """)
    assert [get() for get in client.define(group, "(one, two)")] == [1, 2]


def test_closures_still_share_their_variable(group):
    client = Client("""
        def pair(count=0):
            def add():
                nonlocal count
                count += 1
            return add, lambda: count
    """)
    add, read = client.define(group, "pair()")
    add()
    assert read() == 1


KINDS = """
    import abc, collections, dataclasses, enum, functools, typing

    class Planet(enum.Enum):
        EARTH = (6, 2)
        HOME = (6, 2)
        def __init__(self, mass, radius):
            self.density = mass / radius
    class Mode(enum.IntFlag):
        READ = 1
        WRITE = 2
    class Word(enum.StrEnum):
        YES = enum.auto()
    @dataclasses.dataclass(frozen=True, slots=True)
    class Config:
        rate: float
        layers: list = dataclasses.field(default_factory=list)
    Pair = collections.namedtuple("Pair", "left right")
    class Point(typing.NamedTuple):
        x: int
        y: int = 2
    class Movie(typing.TypedDict):
        year: int
    T = typing.TypeVar("T")
    Id = typing.NewType("Id", int)
    class Box(typing.Generic[T]):
        __slots__ = ("item", "__hidden")
        def __init__(self, item: Id):
            self.item = self.__hidden = item
    P, Dims = typing.ParamSpec("P"), typing.TypeVarTuple("Dims")
    class Hook(typing.Generic[P, *Dims]):
        pass
    class Shape(abc.ABC):
        @abc.abstractmethod
        def area(self): ...
    Shape.register(Box)
    class Sized(typing.Protocol):
        def size(self): ...
    class Strict(type):
        def __new__(meta, name, bases, body, *, tag):
            return super().__new__(meta, name, bases, {**body, "tag": tag, "upper": body["word"].upper()})
    class Tagged(metaclass=Strict, tag=3):
        word = "a"
    class Plugin:
        def __init_subclass__(cls, *, key):
            cls.key = key
    class Csv(Plugin, key="csv"):
        @functools.cached_property
        def columns(self):
            return [self.key]
    class Failed(Exception):
        pass
    @functools.lru_cache(maxsize=50)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
    @functools.singledispatch
    def kind(value):
        return "any"
    kind.register(int, lambda value: "int")
    WIDTH = 4
    def nested():
        class Inner:
            width = WIDTH
        return Inner.width
"""


@pytest.mark.parametrize("defines", [True, False])
@pytest.mark.parametrize(
    "expression",
    [
        "(Planet.HOME, Planet.EARTH.density, list(Planet), Planet((6, 2)))",
        "(Mode.READ | Mode.WRITE, Mode(2), Word('yes'), str(Word.YES))",
        "(Config(0.1), dataclasses.fields(Config)[0].default is dataclasses.MISSING, hasattr(Config(1), '__dict__'))",
        "(Pair(1, 2)._replace(left=3), Point(1), Point._fields, Movie(year=1), Movie.__required_keys__)",
        "(Box[int](Id(1)).item, Box(2)._Box__hidden, hasattr(Box(1), '__dict__'), isinstance(Box(1), Shape))",
        "str(Hook.__parameters__)",
        "(Shape.__abstractmethods__, Sized._is_protocol, Tagged.tag, Tagged.upper, Csv().columns, Failed(1).args)",
        "(fibonacci.cache_clear(), fibonacci(30), tuple(fibonacci.cache_info()), kind(1), kind(''), nested())",
    ],
)
def test_every_kind_of_definition_behaves_as_in_the_script(group, expression, defines):
    client = Client(KINDS)
    for _ in range(2):  # The second time, the classes are known.
        there = client.define(group, f"lambda: {expression}", defines)()
        assert client.receive(group, there) == eval(expression, client.names)


def test_instances_with_slots_come_back(group):
    client = Client(KINDS)
    back = client.receive(group, client.define(group, "lambda: Box(3)")())
    assert (type(back), back.item, back._Box__hidden) == (client.names["Box"], 3, 3)


def test_an_unknown_subclass_in_a_result_is_not_entered_in_the_clients_registry(group):
    client = Client("class Base:\n known = []\n def __init_subclass__(cls): Base.known.append(cls.__name__)")
    made = client.define(group, "lambda: type('Made', (Base,), {})()")()
    assert isinstance(client.receive(group, made), client.names["Base"])
    client.do("class Own(Base): pass")
    assert client.names["Base"].known == ["Own"]


def test_definitions_that_no_code_mentions_are_found_by_name(group):
    Client(KINDS).define(group, "print")
    main = group.namespace()
    assert "Csv" not in main.values
    assert all(main.find(name) for name in ("Csv", "Config", "Planet", "Shape", "fibonacci", "nested", "kind"))
    found = main.values
    assert (found["Csv"]().columns, found["fibonacci"](10), found["nested"]()) == (["csv"], 55, 4)
    assert dataclasses.is_dataclass(found["Config"]) and isinstance(found["Shape"], abc.ABCMeta)


def test_definitions_that_refer_to_each_other_are_found_from_either_end(group):
    client = Client("""
        class Base:
            def make(self): return Sub()
        class Sub(Base): pass
        Base.default = Sub
    """)
    for first in ("Sub", "Base"):
        main = Scope().namespace()
        client.define(main.scope, "print")
        assert main.find(first)
        assert type(main.values["Base"]().make()) is main.values["Base"].default is main.values["Sub"]


def test_code_that_searches_its_globals_finds_everything(group):
    client = Client("""
        from pathlib import Path
        class Config:
            folder: "Path"
    """)
    names = client.define(group, "lambda: globals()")()
    assert typing.get_type_hints(names["Config"], names) == {"folder": Path}


def test_unmentioned_values_that_are_large_or_cannot_be_pickled_stay_behind_and_stop_nothing(group):
    client = Client("""
        import threading, torch
        huge, rows, lock, small = torch.zeros(1).expand(1 << 40), list(range(100_000)), threading.Lock(), 3
        def other(): return huge, rows, lock, small
        class Locked:
            lock = threading.Lock()
    """)
    assert len(client.pack("print").to_bytes()) < 5000
    client.define(group, "print")
    main = group.namespace()
    assert [name for name in ("other", "huge", "rows", "lock", "small", "Locked") if main.find(name)] == [
        "other",
        "small",
    ]


@pytest.mark.parametrize(
    "change",
    [
        "Plain.size = 2",
        "Plain.get.__defaults__ = (2,)",
        "Plain.get = lambda self: 2",
        "Plain.sizes = [1]; shipping.pack(print, ''); Plain.sizes.append(2)",
        "extra = 2",
    ],
)
def test_an_unmentioned_class_is_sent_as_it_is_now(change):
    client = Client("""
        class Plain:
            size, sizes = 1, (1,)
            def get(self, factor=1):
                try:
                    return extra
                except NameError:
                    return self.size * self.sizes[-1] * factor
    """)
    for source, expected in [("", 1), (change, 2)]:
        client.do(source)
        main = Scope().namespace()
        client.define(main.scope, "print")
        assert main.find("Plain") and main.values["Plain"]().get() == expected


def test_a_run_that_sends_on_an_objects_instance_does_not_make_its_class_the_groups(group):
    client = Client(COUNTER)
    counter = client.define(Scope(), "Counter()")
    client.receive(group, counter)
    client.do("Counter.start = 20")
    assert (client.define(group, "Counter()").next(), counter.next()) == (21, 11)


def test_a_value_that_code_has_replaced_is_not_taken_for_the_one_that_was_sent(group):
    client = Client("step = 1000\ndef count():\n global step\n for _ in range(10): step += 1")
    with pytest.warns(UserWarning, match="state"):
        client.define(group, "count")()
    assert not group.namespace().is_as_sent("step")


def test_values_that_share_a_part_are_not_replaced_by_a_run_that_uses_neither(group):
    client = Client("weights = [0]\noptimizer = [weights]\ndef train():\n optimizer[0][0] += 1\n return weights[0]")
    train = client.define(group, "train")
    client.do("weights.append(5)")
    client.define(group, "int")
    assert [train(), train()] == [1, 2]


def test_an_unmentioned_value_follows_the_script_until_it_cannot_be_sent(group):
    client = Client("TABLE = [1]\ndef size(): return len(TABLE)")
    main = group.namespace()
    for length in (1, 2):
        client.define(group, "int")
        assert main.find("size") and main.values["size"]() == length
        client.do("TABLE.append(1)")
    client.do("TABLE = list(range(100_000))")
    client.define(group, "int")
    with pytest.raises(NameError, match="TABLE"):
        main.values["size"]()


def test_an_unmentioned_value_with_a_destructor_is_not_copied(group):
    client = Client("class Scratch:\n def __del__(self): pass\nscratch = Scratch()\ndef tidy(): return scratch")
    client.define(group, "int")
    assert (group.namespace().find("tidy"), group.namespace().find("scratch")) == (True, False)


def test_an_objects_own_global_stays_in_its_globals_and_can_be_deleted(group, as_rank):
    source = """
        def load():
            global loads
            if "loads" not in globals():
                loads = []
            loads.append(1)
            return len(loads)
        def forget():
            global loads
            del loads
        """
    scope = Scope()
    load, forget = as_rank(Client(source), scope, "(load, forget)")
    assert [(load(), scope.publish())[0] for _ in range(3)] == [1, 2, 3]
    group.namespace().values["loads"] = [1] * 7
    scope.synchronize()
    assert load() == 8
    forget()
    scope.publish()
    assert "loads" not in group.namespace().values
