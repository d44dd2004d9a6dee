"""`gpumuster serve` and `gpumuster head`."""

import fcntl
import os
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn
from urllib.parse import urlsplit

import psutil

from gpumuster_core import codec
from gpumuster_core.config import credentials, tls
from gpumuster_core.config.launch_spec import Started
from gpumuster_core.config.settings import Settings
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.errors import AuthError, Error, InvalidError, StateError, UnavailableError
from gpumuster_core.models import ClusterInfo, Topology
from gpumuster_core.system import network
from gpumuster_service import launch
from gpumuster_service.groups import state
from gpumuster_service.supervisor.children import Children, first_to_end
from gpumuster_service.team import history_table
from gpumuster_service.team.drains import Drains
from gpumuster_service.team.users import Users
from gpumuster_service.telemetry.journal import log

_RESTARTS = 5
_WATCH_SECONDS = 0.5
# Left to itself, glibc keeps freed blocks of up to 32 MiB for later, so a few large results would stay for good.
_RETURN_LARGE_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(8 << 20), "MALLOC_TRIM_THRESHOLD_": str(16 << 20)}


class _Service:
    def __init__(self, here: Children, spec: launch.ServiceLaunchSpec, env: dict[str, str]) -> None:
        descriptors = [spec.listener, *([] if spec.terminal is None else [spec.terminal])]
        self._start = partial(here.start, "gpumuster_service.main", "The service", spec, env, descriptors)
        self._grace = here.settings.grace
        here.parent.tell(progress="Finding the GPUs")
        self.process, told = self._start()
        self.found = codec.decode(tuple[Topology, ClusterInfo], told)
        threading.Thread(target=self._watch, args=(here.settings.silence_timeout,), daemon=True).start()

    def start_again(self) -> None:
        """Giving up may end every group, so it gets several tries."""
        for _ in range(_RESTARTS - 1):
            try:
                self.process, _ = self._start()
                return
            except Error as error:
                log.warning("%s", error)
                time.sleep(2)
        self.process, _ = self._start()

    def stop(self) -> None:
        """Give it time to release the groups, whose ranks may be on other machines."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(self._grace)

    def _watch(self, silence_timeout: float) -> None:
        """A service that is stopped holds up all of its clients, whereas one that is killed is started again."""
        stopped_for = 0.0
        while True:
            time.sleep(_WATCH_SECONDS)
            with suppress(psutil.Error):
                process = psutil.Process(self.process.pid)
                stopped_for = stopped_for + _WATCH_SECONDS if process.status() == psutil.STATUS_STOPPED else 0
                if stopped_for >= silence_timeout:
                    log.warning("The service has been stopped by a signal for %g s, and is ended.", silence_timeout)
                    process.kill()


def serve(here: Children) -> NoReturn:
    settings = here.settings
    if settings.connection_file:
        credentials.require_vacant(settings.connection_file.expanduser())
    if settings.tls_cert:
        tls.check_own(settings.tls_cert, settings.tls_key)
    address = launch.own_address(settings.host)
    listener = here.stack.enter_context(_listen(settings, address))
    port = listener.getsockname()[1]
    home = StateDir(here.folder if here.spec.private else settings.state_dir or StateDir.for_port(port).path)
    here.stack.enter_context(_locked(home))
    token = here.given_token() or home.read("token") or secrets.token_urlsafe(32)
    _, damage = state.load(home)  # A newer format is refused before anything is started.
    for warning in filter(None, [damage, history_table.check(home.path)]):
        log.warning("%s", warning)
    Users(home.path), Drains(home.path)  # So is a file of these that cannot be read.
    home.write("token", token)

    ray, ray_address, env = _find_ray(here, home, address, token)
    terminal = None if here.spec.private else os.dup(2)
    url = _own_url(settings, address, port)
    spec = launch.ServiceLaunchSpec(here.spec.settings, home.path, ray_address, listener.fileno(), terminal, token, url)
    service = _Service(here, spec, _RETURN_LARGE_BLOCKS | env)
    here.stack.callback(service.stop)
    _publish(here, home, url, token)
    here.parent.tell(ready=Started(url, token, str(home.path / "token"), *service.found))
    while first_to_end(service.process, ray) is not ray:
        log.warning("The service has crashed. Starting it again.")
        service.start_again()
    raise _head_has_ended(here)


def head(here: Children) -> NoReturn:
    token = here.given_token()
    if not token:
        raise AuthError("Give the head and the service one token, in GPUMUSTER_TOKEN or with --token-file.")
    ray, address = here.start_ray(launch.own_address(here.settings.host), token)
    here.parent.tell(ready=Started(address, token))
    first_to_end(ray)
    raise _head_has_ended(here)


def _find_ray(
    here: Children, home: StateDir, address: str, token: str
) -> tuple[subprocess.Popen[bytes] | None, str, dict[str, str]]:
    """Its process if it is started here, its address, and the environment in which the service can use it."""
    if here.settings.ray_address:
        return None, here.settings.ray_address, dict(os.environ) | launch.proxy_exemption(os.environ)
    if here.settings.head:
        if not here.given_token():
            raise AuthError("Give the token that the head has, in GPUMUSTER_TOKEN or with --token-file.")
        found = _await_head(here, here.settings.head)
        return None, found, launch.ray_variables(os.environ, urlsplit(f"//{found}").hostname or "", token)
    return *here.start_ray(address, token), launch.ray_variables(os.environ, address, token)


def _own_url(settings: Settings, address: str, port: int) -> str:
    by_name = settings.tls_cert and settings.host not in launch.EVERYWHERE  # A certificate is for a name.
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://{network.host_and_port(settings.host if by_name else address, port)}"


def _publish(here: Children, home: StateDir, url: str, token: str) -> None:
    """Write the files by which clients find this server, for as long as it runs."""
    settings = here.settings
    home.write(tls.CERTIFICATE, str(settings.tls_cert.absolute()) if settings.tls_cert else "")
    home.write("url", url)
    here.stack.callback((home.path / "url").unlink, missing_ok=True)
    if settings.connection_file:
        here.stack.enter_context(credentials.connection_file(settings.connection_file.expanduser(), url, token))


def _head_has_ended(here: Children) -> UnavailableError:
    return UnavailableError(f"Ray's head has ended, and the cluster with it.{here.last_words()}")


def _await_head(here: Children, given: str) -> str:
    """Its address as other nodes know it. It is on this machine, since Ray's drivers must be on a node."""
    host, _, port = given.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise InvalidError(f'The head is {given!r}. Give the HOST:PORT that "gpumuster head" printed.')
    address, deadline = launch.own_address(host.strip("[]")), time.monotonic() + here.settings.start_timeout
    here.parent.tell(progress="Waiting for Ray's head")
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((address, int(port)), 1):
            return network.host_and_port(address, int(port))
        time.sleep(0.5)
    raise UnavailableError(f'No head answers at {given}. Is "gpumuster head" running?')


def _listen(settings: Settings, address: str) -> socket.socket:
    try:
        return network.listen(settings.host if settings.host in launch.EVERYWHERE else address, settings.port)
    except OSError as error:
        where = network.host_and_port(settings.host, settings.port)
        raise StateError(f"Cannot listen on {where}: {os.strerror(error.errno or 0)}. Choose another --port.") from None


@contextmanager
def _locked(home: StateDir) -> Iterator[None]:
    try:
        home.path.mkdir(0o700, parents=True, exist_ok=True)
        lock = (home.path / "lock").open("w")
    except OSError as error:
        raise StateError(f"Cannot keep state in {home.path}: {error.strerror}. Choose another --state-dir.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateError(f"Another server keeps its state in {home.path}. Choose another --state-dir.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
