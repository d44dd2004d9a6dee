"""hatch_build.py, on a copy whose C source is a stub. tests/slow/test_wheel.py builds the real one."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig

import pytest

from support.programs import BIN, ROOT, output_of, script
from support.waiting import require

MODULE = "core/gpumuster_core/_compiled.abi3.so"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    require(shutil.which("cc"), "a C compiler")
    for name in ("CC", "CFLAGS", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("hatch_build.py", "Makefile"):
        shutil.copy(ROOT / name, tmp_path)
    script(tmp_path, "#ifndef ANSWER\n#define ANSWER 1\n#endif\n", "core/compiled/stub.h")
    source = '#include "stub.h"\n__attribute__((visibility("default"))) int answer(void) { return ANSWER; }\n'
    script(tmp_path, source, "core/compiled/stub.c")
    script(tmp_path, "stale", MODULE)
    return tmp_path


def build(checkout, **variables):
    """Without site packages, since `make demo` installs no hatchling."""
    command = [sys.executable, "-S", checkout / "hatch_build.py"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def beside_the_module(checkout):
    return list((checkout / MODULE).parent.iterdir())


def test_the_module_is_built_with_the_users_flags_and_whoever_has_the_old_one_open_keeps_it(checkout):
    with (checkout / MODULE).open() as old:
        done = build(checkout, CC="cc -Wall", CFLAGS="-DANSWER='6 * 7'")
        assert (done.returncode, done.stderr, old.read()) == (0, "", "stale")
    assert ctypes.CDLL(str(checkout / MODULE)).answer() == 42
    assert beside_the_module(checkout) == [checkout / MODULE]


@pytest.mark.parametrize(("required", "code", "start"), [("", 0, "Warning"), ("0", 0, "Warning"), ("1", 1, "Error")])
@pytest.mark.parametrize(
    ("variables", "why"), [({"CC": "no-such-cc"}, "Cannot run no-such-cc"), ({"CFLAGS": "-DANSWER=["}, "cc exited")]
)
def test_a_failed_build_says_why_and_removes_the_stale_module(checkout, variables, why, required, code, start):
    done = build(checkout, GPUMUSTER_REQUIRE_COMPILED=required, **variables)
    assert done.returncode == code
    assert f"{start}: gpumuster's compiled data path was not built. {why}" in done.stderr
    assert beside_the_module(checkout) == []


def test_other_systems_and_a_python_without_headers_get_a_warning(checkout, monkeypatch, capsys):
    build_in_process = runpy.run_path(str(checkout / "hatch_build.py"))["build"]
    with monkeypatch.context() as patch:
        patch.setattr(sysconfig, "get_path", lambda name: str(checkout))
        assert not build_in_process(checkout / MODULE)
        assert "There is no Python.h" in capsys.readouterr().err
        patch.setattr(sys, "platform", "darwin")
        assert not build_in_process(checkout / MODULE)
        assert "It needs Linux, and this is darwin." in capsys.readouterr().err


def test_an_editable_install_builds_in_place(checkout):
    hook = runpy.run_path(str(checkout / "hatch_build.py"))["get_build_hook"]()(str(checkout), {}, None, None, "", "")
    build_data = {}
    hook.initialize("editable", build_data)
    hook.finalize("editable", build_data, "")
    assert (ctypes.CDLL(str(checkout / MODULE)).answer(), build_data) == (1, {})


def test_make_rebuilds_when_a_source_changes_and_goes_on_without_a_compiler(checkout):
    require(shutil.which("make"), "make")
    module = checkout / MODULE

    def make(**variables):
        output_of("make", f"BIN={BIN}", MODULE, cwd=checkout, env=os.environ | variables)

    module.unlink()
    make()
    make(CC="no-such-cc")
    assert module.exists()
    later = module.stat().st_mtime + 1
    os.utime(checkout / "core/compiled/stub.h", (later, later))
    make(CC="no-such-cc")
    assert not module.exists()
