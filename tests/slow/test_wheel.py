"""The package as users install it."""

import os
import sys
import sysconfig

from support.programs import ROOT, output_of


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    (wheel,) = tmp_path.glob("*.whl")
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", wheel)
    # The dependencies are borrowed. The link to the checkout is not, since a borrowed folder's .pth files are not read.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    found = output_of(python, "-c", "import gpumuster_service as s; print(s.__file__)", **options)
    assert found.startswith(str(packages))

    shown = output_of("bash", "-c", '"$0" -m gpumuster demo 2>&1', python, **options)
    for expected in ("8 of them simulated", "tensor([36])", "(80, 5)", "[375, 376, 377, 378, 379]]"):
        assert expected in shown
    assert not [line for line in shown.splitlines() if "ray" in line.lower() and line != "Starting Ray..."]
