"""Renews the leases of the groups that this process has made."""

import threading
from contextlib import suppress

from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.wire.rest import Client


class Leases:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._stops: dict[str, threading.Event] = {}

    def keep(self, group: str, ttl: float) -> None:
        stop = self._stops[group] = threading.Event()
        threading.Thread(target=self._renew, args=(group, ttl, stop), name="gpumuster-lease", daemon=True).start()

    def drop(self, group: str) -> None:
        if stop := self._stops.pop(group, None):
            stop.set()

    def drop_all(self) -> list[str]:
        groups = list(self._stops)
        for group in groups:
            self.drop(group)
        return groups

    def _renew(self, group: str, ttl: float, stop: threading.Event) -> None:
        try:
            while not stop.wait(ttl / 4):
                with suppress(UnavailableError):  # A service that comes back gives every lease its full time.
                    self._client.request("POST", f"/v1/groups/{group}/renew", patient=False)
        except Error:
            self.drop(group)
