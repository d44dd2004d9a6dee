"""Starts Ray and the service, starts them again when they crash, and in the end leaves none of their processes."""

import fcntl
import math
import os
import resource
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn
from urllib.parse import urlsplit

import psutil

from gpumuster_core import codec, credentials, network, processes, tls
from gpumuster_core.client import Client
from gpumuster_core.errors import AuthError, Error, InvalidError, StateError, UnavailableError, VersionError
from gpumuster_core.models import ClusterInfo, Topology
from gpumuster_core.orders import Orders, Started
from gpumuster_core.settings import Settings
from gpumuster_core.state_dir import StateDir
from gpumuster_core.versions import versions
from gpumuster_service import journal, launch, state
from gpumuster_service.journal import log

_RESTARTS = 5
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LONGEST_TEMPORARY_FOLDER = 24  # Ray puts sockets 80 bytes below it, and their paths end at 107.


class Supervisor:
    def __init__(self, parent: processes.Parent, orders: Orders, folder: Path, stack: ExitStack) -> None:
        self._parent = parent
        self._orders = orders
        self._settings = Settings.read(**orders.settings)
        journal.write_to(sys.stderr, as_json=self._settings.log_format == "json")
        self._folder = folder
        self._stack = stack
        self._log: IO[bytes] = stack.enter_context((folder / "gpumuster.log").open("ab", 0))
        self._service: subprocess.Popen[bytes] | None = None

    def serve(self) -> NoReturn:
        settings = self._settings
        if settings.connection_file:
            credentials.require_vacant(settings.connection_file.expanduser())
        if settings.tls_cert:
            tls.check_own(settings.tls_cert, settings.tls_key)
        address = launch.own_address(settings.host)
        listener = self._stack.enter_context(_listen(settings, address))
        port = listener.getsockname()[1]
        home = StateDir(self._folder if self._orders.private else settings.state_dir or StateDir.for_port(port).path)
        self._stack.enter_context(_locked(home))
        token = self._given_token() or home.read("token") or secrets.token_urlsafe(32)
        home.write("token", token)
        ray, ray_address, env = None, settings.ray_address, dict(os.environ)
        if settings.head:
            if not self._given_token():
                raise AuthError("Give the token that the head has, in GPUMUSTER_TOKEN or with --token-file.")
            ray_address = self._await_head(settings.head)
            env = launch.ray_variables(env, urlsplit(f"//{ray_address}").hostname or "", token)
        elif ray_address is None:
            (home.path / state.FILE).unlink(missing_ok=True)
            ray, ray_address = self._start_ray(address, token)
            env = launch.ray_variables(env, address, token)
        self._stack.callback(self._stop_service)
        terminal = None if self._orders.private else os.dup(2)
        orders = launch.ServiceOrders(self._orders.settings, home.path, ray_address, listener.fileno(), terminal, token)
        self._parent.tell(progress="Finding the GPUs")
        descriptors = [listener.fileno(), *([] if terminal is None else [terminal])]
        start_service = partial(self._start, "gpumuster_service.main", "The service", orders, env, descriptors)
        self._service, told = start_service()
        by_name = settings.tls_cert and settings.host not in launch.EVERYWHERE  # A certificate is for a name.
        scheme = "https" if settings.tls_cert else "http"
        url = f"{scheme}://{network.host_and_port(settings.host if by_name else address, port)}"
        home.write(tls.CERTIFICATE, str(settings.tls_cert.absolute()) if settings.tls_cert else "")
        home.write("url", url)
        self._stack.callback((home.path / "url").unlink, missing_ok=True)
        if settings.connection_file:
            self._stack.enter_context(credentials.connection_file(settings.connection_file.expanduser(), url, token))
        self._parent.tell(
            ready=Started(url, token, str(home.path / "token"), *codec.decode(tuple[Topology, ClusterInfo], told))
        )
        while True:
            ended = _first_to_end(self._service, ray)
            if ended is ray:
                raise UnavailableError(f"Ray's head has ended, and the cluster with it.{self._last_words()}")
            log.warning("The service has crashed. Starting it again.")
            for attempts_left in reversed(range(_RESTARTS)):  # Giving up may end every group.
                try:
                    self._service, _ = start_service()
                    break
                except Error as error:
                    if not attempts_left:
                        raise
                    log.warning("%s", error)
                    time.sleep(2)

    def head(self) -> NoReturn:
        if not (token := self._given_token()):
            raise AuthError("Give the head and the service one token, in GPUMUSTER_TOKEN or with --token-file.")
        ray, address = self._start_ray(launch.own_address(self._settings.host), token)
        self._parent.tell(ready=Started(address, token))
        _first_to_end(ray)
        raise UnavailableError(f"Ray's head has ended, and the cluster with it.{self._last_words()}")

    def _await_head(self, given: str) -> str:
        """Its address as other nodes know it. It is on this machine, since Ray's drivers must be on a node."""
        host, _, port = given.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 65536):
            raise InvalidError(f'The head is {given!r}. Give the HOST:PORT that "gpumuster head" printed.')
        address, deadline = launch.own_address(host.strip("[]")), time.monotonic() + self._settings.start_timeout
        self._parent.tell(progress="Waiting for Ray's head")
        while time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((address, int(port)), 1):
                return network.host_and_port(address, int(port))
            time.sleep(0.5)
        raise UnavailableError(f'No head answers at {given}. Is "gpumuster head" running?')

    def join(self, url: str) -> NoReturn:
        ray, client = self._join_within(url, self._orders.join_wait)
        self._parent.tell(ready=Started(client.url, client.token))
        while True:
            _first_to_end(ray)
            log.warning("Lost the cluster. This machine joins again as soon as it answers.")
            ray, _ = self._join_within(url, math.inf)
            log.info("Joined again.")

    def _join_within(self, given: str, seconds: float) -> tuple[subprocess.Popen[bytes], Client]:
        deadline, told = time.monotonic() + seconds, None
        while True:
            _end_descendants()
            try:
                in_file = credentials.is_connection_file(given)
                url, token = credentials.read_connection(given) if in_file else (given, self._given_token())
                if not token:
                    raise AuthError(
                        'Set GPUMUSTER_TOKEN to the token of the cluster. "gpumuster serve" prints the line.'
                    )
                with closing(Client(url, token)) as client:
                    return self._join_once(client), client
            except UnavailableError as error:
                if time.monotonic() >= deadline:
                    raise
                if told != (told := str(error)):
                    log.info("Waiting for the cluster. %s", error)
            time.sleep(1)

    def _given_token(self) -> str | None:
        file = self._settings.token_file
        by_option = "token_file" in self._orders.settings  # Which then comes before a variable.
        return (
            credentials.read_token(file) if file and (by_option or not self._settings.token) else self._settings.token
        )

    def _join_once(self, client: Client) -> subprocess.Popen[bytes]:
        cluster = client.get(ClusterInfo, "/v1/cluster")
        if cluster.ray_address is None:
            raise StateError(f'{client.url} uses a Ray cluster that it did not start. Add machines with "ray start".')
        if differing := {name: theirs for name, theirs in cluster.versions.items() if versions().get(name) != theirs}:
            facts = (f"{name} {theirs} there and {versions().get(name)} here" for name, theirs in differing.items())
            raise VersionError(f"Every node needs the same versions, but the cluster has {', '.join(facts)}.")
        if "host" in self._settings.model_fields_set:
            address = launch.own_address(self._settings.host)
        else:
            address = network.address_towards(urlsplit(f"//{cluster.ray_address}").hostname or "")

        def present() -> dict[int, str]:
            return {node.id: node.host for node in client.get(Topology, "/v1/topology").nodes if node.alive}

        before = present()
        ray, _ = self._start_ray(address, client.token, cluster.ray_address, set(before.values()))
        self._parent.tell(progress="Finding the GPUs")
        deadline = time.monotonic() + self._settings.start_timeout
        others = set(before)
        while len((alive := present().keys()) - others) < (len(self._settings.simulated_nodes) or 1):
            others &= alive  # One that was still listed from this machine's last time comes back under its old id.
            if time.monotonic() > deadline or ray.poll() is not None:
                raise UnavailableError(f"Ray has started, but the service cannot reach this machine at {address}.")
            time.sleep(0.2)
        return ray

    def _start_ray(
        self, address: str, token: str, head: str | None = None, hosts_in_use: set[str] | None = None
    ) -> tuple[subprocess.Popen[bytes], str]:
        self._parent.tell(progress="Starting Ray")
        simulated = launch.simulated_hosts(self._settings.simulated_nodes, hosts_in_use or set())
        orders = launch.RayOrders(
            address, self._folder, head, simulated, os.environ.get("HOME", str(Path.home())), self._orders.settings
        )
        env = launch.embedded_variables(os.environ, orders, token)
        for_nodes = self._settings.model_dump(include={"tensor_memory", "node_ports"}, exclude_none=True)
        env |= {f"GPUMUSTER_{name.upper()}": str(value) for name, value in for_nodes.items()}
        return self._start("gpumuster_service.ray_side.embedded", "Ray", orders, env, [])

    def _start(
        self, module: str, what: str, orders: object, env: dict[str, str], descriptors: list[int]
    ) -> tuple[subprocess.Popen[bytes], Any]:
        child = processes.Child(module, orders, log=self._log, env=env, pass_fds=descriptors)
        try:
            return child.process, child.await_ready(what, self._settings.start_timeout)
        except UnavailableError as error:
            raise UnavailableError(f"{error}{self._last_words()}") from None

    def _stop_service(self) -> None:
        """Give it time to release the groups, whose ranks may be on other machines."""
        if self._service:
            self._service.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._service.wait(self._settings.grace)

    def _last_words(self) -> str:
        lines = (self._folder / "gpumuster.log").read_text(errors="replace").splitlines()[-15:]
        return "".join(f"\n  {line}" for line in lines)


def main() -> None:
    parent = processes.Parent()
    orders = codec.decode(Orders, parent.orders)
    processes.adopt_orphans()
    with suppress(ValueError):  # Every client's connection takes a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    threading.Thread(target=_stop_with, args=(parent,), daemon=True).start()
    temporary = tempfile.gettempdir()
    folder = Path(
        tempfile.mkdtemp(prefix="gm-", dir=temporary if len(temporary) <= _LONGEST_TEMPORARY_FOLDER else "/tmp")
    )
    try:
        with ExitStack() as stack:
            supervisor = Supervisor(parent, orders, folder, stack)
            if orders.join:
                supervisor.join(orders.join)
            if orders.only_head:
                supervisor.head()
            supervisor.serve()
    except Error as error:
        if not parent.tell(error=error.to_problem()):
            log.error("%s", error)
        sys.exit(1)
    finally:
        _ignore_signals()
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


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


def _first_to_end(*children: subprocess.Popen[bytes] | None) -> subprocess.Popen[bytes]:
    """Orphans that end meanwhile are collected, since this process has adopted them."""
    ours = {child.pid: child for child in children if child}
    while True:
        pid, status = os.wait()
        if pid in ours:
            ours[pid].returncode = os.waitstatus_to_exitcode(status)
            return ours[pid]


def _end_descendants() -> None:
    processes.end_all(partial(processes.descendants, psutil.Process()))
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _stop_with(parent: processes.Parent) -> None:
    """The kernel's own notice would come when the thread that started us ends, and that may be any thread."""
    while parent.alive:
        time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _stop(*_: object) -> NoReturn:
    _ignore_signals()
    sys.exit(0)


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
