"""Tells a thread that outlives the script whether the script has failed. Python has no way to ask that."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import NoReturn


def watch() -> Callable[[], bool]:
    """Returns a function that says, once the main thread has ended, whether the process will exit with an error.

    An uncaught exception is left in `sys.last_value`, but a `SystemExit` is left nowhere, and a script may raise one
    without calling `sys.exit`. All that shows is that its `code` is read, so that attribute is watched. Python 3.11's
    own `sys.exit` may end the script without ever making that object, so it is replaced by one that does.
    """
    codes: list[object] = [None]
    member = vars(SystemExit)["code"]

    def read_code(exit: SystemExit) -> object:
        code = member.__get__(exit)
        reader = sys._getframe().f_back
        ends_process = reader is None or reader.f_globals.get("__name__") == "multiprocessing.process"
        if ends_process and threading.current_thread() is threading.main_thread():
            codes[0] = code
        return code

    @wraps(sys.exit)
    def exit(status: object = None, /) -> NoReturn:
        raise SystemExit(status)

    sys.exit = exit
    # A built-in class refuses `setattr`, so this writes to the dictionary behind `vars`.
    (members,) = gc.get_referents(vars(SystemExit))
    members["code"] = property(read_code, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    return lambda: codes[0] not in (None, 0) or hasattr(sys, "last_value")
