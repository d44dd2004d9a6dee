"""What Prometheus is told. Events are counted as they happen, and states are read when it asks."""

from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpumuster_core.models import Gpu, Node, Topology
from gpumuster_service.telemetry.causes import Cause

_events = CollectorRegistry()
_LONG = (0.01, 0.1, 0.5, 1, 5, 10, 30, 60, 300, 1800, 7200)

queue_wait = Histogram(
    "gpumuster_queue_wait_seconds", "Time until a request got its GPUs.", registry=_events, buckets=_LONG
)
group_start = Histogram(
    "gpumuster_group_start_seconds", "Time from then until it was ready.", registry=_events, buckets=_LONG
)
failures = Counter("gpumuster_failures", "Failures by cause.", ["cause"], registry=_events)
requests = Histogram("gpumuster_request_seconds", "REST latency.", ["method", "route", "status"], registry=_events)

for _cause in get_args(Cause):  # Prometheus sees no increase in the first value of a series, so each begins at 0.
    failures.labels(_cause)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`waits` are those of the requests in the queue. `served` gives rows and bytes by group and holder."""

    topology: Topology
    group_states: list[str]
    waits: list[float]
    served: Mapping[tuple[str, str], tuple[int, int]]

    def collect(self) -> Iterator[Metric]:
        nodes = [node for node in self.topology.nodes if not node.forgotten]
        gpus = [_state(node, gpu) for node in nodes for gpu in node.gpus]
        yield _by_state("gpus", gpus, "free held foreign lost drained faulty")
        yield _by_state("nodes", ["alive" if node.alive else "lost" for node in nodes], "alive lost")
        yield _by_state("groups", self.group_states, "waiting starting ready failed releasing")
        yield GaugeMetricFamily("gpumuster_queue_length", "Requests in the queue.", len(self.waits))
        yield GaugeMetricFamily(
            "gpumuster_queue_oldest_seconds", "The longest wait so far.", max(self.waits, default=0)
        )
        for position, unit in enumerate(("rows", "bytes")):
            about = f"The {unit} sent to readers. Those that a reader takes from its own node's memory are not counted."
            served = CounterMetricFamily(f"gpumuster_{unit}_served", about, labels=["group", "holder"])
            for labels, amounts in self.served.items():
                served.add_metric(labels, amounts[position])
            yield served

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry) + generate_latest(_events)


def _by_state(things: str, found: list[str], states: str) -> Metric:
    family, counts = GaugeMetricFamily(f"gpumuster_{things}", f"The {things} by state.", labels=["state"]), Tally(found)
    for state in states.split():
        family.add_metric([state], counts[state])
    return family


def _state(node: Node, gpu: Gpu) -> str:
    if not node.alive or gpu.fault:
        return "faulty" if node.alive else "lost"
    return "held" if gpu.groups else "drained" if node.drained else "free" if gpu.free else "foreign"
