"""Compiles a cell for the ranks, and finds the names that it needs from the notebook."""

import ast
import dis
import hashlib
import io
import linecache
import tokenize
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from gpumuster_core.serialization.bytecode import names_in
from gpumuster_workers.rank.cells import LAST_VALUE, Cell

_BRANCHING = (ast.If, ast.For, ast.AsyncFor, ast.While, ast.Try, ast.TryStar, ast.Match)
_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.DEDENT, tokenize.ENDMARKER)


class Compiled(NamedTuple):
    """A cell, the names that it `reads` before it binds them, and those for which that depends on a branch."""

    cell: Cell
    reads: frozenset[str]
    may_read: frozenset[str]


def compile_cell(body: str) -> Compiled:
    """Raises SyntaxError. Lines are counted as the notebook shows them, where the first holds the magic."""
    source = f"\n{body}"
    file = f"<%%ranks cell {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    statements = ast.parse(source, file).body
    reads: set[str] = set()
    may_read: set[str] = set()
    always: set[str] = set()
    perhaps: set[str] = set()
    for statement in statements:
        code = _compile([statement], file)
        reads |= set(names_in(code).used) - perhaps
        may_read |= {*names_in(code).used, *_named_by(code, "LOAD_NAME")} - always
        stored = _named_by(code, "STORE_NAME", "STORE_GLOBAL")
        perhaps |= stored
        if not isinstance(statement, _BRANCHING):
            always |= stored

    last = statements[-1] if statements else None
    if isinstance(last, ast.Expr) and not _ends_in_semicolon(source):
        assignment = ast.Assign([ast.Name(LAST_VALUE, ast.Store())], last.value)
        statements[-1] = ast.fix_missing_locations(ast.copy_location(assignment, last))
    code = _compile(statements, file)
    cell = Cell(code, frozenset(always), frozenset(perhaps | names_in(code).assigned))
    return Compiled(cell, frozenset(reads), frozenset(may_read - reads))


def carrier_of(names: Iterable[str], cell: Cell, notebook: dict[str, Any]) -> FunctionType:
    """A function of the notebook that mentions these globals, so that they travel as those of any function do."""
    definition = compile(f"lambda: [{', '.join(sorted(names))}]", cell.code.co_filename, "eval")
    code = next(constant for constant in definition.co_consts if isinstance(constant, CodeType))
    attributes = tuple(sorted(names_in(cell.code).mentioned))  # They say which submodules must be imported.
    return FunctionType(code.replace(co_qualname="the cell", co_names=code.co_names + attributes), notebook)


def _compile(statements: list[ast.stmt], file: str) -> CodeType:
    code: CodeType = compile(ast.Module(statements, []), file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    return code


def _named_by(code: CodeType, *operations: str) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname in operations}


def _ends_in_semicolon(source: str) -> bool:
    tokens = [token for token in tokenize.generate_tokens(io.StringIO(source).readline) if token.type not in _LAYOUT]
    return tokens[-1].string == ";"
