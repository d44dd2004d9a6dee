"""Python runs this in every process of an emulated machine. It does nothing more until torch is imported."""

import ctypes
import os
import socket
import sys
from importlib.util import find_spec


class BeforeImports:
    """Finds no module itself, but acts just before Python loads certain parts of torch."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch._C":  # torch looks for CUDA's hooks once, while this loads.
            ctypes.CDLL(find_spec("emulated_cuda").origin)
        elif name == "torch.cuda":
            __import__("emulated_bindings").add_cuda()
        elif name == "torch.distributed.distributed_c10d":
            __import__("emulated_bindings").add_nccl()


sys.meta_path.insert(0, BeforeImports())
_host = os.environ["EMULATED_HOST"]
socket.gethostname = lambda: _host
