"""A real SLURM of two nodes with four pretend GPUs each, on this machine. It needs root."""

import os
import secrets
import shutil
import socket
import stat
import subprocess
from contextlib import ExitStack, contextmanager

from support.waiting import eventually, require


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def configuration(folder):
    controller, *nodes = free_ports(3)
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "test",
        "SlurmUser": "root",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": controller,
        "AuthInfo": f"socket={folder}/munge",
        "GresTypes": "gpu",
        "MpiDefault": "none",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "SlurmdParameters": "config_overrides",  # The nodes claim more CPUs than this machine may have.
        "DefMemPerCPU": 1000,
        "TaskPlugin": "task/none",
        "StateSaveLocation": folder / "saved",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmdSpoolDir": folder / "%n",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    has = "CPUs=8 Gres=gpu:4 RealMemory=16000"
    for number, port in enumerate(nodes):
        lines.append(f"NodeName=gpu{number} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} {has}")
    return "\n".join([*lines, "PartitionName=main Nodes=ALL Default=YES\n"])


@contextmanager
def slurm(folder):
    """Yields the environment in which srun and sbatch reach it."""
    require(os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "srun", "munged"))), "root, and SLURM")
    (folder / "slurm.conf").write_text(configuration(folder))
    with (folder / "gres.conf").open("w") as devices:
        for node in range(2):
            for gpu in range(4):
                os.mknod(folder / f"node{node}-nvidia{gpu}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
            devices.write(f"NodeName=gpu{node} Name=gpu File={folder}/node{node}-nvidia[0-3]\n")
    (key := folder / "munge.key").touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.callback(daemon.kill)

        files = [
            f"--{option}={folder}/munge{end}"
            for option, end in (("socket", ""), ("pid-file", ".pid"), ("seed-file", ".seed"))
        ]
        start("munged", "--foreground", "--force", f"--key-file={key}", *files)
        eventually((folder / "munge").exists)
        start("slurmctld", "-D")
        for node in ("gpu0", "gpu1"):
            start("slurmd", "-D", "-N", node)
        idle = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
        eventually(lambda: subprocess.run(idle, env=env, capture_output=True, text=True).stdout == "2\n")
        yield env
