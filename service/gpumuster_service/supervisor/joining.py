"""`gpumuster join`: this machine as a node of another's cluster, again and again if it must."""

import math
import subprocess
import time
from contextlib import closing
from typing import NoReturn
from urllib.parse import urlsplit

from gpumuster_core.config import credentials
from gpumuster_core.config.launch_spec import Started
from gpumuster_core.errors import AuthError, ForbiddenError, StateError, UnavailableError, VersionError
from gpumuster_core.models import ADMIN, ClusterInfo, Topology, describe_faults
from gpumuster_core.system import network
from gpumuster_core.system.versions import versions
from gpumuster_core.wire.rest import Client
from gpumuster_service import launch
from gpumuster_service.supervisor.children import Children, end_descendants, first_to_end
from gpumuster_service.telemetry.journal import log


def join(here: Children, url: str) -> NoReturn:
    ray, client = _join_within(here, url, here.spec.join_wait)
    here.parent.tell(ready=Started(client.url, client.token))
    while True:
        first_to_end(ray)
        log.warning("Lost the cluster. This machine joins again as soon as it answers.")
        ray, _ = _join_within(here, url, math.inf)
        log.info("Joined again.")


def _join_within(here: Children, given: str, seconds: float) -> tuple[subprocess.Popen[bytes], Client]:
    deadline, told = time.monotonic() + seconds, None
    while True:
        end_descendants()
        try:
            in_file = credentials.is_connection_file(given)
            url, token = credentials.read_connection(given) if in_file else (given, here.given_token())
            if not token:
                raise AuthError('Set GPUMUSTER_TOKEN to the token of the cluster. "gpumuster serve" prints the line.')
            # A node has to reach the cluster directly in any case, and a proxy would see the token.
            with closing(Client(url, token, use_proxy=False)) as client:
                return _join_once(here, client), client
        except UnavailableError as error:
            if time.monotonic() >= deadline:
                raise
            if str(error) != told:
                told = str(error)
                log.info("Waiting for the cluster. %s", error)
        time.sleep(1)


def _join_once(here: Children, client: Client) -> subprocess.Popen[bytes]:
    cluster = client.get(ClusterInfo, "/v1/cluster")
    if cluster.user != ADMIN:
        raise ForbiddenError(f"This is the token of {cluster.user!r}. Only the server's own token lets a machine join.")
    if cluster.ray_address is None:
        raise StateError(f'{client.url} uses a Ray cluster that it did not start. Add machines with "ray start".')
    differing = {name: theirs for name, theirs in cluster.versions.items() if versions().get(name) != theirs}
    if differing:
        facts = (f"{name} {theirs} there and {versions().get(name)} here" for name, theirs in differing.items())
        raise VersionError(f"Every node needs the same versions, but the cluster has {', '.join(facts)}.")
    if "host" in here.settings.model_fields_set:
        address = launch.own_address(here.settings.host)
    else:
        address = network.address_towards(urlsplit(f"//{cluster.ray_address}").hostname or "")

    def present() -> dict[int, str]:
        return {node.id: node.host for node in client.get(Topology, "/v1/topology").nodes if node.alive}

    before = present()
    ray, _ = here.start_ray(address, client.token, cluster.ray_address, set(before.values()))
    here.parent.tell(progress="Finding the GPUs")
    deadline = time.monotonic() + here.settings.start_timeout
    others = set(before)
    expected = len(here.settings.simulated_nodes) or 1
    while True:
        alive = present().keys()
        if len(alive - others) >= expected:
            break
        others &= alive  # One that was still listed from this machine's last time comes back under its old id.
        if time.monotonic() > deadline or ray.poll() is not None:
            raise UnavailableError(f"Ray has started, but the service cannot reach this machine at {address}.")
        time.sleep(0.2)
    ours = [node for node in client.get(Topology, "/v1/topology").nodes if node.address == address]
    for line in describe_faults([node for node in ours if node.id not in others]):
        log.warning("%s", line)
    return ray
