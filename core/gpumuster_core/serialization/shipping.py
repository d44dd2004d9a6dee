"""Carries the user's own source files to nodes that lack them, along with the value that needs them."""

import dis
import hashlib
import importlib
import linecache
import os
import pickle
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

from gpumuster_core import limits, text
from gpumuster_core.errors import FileError, InvalidError, LimitError, NotFoundError, VersionError
from gpumuster_core.serialization import definitions, pickling, scopes
from gpumuster_core.serialization.bytecode import names_in
from gpumuster_core.serialization.shipment import Shipment, script_globals
from gpumuster_core.wire.frames import Frame

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

Files = dict[str, bytes]
Trees = dict[str, Files]
"""Files by relative path, under the folder that they have on the client."""

_OURS = {"gpumuster", "gpumuster_core", "gpumuster_workers", "gpumuster_service"}
_NOT_SHIPPED = {"__main__", "__mp_main__", *_OURS, *sys.stdlib_module_names}
_INSTALLED = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))
_SITES = {"site-packages", "dist-packages"}
_SEARCHING = frozenset({"globals", "eval", "exec"})

_forgotten: WeakSet[ModuleType] = WeakSet()
"""Modules that have been taken out of `sys.modules`, because their files were edited."""

_as_path = lru_cache(4096)(Path)


def require_same_python(client: str | None) -> None:
    if client != PYTHON:
        raise VersionError(
            f"The client runs Python {client} and the cluster runs Python {PYTHON}, and functions cannot be sent "
            f"between versions. Use Python {PYTHON} on the client. Tensors, collectives and launch work as they are."
        )


class _Script(NamedTuple):
    """What a run or a constructor learns about the client's script, besides the code that it mentions.

    Attributes:
        definitions: Pickles by name, from `definitions.collect`.
        defined: The names to which the value itself gives the client's values.
        is_searched: Whether the code may look for names in its globals, so that all must be there.
    """

    arguments: list[str]
    definitions: dict[str, bytes]
    defined: set[str]
    is_searched: bool


def pack(value: object, what: str, trees: Trees | None = None, *, defines: bool = True) -> Frame:
    """Pickle a value together with the user's modules that it refers to, and those that they import.

    With `defines`, as for a run or a constructor, the receiver's scope takes on the classes and globals as they are
    here. Without it, as for the arguments of a call, that scope keeps what it has.
    """
    code: set[Any] = set()
    shipment = pickling.new_shipment(defines=defines)
    frame = pickling.dump(value, what, code.add, shipment=shipment)
    script = _describe_script(shipment, code) if defines and value is not None else None
    files = {item.co_filename for item in code if isinstance(item, CodeType)}
    sources = {name: linecache.getlines(name) for name in files}
    trees = _merge(_follow(modules_of(code), sys.path), trees or {})
    return frame._replace(body=pickle.dumps((trees, sources, frame.body, script), 5))


def _describe_script(shipment: Shipment, code: set[Any]) -> _Script | None:
    """Adds the code of the script's other definitions to `code`."""
    if pickling.is_main_shared():
        return None
    is_searched = any(_SEARCHING.intersection(names_in(item).used) for item in code if isinstance(item, CodeType))
    return _Script(_arguments(), definitions.collect(script_globals(), code.add), shipment.defined, is_searched)


def _arguments() -> list[str]:
    """Those with which Jupyter started a kernel are no more the user's than Ray's are."""
    given = sys.argv[1:]
    is_kernel = hasattr(getattr(sys.modules.get("IPython"), "get_ipython", object)(), "kernel")
    return sys.argv[:1] if is_kernel and given == sys.orig_argv[len(sys.orig_argv) - len(given) :] else list(sys.argv)


def modules_of(code: Iterable[Any]) -> set[str]:
    """The modules that these modules, classes, functions and code objects need."""
    modules: set[str] = set()
    for item in code:
        if isinstance(item, CodeType):
            modules.update(_imports(item, ""))
        else:
            modules.add(item.__name__ if isinstance(item, ModuleType) else str(item.__module__))
    return modules


def script_files(arguments: Iterable[str], folder: Path) -> Files:
    """The Python scripts and `-m` modules of a command that lie under `folder`, and the modules that they import."""
    trees: Trees = {}
    previous = ""
    for argument in arguments:
        script = Path(os.path.normpath(folder / argument))
        if previous == "-m":
            trees = _merge(trees, _follow([argument, f"{argument}.__main__"], [str(folder)], loaded=False))
        elif argument.endswith(".py") and os.path.isfile(script):  # noqa: PTH113 - this one accepts any text
            source, imported = _read(script, script.stat().st_mtime_ns, "")
            trees = _merge(trees, {str(script.parent): {script.name: source}})
            trees = _merge(trees, _follow(imported, [str(script.parent)], loaded=False))
        previous = argument
    found = {Path(root, name): content for root, files in trees.items() for name, content in files.items()}
    return {path.relative_to(folder).as_posix(): data for path, data in found.items() if path.is_relative_to(folder)}


def folder_files(folder: Path) -> Files:
    """Everything under a folder but hidden folders, caches and virtual environments."""
    if not folder.is_dir():
        raise NotFoundError(f"The working_dir {folder} is not a folder on this machine.")
    files, size = {}, 0
    for parent, children, names in os.walk(folder):
        skipped = {c for c in children if c[0] == "." or c == "__pycache__" or Path(parent, c, "pyvenv.cfg").exists()}
        children[:] = set(children) - skipped
        for path in filter(Path.is_file, (Path(parent, name) for name in names)):
            size += path.stat().st_size
            if size > limits.CODE_BYTES:
                raise LimitError(
                    f"The working_dir {folder} holds more than {text.size(limits.CODE_BYTES)}. "
                    "Keep data outside it, where the nodes can read it."
                )
            try:
                files[path.relative_to(folder).as_posix()] = path.read_bytes()
            except OSError as error:
                raise FileError(f"Cannot read {path}: {error.strerror}. Move it out of the working_dir.") from None
    return files


class Unpacker:
    """The rank's side. Files that this node already has are used in place, and others are written under `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._lock = threading.Lock()
        self._known: Trees = {}
        self._folders: dict[str, Path] = {}

    def unpack(self, frame: Frame, sent: float | None = None) -> Any:
        """With the time at which it was `sent`, files that have been edited since are still used in place."""
        trees, sources, body, *rest = pickle.loads(frame.body)  # A function that came by REST has no script.
        for name, lines in sources.items():  # So that tracebacks show the lines of scripts and notebook cells.
            linecache.cache[name] = (0, None, lines, name)
        with self._lock:
            for root, files in trees.items():
                self._install(root, files, sent)
        try:
            value = pickling.load(frame._replace(body=body))
        finally:
            scopes.current().namespace().spared = frozenset()
        if rest and rest[0]:
            _take_on(rest[0])
        return value

    def folder(self, root: str) -> Path:
        """Where a folder of the client is on this node."""
        return self._folders.get(root) or _as_path(root)

    def _install(self, root: str, files: Files, sent: float | None) -> None:
        known = self._known.get(root, {})
        before = self._folders.get(root)
        if before and files.items() <= known.items() and all(os.access(f"{before}/{name}", os.R_OK) for name in files):
            return
        edited = [name for name, content in files.items() if known.get(name, content) != content]
        known = known | files
        folder = Path(root)
        if not (os.path.isdir(root) and _is_original(folder, known, sent)):  # noqa: PTH112
            folder = self._scratch / hashlib.sha256(os.fsencode(root)).hexdigest()[:12]
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in known.items():
                _write(folder, name, content)
        for name in edited:
            _drop_bytecode(folder / name)
        # A file that the rank has never imported may be one that only the client uses. It costs the others no state.
        loaded = set(map(_file_of, list(sys.modules.values()))) if edited else set()
        if before and (before != folder or any(str(before / name) in loaded for name in edited)):
            stale = {str(before / name) for name in known}
            for name, module in list(sys.modules.items()):
                if name not in _NOT_SHIPPED and _file_of(module) in stale:
                    _forgotten.add(sys.modules.pop(name))
        self._known[root], self._folders[root] = known, folder
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry not in (str(before), str(folder)))]
        importlib.invalidate_caches()


def _take_on(script: _Script) -> None:
    if scopes.group:
        sys.argv[:] = script.arguments
    main = scopes.current().namespace()
    main.offer(script.definitions, script.defined)
    for name, value in list(main.values.items()):  # Code that lasts is to use an edited module too.
        if type(value) is ModuleType and value in _forgotten and main.is_as_sent(name):
            with suppress(Exception):
                main.define(name, importlib.import_module(value.__name__))
    if script.is_searched:
        main.need(list(main.waiting))


def _is_original(folder: Path, files: Files, sent: float | None) -> bool:
    """Whether this is the client's own folder, and not an older copy or another folder with the same path."""
    differing = (folder / name for name, content in files.items() if not _holds(folder / name, content))
    if sent is None:
        return not any(differing)
    with suppress(OSError):
        has_any = not files or any((folder / name).exists() for name in files)
        # A file that has been removed shows in its folder's time.
        nearest = (next(found for found in (path, *path.parents) if found.exists()) for path in differing)
        return has_any and all(path.stat().st_ctime >= sent for path in nearest)
    return False


def _holds(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == content
    return False


def _write(folder: Path, name: str, content: bytes) -> None:
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InvalidError(f"The file name {name!r} leads out of its folder.")
    if not _holds(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o700 if content.startswith((b"#!", b"\x7fELF")) else 0o600)
        _drop_bytecode(path)


def _drop_bytecode(source: Path) -> None:
    """After an edit within the same second that keeps the size, it would pass for fresh."""
    with suppress(OSError):
        Path(cache_from_source(str(source))).unlink()


def _merge(first: Trees, second: Trees) -> Trees:
    return {root: first.get(root, {}) | second.get(root, {}) for root in first | second}


def _file_of(module: object) -> str | None:
    return getattr(module, "__dict__", {}).get("__file__")


def _follow(modules: Iterable[str], search: list[str], *, loaded: bool = True) -> Trees:
    """The sources of those modules that are the user's own, and of all that they import in turn."""
    trees: Trees = {}
    todo, seen, finder = list(modules), set(), _Finder(search, loaded=loaded)
    while todo:
        name = todo.pop()
        if not name or name in seen or name.partition(".")[0] in _NOT_SHIPPED:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        todo.append(parent)
        file = finder.find(name).file
        if not file:
            continue
        is_package = file.endswith("/__init__.py")
        relative = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
        if file.endswith("/" + relative):
            with suppress(OSError):
                path = _as_path(file)
                source, imported = _read(path, path.stat().st_mtime_ns, name if is_package else parent)
                trees.setdefault(file.removesuffix("/" + relative) or "/", {})[relative] = source
                todo += imported
    return trees


class _Found(NamedTuple):
    """A module's source file, and for a package the folders of its modules. Both are empty unless it is the user's."""

    file: str | None = None
    folders: Sequence[str] = ()


class _Finder:
    """Finds the user's modules without importing any. Every run does this, so it asks the disk as little as it can."""

    def __init__(self, search: list[str], *, loaded: bool) -> None:
        self._search = search
        self._users_folders = [folder for folder in search if not _is_installed(f"{folder}{os.sep}")]
        self._modules = sys.modules if loaded else {}
        self._found: dict[str, _Found] = {}

    def find(self, name: str) -> _Found:
        if name not in self._found:
            file, folders = self._look_up(name)
            source = str(_as_path(file).absolute()) if file and file.endswith(".py") else None
            self._found[name] = _Found() if _is_installed(file) else _Found(source, folders)
        return self._found[name]

    def _look_up(self, name: str) -> _Found:
        module = self._modules.get(name)
        if _file_of(module):  # Its folder may have left the search path since.
            return _Found(_file_of(module), list(vars(module).get("__path__", ())))
        parent, _, last = name.rpartition(".")
        search = self.find(parent).folders if parent else self._search
        if not search or not (parent or PathFinder.find_spec(last, self._users_folders)):
            return _Found()
        spec = PathFinder.find_spec(last, search)
        return _Found(spec.origin, list(spec.submodule_search_locations or ())) if spec else _Found()


@lru_cache(4096)
def _is_installed(file: str | None) -> bool:
    return bool(file and (file.startswith(_INSTALLED) or _SITES & set(Path(file).parts)))


@lru_cache(4096)
def _read(path: Path, modified: int, package: str) -> tuple[bytes, tuple[str, ...]]:
    source = path.read_bytes()
    try:
        return source, _imports(compile(source, path, "exec", dont_inherit=True), package)
    except (SyntaxError, ValueError):
        return source, ()  # The rank reports it, if the module is ever imported.


@lru_cache(4096)
def _imports(code: CodeType, package: str) -> tuple[str, ...]:
    def scan() -> Iterator[str]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    module = resolve_name("." * level.argval + step.argval, package)
                    yield from (module, *(f"{module}.{member}" for member in members.argval or ()))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _imports(constant, package)

    return tuple(scan())
