import multiprocessing

from support.fixtures import one_thread, place, three_nodes  # noqa: F401

# Importing TorchRL would make "spawn" the default for all tests, and each DataLoader's worker would import torch again.
multiprocessing.set_start_method("fork", force=True)
