"""Which machines are drained. They are known by host name, which outlasts a repair, new GPUs and a new Ray cluster."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from gpumuster_service.team.stored import StoredList


@dataclass(frozen=True)
class _Drain:
    host: str
    reason: str | None


class Drains:
    def __init__(self, folder: Path) -> None:
        self._file = StoredList(folder, "drains", _Drain)

    @property
    def reasons(self) -> dict[str, str | None]:
        """By host."""
        return {drain.host: drain.reason for drain in self._file.items}

    def add(self, hosts: Iterable[str], reason: str | None) -> None:
        reasons = self.reasons | dict.fromkeys(hosts, reason)
        self._file.replace(_Drain(host, reason) for host, reason in reasons.items())

    def remove(self, hosts: Collection[str]) -> None:
        if self.reasons.keys() & hosts:
            self._file.replace(drain for drain in self._file.items if drain.host not in hosts)

    async def settle(self) -> None:
        await self._file.settle()
