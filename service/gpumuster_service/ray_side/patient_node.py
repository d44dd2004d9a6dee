"""A Ray node that may take any time to start. The supervisor ends it at `start_timeout`."""

import re
import socket
import time
from contextlib import suppress
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.exceptions import GetTimeoutError, RpcError

from gpumuster_core.errors import UnavailableError
from gpumuster_core.system.processes import describe_exit

AGENT_PORTS = ("runtime_env_agent_port", "dashboard_agent_listen_port", "metrics_agent_port", "metrics_export_port")

_ERROR_LINE = re.compile(r"^\[\S+ \S+ [EC] .*", re.MULTILINE)  # [date time level ...] message


class PatientNode(Node):
    """Gets round the two time limits that Ray has no setting for, and that a loaded machine misses."""

    def __init__(self, params: RayParams, *, head: bool) -> None:
        # A raylet aborts if its agents take over 15 s to say which ports they chose. Given the ports, it does not wait.
        self._reserved_ports = []
        for name in AGENT_PORTS:
            if not getattr(params, name):
                reserved = _reserve_port(ipv6=":" in str(params.node_ip_address))
                self._reserved_ports.append(reserved)
                params.update(**{name: reserved.getsockname()[1]})
        super().__init__(params, head=head, shutdown_at_exit=True, spawn_reaper=True)

    def start_ray_processes(self) -> None:
        """Return once the raylet has registered. `Node` waits for that next, but for only 30 s."""
        # Ray does not pass this one port on to the raylet, which therefore still waits for the agent's file.
        port_file = Path(self.get_session_dir_path(), f"dashboard_agent_listen_port_{self._node_id}")
        port_file.write_text(str(self._ray_params.dashboard_agent_listen_port))
        super().start_ray_processes()  # type: ignore[no-untyped-call]
        while not self._is_registered():
            for name, process in self.dead_processes():
                if name in ("raylet", "gcs_server"):
                    ending = describe_exit(process.returncode)
                    raise UnavailableError(f"Ray's {name} {ending} while it was starting.{self._first_error(name)}")
            time.sleep(0.05)

    def _is_registered(self) -> bool:
        """Ray's own `get_node` would wait for the node, also after its raylet has ended."""
        with suppress(RpcError, GetTimeoutError):
            known = self.get_gcs_client().get_all_node_info(timeout=5)
            return any(node_id.hex() == self._node_id for node_id in known)
        return False

    def _first_error(self, name: str) -> str:
        """From that process's log. Simulated nodes share a folder and start in turn, so the last log made is ours."""
        logs = sorted(Path(self.get_logs_dir_path()).glob(f"{name}*.out"), key=lambda log: (len(log.name), log.name))
        found = _ERROR_LINE.search(logs[-1].read_text(errors="replace")) if logs else None
        return f"\n  {found[0]}" if found else ""


def _reserve_port(*, ipv6: bool) -> socket.socket:
    """A socket that is bound but never listens.

    Linux then gives its port to nobody who asks for a free one, but a server that names the port can still have it.
    """
    reserved = socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("", 0))
    return reserved
