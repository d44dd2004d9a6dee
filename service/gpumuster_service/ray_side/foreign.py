"""Works out what other Ray jobs hold, from Ray's view of what is free."""

from collections.abc import Mapping
from dataclasses import dataclass

# Ray's view lags, and can even go back to an older one. So a reservation is remembered long after it last showed.
_MEMORY_SECONDS = 300


@dataclass
class _Reserved:
    gpus: float
    cpus: float
    last_shown: float


class OwnReservations:
    """Our own share of a node is that of the reservations which show in the same view as what is free."""

    def __init__(self) -> None:
        self._known: dict[str, _Reserved] = {}

    def add(self, id: str, gpus: float, cpus: float, now: float) -> None:
        self._known[f"bundle_group_{id}"] = _Reserved(gpus, cpus, now)

    def foreign_use(
        self, totals: Mapping[str, tuple[float, float]], views: Mapping[str, Mapping[str, float]], now: float
    ) -> dict[str, tuple[float, float]]:
        """GPUs and CPUs by node, like `totals`."""
        use = {}
        for node, view in views.items():
            ours = [self._known[resource] for resource in view if resource in self._known]
            for reserved in ours:
                reserved.last_shown = now
            if node in totals:
                gpus = totals[node][0] - view.get("GPU", 0) - sum(reserved.gpus for reserved in ours)
                cpus = totals[node][1] - view.get("CPU", 0) - sum(reserved.cpus for reserved in ours)
                use[node] = max(0, round(gpus, 3)), max(0, round(cpus, 3))
        self._known = {id: known for id, known in self._known.items() if now < known.last_shown + _MEMORY_SECONDS}
        return use
