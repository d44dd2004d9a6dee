"""Builds the compiled data path, as hatchling's build hook or, when run as a script, in place in the checkout."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

CORE = Path(__file__).resolve().parent / "core"
MODULE = "gpumuster_core/_compiled.abi3.so"
# The sources keep to the stable ABI of Python 3.11, so one wheel serves that version and all later ones.
PYTHON_AND_ABI = "cp311-abi3"
# A fused multiply and add would round otherwise than the Python path does.
# A square root that may set errno could not become vector code.
ARITHMETIC = ["-ffp-contract=off", "-fno-math-errno"]
FLAGS = ["-std=gnu11", "-O3", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden", *ARITHMETIC]


class BuildError(Exception):
    """Why the module cannot be built here, and what to do about it."""


def compile_module(output: Path) -> None:
    if sys.platform != "linux":
        raise BuildError(f"It needs Linux, and this is {sys.platform}.")
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise BuildError(f"There is no Python.h in {headers}. Install Python's headers, such as Debian's python3-dev.")
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    flags = [*FLAGS, "-isystem", str(headers), *shlex.split(os.environ.get("CFLAGS", ""))]
    sources = sorted(map(str, CORE.glob("compiled/*.c")))
    try:
        subprocess.run([*compiler, *flags, *sources, "-o", str(output)], check=True)
    except OSError as error:
        raise BuildError(f"Cannot run {compiler[0]}: {error.strerror}. Install a C compiler, or set CC.") from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{compiler[0]} exited with {error.returncode}. Its messages are above.") from None


def build(target: Path) -> bool:
    """Say whether `target` was built. If not, an older one is removed, since it may not fit the Python code."""
    try:
        # Running processes may have the old file mapped, so it is replaced and never written to.
        with TemporaryDirectory(prefix=".build-", dir=target.parent) as folder:
            fresh = Path(folder, target.name)
            compile_module(fresh)
            fresh.replace(target)
    except BuildError as error:
        target.unlink(missing_ok=True)
        failure = f"gpumuster's compiled data path was not built. {error}"
        if os.environ.get("GPUMUSTER_REQUIRE_COMPILED", "") not in ("", "0"):
            sys.exit(f"Error: {failure} To go on without it, unset GPUMUSTER_REQUIRE_COMPILED.")
        print(f"Warning: {failure} gpumuster will use its slower Python path.", file=sys.stderr)
        return False
    return True


def get_build_hook() -> type:
    """hatchling calls this. It is imported only here, so that the script also runs where it is not installed."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class CompiledDataPath(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            if version == "editable":
                build(CORE / MODULE)
                return
            self.folder = TemporaryDirectory()
            module = Path(self.folder.name, Path(MODULE).name)
            if build(module):
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"{PYTHON_AND_ABI}-{platform}")
                build_data["force_include"][str(module)] = MODULE

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            if version != "editable":
                self.folder.cleanup()

    return CompiledDataPath


if __name__ == "__main__":
    build(CORE / MODULE)
