"""The process that holds this machine's Ray nodes.

It uses Ray's `Node` and not `ray start`, which cannot keep a second node on loopback.
"""

import os
import sys
import time

import ray._private.utils
from ray._private.parameter import RayParams

from gpumuster_core import codec
from gpumuster_core.config.settings import Settings
from gpumuster_core.errors import Error
from gpumuster_core.models import SIMULATED_LABEL
from gpumuster_core.system.memory import memory
from gpumuster_core.system.network import port_range
from gpumuster_core.system.processes import Parent
from gpumuster_service.launch import NUMBER_LABEL, RayLaunchSpec
from gpumuster_service.ray_side.patient_node import AGENT_PORTS, PatientNode
from gpumuster_workers.node import probe

_LEAST_SIMULATED_CPUS = 8  # So that a laptop can try `cpus_per_rank` too.
_PORTS = ("node_manager_port", "object_manager_port", *AGENT_PORTS)


def granted_cpus() -> int:
    """The fewest that the affinity mask, the cgroup and SLURM allow."""
    slurm = os.environ.get("SLURM_CPUS_ON_NODE", "")
    allowed = [len(os.sched_getaffinity(0)), int(ray._private.utils.get_num_cpus())]
    return max(1, min(allowed + ([int(slurm)] if slurm.isdigit() else [])))


def start_node(spec: RayLaunchSpec, head: str | None, gpus: int, simulated: int | None, ports: range) -> PatientNode:
    cpus, settings = granted_cpus(), Settings.read(**spec.settings)
    pretends = simulated is not None and "SLURM_CPUS_ON_NODE" not in os.environ
    params = RayParams(
        node_ip_address=spec.address,
        gcs_address=head,
        num_cpus=max(_LEAST_SIMULATED_CPUS, cpus // len(spec.simulated)) if pretends else cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # Told nothing, Ray may ask a cloud metadata address about TPUs.
        labels={} if simulated is None else {SIMULATED_LABEL: "true", NUMBER_LABEL: str(simulated)},
        # Rows never pass through Ray's object store. The inputs of runs and collectives do, and spill if they must.
        object_store_memory=max(
            100 << 20, min(memory()[0] // 20, 2 << 30, ray._private.utils.get_shared_memory_bytes())
        ),
        temp_dir=str(spec.folder),
        env_vars={"HOME": spec.users_home},
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
    )
    if head is None:
        params.update(include_dashboard=settings.dashboard, gcs_server_port=settings.ray_port)
        params.update(dashboard_host=spec.address, dashboard_port=settings.dashboard_port if settings.dashboard else 0)
    if ports:
        params.update(**dict(zip(_PORTS, ports, strict=False)))
        params.update(min_worker_port=ports[len(_PORTS)], max_worker_port=ports[-2])
        os.environ["DASHBOARD_METRIC_PORT"] = str(ports[-1])
    return PatientNode(params, head=head is None)


def main() -> None:
    parent = Parent()
    parent.share_fate()
    spec = codec.decode(RayLaunchSpec, parent.spec)
    wanted: dict[int | None, int] = dict(spec.simulated.items()) or {None: probe.count_gpus()}
    head, nodes = spec.head, []
    ports = port_range(Settings.read(**spec.settings).node_ports)
    each = len(ports) // 2 // len(wanted)
    for number, (simulated, gpus) in enumerate(wanted.items()):
        try:
            nodes.append(start_node(spec, head, gpus, simulated, ports[number * each :][:each]))
        except Error as error:
            parent.tell(error=error.to_problem())
            sys.exit(1)
        head = head or nodes[0].gcs_address
    parent.tell(ready=head)
    # A head goes on without its simulated companions, so that losing one is like losing a machine.
    vital = ("raylet", "gcs_server")
    while not any(name in vital for name, _ in nodes[0].dead_processes()):
        time.sleep(0.5)
    sys.exit(1)


if __name__ == "__main__":
    main()
