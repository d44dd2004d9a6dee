"""Renews the leases of the groups that this process has made, all from one thread."""

import os
import threading
import time
from dataclasses import dataclass

from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.wire.rest import Client

_RENEWALS_PER_TTL = 4  # So that a lease survives two failed renewals in a row.
_LONGEST_REQUEST_SECONDS = 5.0


class Leases:
    """The leases that one `Cluster` keeps alive. A forked child starts with none, and leaves its parent's alone."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._renewers: dict[int, _Renewer] = {}

    def keep(self, group: str, ttl: float) -> None:
        """Renew a group's lease until it is dropped, or the service says that the group has gone."""
        self._renewer().keep(group, ttl)

    def drop(self, group: str) -> None:
        """Stop renewing a group's lease, if it is being renewed."""
        self._renewer().drop(group)

    def drop_all(self) -> list[str]:
        """Stop renewing, and return the ids of the groups that were being renewed."""
        return self._renewer().drop_all()

    def _renewer(self) -> "_Renewer":
        # One for each process: a forked child lacks the thread, and may have inherited its lock while that was held.
        pid = os.getpid()
        return self._renewers.get(pid) or self._renewers.setdefault(pid, _Renewer(self._client))


@dataclass
class _Lease:
    group: str
    ttl: float
    last_try: float

    @property
    def interval(self) -> float:
        return self.ttl / _RENEWALS_PER_TTL

    @property
    def due(self) -> float:
        return self.last_try + self.interval

    @property
    def expiry(self) -> float:
        return self.last_try + self.ttl


class _Renewer:
    """One process's leases, and a thread that runs for as long as there are any."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._leases: dict[str, _Lease] = {}
        self._changed = threading.Condition()
        self._running = False

    def keep(self, group: str, ttl: float) -> None:
        with self._changed:
            self._leases[group] = _Lease(group, ttl, time.monotonic())
            self._changed.notify()
            if not self._running:
                threading.Thread(target=self._run, name="gpumuster-lease", daemon=True).start()
                self._running = True

    def drop(self, group: str) -> None:
        with self._changed:
            self._leases.pop(group, None)
            self._changed.notify()

    def drop_all(self) -> list[str]:
        with self._changed:
            groups = list(self._leases)
            self._leases.clear()
            self._changed.notify()
        return groups

    def _run(self) -> None:
        while True:
            with self._changed:
                lease = self._await_due_lease()
                if lease is None:
                    self._running = False
                    return
                lease.last_try = time.monotonic()
                # A request that hangs may cost the shortest lease one renewal, and no more.
                timeout = min(_LONGEST_REQUEST_SECONDS, *(other.interval for other in self._leases.values()))
            if self._is_refused(lease.group, timeout):
                self.drop(lease.group)

    def _await_due_lease(self) -> _Lease | None:
        """Of the leases that are due, the one that would expire first. None once there are no leases."""
        while self._leases:
            now = time.monotonic()
            due = [lease for lease in self._leases.values() if lease.due <= now]
            if due:
                return min(due, key=lambda lease: lease.expiry)
            self._changed.wait(min(lease.due for lease in self._leases.values()) - now)
        return None

    def _is_refused(self, group: str, timeout: float) -> bool:
        """Send one renewal. No answer is not a refusal: a service that comes back gives every lease its full time."""
        try:
            self._client.request("POST", f"/v1/groups/{group}/renew", patient=False, seconds=timeout)
        except UnavailableError:
            return self._client.closed
        except Exception as error:  # Whatever else has gone wrong, the other leases still need this thread.
            return isinstance(error, Error)
        return False
