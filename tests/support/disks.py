"""A small disk of a test's own, which it can fill."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

from support.waiting import require


@contextmanager
def small_disk(folder, size):
    folder.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "small", folder], check=False)
    require(mounted.returncode == 0, "the right to mount")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def full(folder):
    with (folder / "filler").open("wb", 0) as filler:
        with suppress(OSError):  # It only saves time, and fails if the service has written meanwhile.
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(folder).free - (1 << 20))
        filler.seek(0, os.SEEK_END)
        with suppress(OSError):
            while True:
                filler.write(bytes(4096))
    try:
        yield
    finally:
        (folder / "filler").unlink()
