"""Sends a `%%ranks` cell to a group, and shows what comes of it."""

import re
from typing import Any

from IPython.core.magic import no_var_expand

from gpumuster._group import Group
from gpumuster._notebook import merging
from gpumuster._notebook.compiling import Compiled, carrier_of, compile_cell
from gpumuster._run import function_request
from gpumuster_core.errors import Error, InvalidError
from gpumuster_core.serialization import pickling
from gpumuster_core.serialization.shipment import Call
from gpumuster_workers.rank import cells

_FLAG = re.compile(r"(?:^|\s)--ranks(?:[=\s]+(\S+))?")
_SPANS = re.compile(r"\d{1,6}(-\d{1,6})?(,\d{1,6}(-\d{1,6})?)*")
_OUR_FRAME = re.compile(r'  File "[^"]*gpumuster_workers/rank/cells\.py".*\n(?:    .*\n)*')
_USAGE = "Start the cell with '%%ranks group', or for some ranks with '%%ranks group --ranks 0,2-3'."


class _Shown(str):
    """IPython shows it without quotes."""

    def __repr__(self) -> str:
        return str(self)


def register(shell: Any) -> None:
    def ranks(line: str, body: str) -> _Shown | None:
        """Run this cell on a group's ranks, in globals that last.

        %%ranks group
        %%ranks group --ranks 0,2-3
        %%ranks group.options(timeout=60)

        The notebook's variables that the cell reads are sent along, unless a cell has assigned them on those ranks.
        """
        try:
            text = _execute(_chosen_group(line, shell), compile_cell(body), shell)
        except (Error, KeyboardInterrupt) as error:
            _hide_our_frames(error)
            raise
        return _Shown(text) if text else None

    shell.register_magic_function(no_var_expand(ranks), "cell")


def _chosen_group(line: str, shell: Any) -> Group:
    flag, expression = _FLAG.search(line), _FLAG.sub("", line).strip()
    if not expression:
        raise InvalidError(f"The cell names no group. {_USAGE}")
    group = shell.ev(expression)
    if not isinstance(group, Group):
        raise InvalidError(f"{expression} is a {type(group).__name__}, not a Group. {_USAGE}")
    if not flag:
        return group
    spans = [[int(end) for end in span.split("-")] for span in flag[1].split(",")] if _is_spans(flag[1]) else []
    if not spans or any(span[0] > span[-1] for span in spans):
        raise InvalidError(f"{flag[0].strip()!r} does not list ranks. {_USAGE}")
    return group.options(ranks=[rank for span in spans for rank in range(span[0], span[-1] + 1)])


def _is_spans(text: str | None) -> bool:
    return bool(text and _SPANS.fullmatch(text))


def _execute(group: Group, compiled: Compiled, shell: Any) -> str:
    ranks = group._options.ranks or range(group.world_size)
    carrier = carrier_of(_names_to_send(group, compiled, shell), compiled.cell, shell.user_global_ns)
    arguments = Call(cells.spare_own_names), carrier, compiled.cell
    request = function_request(cells.run_cell, arguments, {}, group._options)
    run = group._new_run()
    if not group._is_quiet:
        run._printer = merging.MergingPrinter(len(ranks))
    with run._cancelled_on_ctrl_c():
        run._start(request, wait=0)
        return merging.merged_values(dict(zip(ranks, run.result(), strict=True)))


def _names_to_send(group: Group, compiled: Compiled, shell: Any) -> set[str]:
    """The ranks ignore a value for a name of their own. But asking them first is cheaper than sending a large one."""
    notebook, hidden = shell.user_global_ns, shell.user_ns_hidden
    names = {n for n in compiled.reads | compiled.may_read if n not in hidden or hidden[n] is not notebook.get(n)}
    large = {name for name in names if name in notebook and not pickling.is_small(notebook[name])}
    if large:
        names -= frozenset.intersection(*group.options(quiet=True).run(cells.own_names))
    return names - {name for name in names & large & compiled.may_read if not pickling.can_pickle(notebook[name])}


def _hide_our_frames(error: BaseException) -> None:
    """The frames that matter are the cell's, and those are in the message."""
    lines = _OUR_FRAME.sub("", f"{type(error).__name__}: {str(error) or 'The cell was cancelled.'}").splitlines()
    error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
