"""Which path a process takes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpumuster_core.compiled import core

MODULE = Path(core.__file__) if core else None


def describe(**variables):
    source = "from gpumuster_core import compiled; print(compiled.describe())"
    done = subprocess.run([sys.executable, "-c", source], env=os.environ | variables, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_module_that_cannot_be_loaded_leaves_the_python_path_and_says_why(tmp_path):
    copy = shutil.copytree(MODULE.parent, tmp_path / "gpumuster_core")
    assert describe(PYTHONPATH=str(tmp_path)) == "compiled\n"
    (copy / MODULE.name).write_bytes(b"built for something else" * 10)
    assert describe(PYTHONPATH=str(tmp_path)).startswith(f"Python ({copy / MODULE.name}: ")


@pytest.mark.parametrize("given", ["-1", "soon", "10001"])
def test_a_bad_length_of_the_spin_is_refused(given):
    assert f"GPUMUSTER_SPIN_MICROSECONDS is {given!r}, and must be" in describe(GPUMUSTER_SPIN_MICROSECONDS=given)


def test_under_the_sanitizers_it_is_the_sanitized_module_that_is_tested():
    assert (b"__asan_init" in MODULE.read_bytes()) == ("ASAN_OPTIONS" in os.environ)
