"""Builds the emulation, and gives the environment in which a process finds emulated GPUs.

python tests/emulation/machine.py COMMAND...   runs a command on the first machine of an emulated cluster
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = HERE / "native"
BUILD = Path(sys.prefix, "emulated-cuda", metadata.version("torch"))
# Without optimization, an operation on a small tensor takes three times as long.
COMPILER = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", "-fPIC", "-Werror=return-type"]


def build():
    """It takes about a minute on two cores, and is done again only for sources that have changed."""
    BUILD.mkdir(parents=True, exist_ok=True)
    torch = Path(find_spec("torch").origin).parent
    includes = ["-isystem", torch / "include", "-isystem", sysconfig.get_path("include")]
    shared = " ".join(COMPILER).encode() + b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.h")))

    def compiled(source):
        target = BUILD / f"{source.stem}-{hashlib.sha256(shared + source.read_bytes()).hexdigest()[:12]}.o"
        if not target.exists():
            subprocess.run([*COMPILER, *includes, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sorted(SOURCES.glob("*.cpp"))))
    stamp = BUILD / "linked"
    if stamp.exists() and stamp.read_text() == str(objects):
        return
    (driver,) = (path for path in objects if path.name.startswith("driver"))
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run([*COMPILER, "-shared", driver, f"-Wl,-soname,{name}", "-o", BUILD / name], check=True)
    libraries = [BUILD / "libcuda.so.1", f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    link = [*COMPILER, "-shared", *(path for path in objects if path != driver), *libraries]
    subprocess.run([*link, f"-Wl,-rpath,{torch / 'lib'}", "-o", BUILD / "emulated_cuda.so"], check=True)
    stamp.write_text(str(objects))


def environment(machine):
    """This process's environment, as it would be on the machine with that number."""
    host, (_, gpus) = f"emulated-{machine}", cluster_shape()
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    for name, folders in {"PYTHONPATH": [HERE / "startup", BUILD], "LD_LIBRARY_PATH": [BUILD]}.items():
        env[name] = os.pathsep.join(dict.fromkeys([*map(str, folders), *filter(None, env.get(name, "").split(":"))]))
    uuids = (f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{host}/{index}')}" for index in range(gpus))
    return env | {"EMULATED_HOST": host, "EMULATED_GPUS": ",".join(uuids)}


def cluster_shape():
    """How many machines there are, and how many GPUs each has."""
    machines, gpus = os.environ.get("EMULATED_CLUSTER", "2x4").split("x")
    return int(machines), int(gpus)


def is_emulated():
    return "EMULATED_GPUS" in os.environ


if __name__ == "__main__":
    build()
    os.execvpe(sys.argv[1], sys.argv[1:], environment(0))
