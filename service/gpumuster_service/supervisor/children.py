"""Starting the supervisor's processes, waiting for them, and ending them."""

import os
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from gpumuster_core.config import credentials
from gpumuster_core.config.launch_spec import LaunchSpec
from gpumuster_core.config.settings import Settings
from gpumuster_core.errors import UnavailableError
from gpumuster_core.system import processes
from gpumuster_service import launch


class Children:
    """They share one temporary folder and one log. What is put on `stack` is undone before they are ended."""

    def __init__(self, parent: processes.Parent, spec: LaunchSpec, folder: Path, stack: ExitStack) -> None:
        self.parent = parent
        self.spec = spec
        self.settings = Settings.read(**spec.settings)
        self.folder = folder
        self.stack = stack
        self._log: IO[bytes] = stack.enter_context((folder / "gpumuster.log").open("ab", 0))

    def given_token(self) -> str | None:
        file = self.settings.token_file
        by_option = "token_file" in self.spec.settings  # Which then comes before a variable.
        return credentials.read_token(file) if file and (by_option or not self.settings.token) else self.settings.token

    def start_ray(
        self, address: str, token: str, head: str | None = None, hosts_in_use: set[str] | None = None
    ) -> tuple[subprocess.Popen[bytes], str]:
        self.parent.tell(progress="Starting Ray")
        simulated = launch.simulated_hosts(self.settings.simulated_nodes, hosts_in_use or set())
        spec = launch.RayLaunchSpec(
            address, self.folder, head, simulated, os.environ.get("HOME", str(Path.home())), self.spec.settings
        )
        env = launch.start_limits(self.settings.start_timeout) | launch.embedded_variables(os.environ, spec, token)
        for_nodes = self.settings.model_dump(include={"tensor_memory", "node_ports"}, exclude_none=True)
        env |= {f"GPUMUSTER_{name.upper()}": str(value) for name, value in for_nodes.items()}
        return self.start("gpumuster_service.ray_side.embedded", "Ray", spec, env, [])

    def start(
        self, module: str, what: str, spec: object, env: dict[str, str], descriptors: list[int]
    ) -> tuple[subprocess.Popen[bytes], Any]:
        child = processes.Child(module, spec, log=self._log, env=env, pass_fds=descriptors)
        try:
            return child.process, child.await_ready(what, self.settings.start_timeout)
        except UnavailableError as error:
            raise UnavailableError(f"{error}{self.last_words()}") from None

    def last_words(self) -> str:
        lines = (self.folder / "gpumuster.log").read_text(errors="replace").splitlines()[-15:]
        return "".join(f"\n  {line}" for line in lines)


def first_to_end(*children: subprocess.Popen[bytes] | None) -> subprocess.Popen[bytes]:
    """Orphans that end meanwhile are collected, since this process has adopted them."""
    ours = {child.pid: child for child in children if child}
    while True:
        pid, status = os.wait()
        if pid in ours:
            ours[pid].returncode = os.waitstatus_to_exitcode(status)
            return ours[pid]


def end_descendants() -> None:
    processes.end_all(partial(processes.descendants, psutil.Process()))
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
