"""Drives the ledger through random histories, beside books that the test keeps from the instructions alone."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpumuster_core.errors import CapacityError
from gpumuster_service.scheduler.ledger import Expire, Ledger, Refuse, Start
from gpumuster_service.scheduler.numbering import lose
from gpumuster_service.scheduler.occupancy import Foreign
from gpumuster_service.scheduler.request import WHOLE, ResourceRequest, resource_request
from unit.made_up import cluster, repeatable

NODES = cluster(4, 2, 3, cpus=4, links=[{0, 2}, {1, 3}], large={3, 4, 5})
FOREVER = 10**9
EACH_RANK = [{"gpus_per_rank": 0.25}, {"gpus_per_rank": 2}, {"cpus_per_rank": 2}]

node_ids = st.integers(0, len(NODES) - 1)
choices = st.one_of(
    st.fixed_dictionaries({"gpus": st.integers(1, 10)}),
    st.fixed_dictionaries({"gpus": st.lists(st.integers(0, 8), min_size=1, max_size=3, unique=True)}),
    st.fixed_dictionaries({"gpus": st.integers(1, 3), "model": st.sampled_from(["H100", "L4"])}),
    st.fixed_dictionaries({"gpus": st.integers(1, 2), "gpus_per_rank": st.just(0.5)}),
    st.fixed_dictionaries({"ranks": st.integers(1, 4), "gpus_per_rank": st.sampled_from([0.25, 0.6, 2])}),
    st.fixed_dictionaries({"ranks": st.integers(1, 6)}),
)
options = st.fixed_dictionaries(
    {
        "cpus_per_rank": st.sampled_from([None, None, 1, 3]),
        "ranks_per_node": st.sampled_from([None, None, None, 2]),
        "strategy": st.sampled_from(["pack", "spread"]),
    }
)


@dataclass
class Request:
    resources: ResourceRequest
    deadline: float
    ttl: float | None
    renewed: float
    ranks: tuple | None = None
    expired: bool = False

    @property
    def cpus(self):
        return self.resources.cpus_per_rank or (0 if self.resources.width else 1 / 8)

    def usable(self, node):
        return {gpu.id for gpu in node.gpus if self.resources.accepts(gpu)}

    def fits(self, nodes, units, cpus):
        """Whether there is room beside what is taken, counted rank by rank without the scheduler's placement."""
        asked, room = self.resources, 0
        for node in (node for node in nodes if node.alive):
            most = asked.ranks_per_node or FOREVER
            if self.cpus:
                most = min(most, int(max(0, node.cpus - cpus[node.id]) / self.cpus))
            if asked.width:
                lot = asked.share * asked.together
                lots = sum(max(0, WHOLE - units[gpu]) // lot for gpu in self.usable(node)) // asked.width
                most = min(lots, most // asked.together) * asked.together
            room += most
        return room >= asked.ranks


class Scheduling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger(NODES)
        self.now = 0
        self.names = (f"g{number}" for number in count())
        self.requests = {}

    def running(self):
        return {name: request for name, request in self.requests.items() if request.ranks}

    def waiting(self):
        return {name: request for name, request in self.requests.items() if not request.ranks}

    def ours(self):
        """The units of each GPU, and the CPUs of each node, that groups hold."""
        units, cpus = Counter(), Counter()
        for request in self.running().values():
            for rank in request.ranks:
                units.update(dict.fromkeys(rank.gpus, request.resources.share))
                cpus[rank.node] += request.cpus
        return units, cpus

    def possible(self, request):
        return request.fits(self.ledger.nodes, Counter(), Counter())

    def advance(self):
        for instruction in self.ledger.advance(self.now):
            name, request = instruction.group, self.requests[instruction.group]
            match instruction:
                case Start(_, ranks):
                    self.check_start(name, request, ranks)
                    request.ranks = ranks
                case Refuse():
                    assert not request.ranks
                    assert self.now >= request.deadline or not self.possible(request)
                    del self.requests[name]
                case Expire():
                    assert not request.expired and self.now >= request.renewed + request.ttl
                    request.expired = True
                    if not request.ranks:
                        del self.requests[name]

    def check_start(self, name, request, ranks):
        assert not request.ranks
        assert [rank.rank for rank in ranks] == list(range(request.resources.ranks))
        assert max(Counter(rank.node for rank in ranks).values()) <= (request.resources.ranks_per_node or FOREVER)
        queue = list(self.waiting())
        for rank in ranks:
            node = self.ledger.nodes[rank.node]
            assert node.alive
            assert len(set(rank.gpus) & request.usable(node)) == request.resources.width
            # This is why a large request cannot starve: what it could use is only ever given back.
            for earlier in map(self.requests.get, queue[: queue.index(name)]):
                assert not set(rank.gpus) & earlier.usable(node)
                assert not (request.cpus and earlier.cpus and (earlier.usable(node) or not earlier.resources.width))

    @rule(choice=choices, more=options, wait=st.sampled_from([FOREVER, 0, 5]), ttl=st.sampled_from([None, 4, 9]))
    def request(self, choice, more, wait, ttl):
        name, request = (
            next(self.names),
            Request(resource_request(NODES, **choice, **more), self.now + wait, ttl, self.now),
        )
        try:
            self.ledger.request(name, name, request.resources, wait, ttl, self.now)
        except CapacityError:
            assert not self.possible(request)
        else:
            assert self.possible(request)
            self.requests[name] = request
        self.advance()

    # Single requests seldom meet in these ways by chance.
    @rule(node=node_ids)
    def request_each_gpu_of_a_node_by_id(self, node):
        for gpu in NODES[node].gpus:
            self.request({"gpus": [gpu.id]}, {}, 0, 4)

    @rule(counts=st.lists(st.integers(1, 5), min_size=2, max_size=3), each=st.sampled_from(EACH_RANK))
    def request_several_of_a_kind(self, counts, each):
        for ranks in counts:
            self.request({"ranks": ranks}, each, 0, 9)

    @rule()
    def request_everything_briefly_and_then_one_gpu(self):
        self.request({"gpus": 9}, {}, 2, None)
        self.request({"gpus": 1}, {}, FOREVER, None)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def release_or_cancel(self, data):
        self.release(data.draw(st.sampled_from(list(self.requests))))

    def release(self, name):
        self.ledger.release(name)
        del self.requests[name]
        self.advance()

    @rule(seconds=st.integers(1, 5), renewing=st.integers(0, 3))
    def time_passes_and_some_clients_renew(self, seconds, renewing):
        self.now += seconds
        for name in list(self.requests)[:renewing]:
            self.ledger.renew(name, self.now)
            self.requests[name].renewed = self.now
        self.advance()

    @initialize(held=st.lists(st.integers(0, 2), min_size=len(NODES), max_size=len(NODES)))
    def other_jobs_were_there_first(self, held):
        for node, gpus in enumerate(held):
            self.other_jobs_take_or_return(node, gpus, 0, 0)

    @rule(node=node_ids, gpus=st.integers(0, 3), known=st.integers(0, 2), cpus=st.integers(0, 4))
    def other_jobs_take_or_return(self, node, gpus, known, cpus):
        units, our_cpus = self.ours()
        theirs = [gpu.id for gpu in reversed(NODES[node].gpus) if not units[gpu.id]][:gpus]
        holding = Foreign(len(theirs), min(cpus, NODES[node].cpus - our_cpus[node]), frozenset(theirs[:known]))
        self.ledger.foreign = {**self.ledger.foreign, node: holding}
        self.ledger.slots = self.ledger.slots - set(theirs)
        self.advance()

    @rule()
    def reservations_finish(self):
        self.ledger.slots = self.ledger.slots | set(self.ours()[0])
        self.advance()

    @rule(node=node_ids)
    def node_is_lost_or_returns(self, node):
        if self.ledger.nodes[node].alive:
            self.ledger.nodes = lose(self.ledger.nodes, node)
        else:
            self.ledger.nodes = tuple(replace(n, alive=n.alive or n.id == node) for n in self.ledger.nodes)
        self.advance()

    @invariant()
    def nothing_is_over_booked(self):
        units, cpus = self.ours()
        assert max(units.values(), default=0) <= WHOLE
        for node in NODES:
            foreign = self.ledger.foreign.get(node.id, Foreign())
            used = {gpu.id for gpu in node.gpus if units[gpu.id]}
            assert not used & foreign.known
            assert len(used) + foreign.gpus <= len(node.gpus)
            assert cpus[node.id] + foreign.cpus <= node.cpus

    @invariant()
    def nothing_leaks(self):
        books = {name: booking.ranks for name, booking in self.ledger.bookings.items()}
        assert books == {name: request.ranks for name, request in self.requests.items()}
        units, _ = self.ours()
        for gpu in self.ledger.topology().gpus:
            assert gpu.free <= round(1 - units[gpu.id] / WHOLE, 4)
            holders = [name for name, held in self.running().items() if any(gpu.id in r.gpus for r in held.ranks)]
            assert list(gpu.groups) == holders

    @invariant()
    def nothing_outstays_its_time(self):
        assert all(self.now < request.deadline and self.possible(request) for request in self.waiting().values())
        leased = (request for request in self.requests.values() if request.ttl)
        assert all(request.expired or self.now < request.renewed + request.ttl for request in leased)

    @invariant()
    def the_first_in_the_queue_waits_only_for_want_of_room(self):
        units, cpus = self.ours()
        for node, foreign in self.ledger.foreign.items():
            cpus[node] += foreign.cpus
            suspects = [gpu.id for gpu in NODES[node].gpus] if foreign.gpus > len(foreign.known) else foreign.known
            units.update(dict.fromkeys(suspects, WHOLE))
        for place, (name, request) in enumerate(self.waiting().items(), 1):
            assert self.ledger.standing(name)[0] == place
            assert place > 1 or not request.fits(self.ledger.nodes, units, cpus)

    def teardown(self):
        """Once the other jobs and the groups end, one by one, everything that waited has been served."""
        self.ledger.foreign = {}
        unserved = set(self.waiting())
        self.advance()
        while running := self.running():
            unserved -= set(running)
            self.release(next(iter(running)))
        assert not unserved and not self.ledger.bookings
        assert all(gpu.free == node.alive for node in self.ledger.topology().nodes for gpu in node.gpus)


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(repeatable, max_examples=160, stateful_step_count=30)
