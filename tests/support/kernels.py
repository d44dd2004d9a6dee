"""A real Jupyter kernel, driven as a notebook's front end does it."""

import sys
from dataclasses import dataclass

import nbformat
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from support.programs import EXAMPLES

_SECONDS = 120


@dataclass
class Shown:
    """What a cell has put below itself."""

    printed: str = ""
    displayed: str = ""
    value: str | None = None
    error: str | None = None


class _OwnPython(KernelManager):
    """Whatever kernels the user has installed."""

    @property
    def kernel_spec(self):
        return KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


class Kernel:
    def __init__(self, folder, env):
        self._manager = _OwnPython(connection_file=str(folder / "kernel.json"))
        self._manager.start_kernel(cwd=folder, env={**env, "IPYTHONDIR": str(folder / "ipython")})
        self._connect()

    def _connect(self):
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(_SECONDS)

    def attempt(self, source, interrupt_when=None):
        """`interrupt_when` is asked whenever the cell has shown more."""
        shown = Shown()

        def take(message):
            nonlocal interrupt_when
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                shown.printed += content["text"]
            elif kind in ("display_data", "update_display_data"):
                shown.displayed += content["data"]["text/plain"] + "\n"
            elif kind == "execute_result":
                shown.value = content["data"]["text/plain"]
            elif kind == "error":
                shown.error = "\n".join(content["traceback"])
            if interrupt_when and interrupt_when(shown):
                interrupt_when = None
                self._manager.interrupt_kernel()

        self._client.execute_interactive(source, output_hook=take, timeout=_SECONDS, stop_on_error=False)
        return shown

    def run(self, source):
        shown = self.attempt(source)
        assert shown.error is None, shown.error
        return shown

    def restart(self):
        self._client.stop_channels()
        self._manager.restart_kernel(now=True)
        self._connect()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)


def drive_the_example(kernel):
    """It trains, is interrupted, changes the class, goes on with the same weights, and returns after a restart."""
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    nbformat.validate(notebook)
    cells = {cell.id: cell.source for cell in notebook.cells if cell.cell_type == "code"}
    unused = set(cells)

    def run(*names):
        unused.difference_update(names)
        return [kernel.run(cells[name]) for name in names][-1]

    def weights():
        return kernel.run("%%ranks group\n[p.tolist() for p in model.parameters()]").value

    def steps_and_loss():
        words = run("look").value.strip("'").split()
        assert words[:2] == ["[rank", "0]"]
        return int(words[3]), float(words[-1])

    run("connect", "group", "define", "make")
    assert not weights().startswith("[ranks 0-1]")
    untrained = steps_and_loss()[1]
    assert "[rank 0] step 100: loss" in run("steps", "train").printed
    assert weights().startswith("[ranks 0-1]")

    kernel.run("steps = 10**9")
    stopped = kernel.attempt(cells["train"], interrupt_when=lambda shown: "step 150" in shown.printed)
    assert stopped.error == "KeyboardInterrupt: The cell was cancelled."
    assert steps_and_loss()[0] >= 150
    # Wherever that interruption fell, the worst place is this one: the old wrapper still expects a backward pass.
    halfway = cells["train"].replace("loss.backward()", "raise RuntimeError('halfway')")
    assert "RuntimeError: halfway" in kernel.attempt(halfway).error
    run("steps", "train")
    before, (steps, _) = weights(), steps_and_loss()

    assert "Dropout" in run("redefine", "move").value
    assert weights() == before
    run("steps", "train")
    after = weights()
    assert after != before and after.startswith("[ranks 0-1]")

    kernel.restart()
    run("connect", "group")
    assert weights() == after
    later, loss = steps_and_loss()
    assert later == steps + 100 and loss < untrained / 5
    assert run("fetch").value == "['hidden.weight', 'hidden.bias', 'out.weight', 'out.bias']"
    run("close")
    assert not unused
