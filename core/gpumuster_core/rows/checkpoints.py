"""Notices that a handle is being pickled into a checkpoint, where the user expects its rows to be."""

from types import FrameType

from gpumuster_core.system.warning import module_of, warn

# An asynchronous checkpoint copies its values first, and may write them in another process, where nobody sees warnings.
_SAVERS = ("torch.serialization", "torch.distributed.checkpoint")
_PICKLERS = frozenset(
    ["copy", "pickle", "cloudpickle.cloudpickle", "dill._dill", "torch.distributed._state_dict_utils"]
)


def warn_if_saving(missing: str, remedy: str, caller: FrameType | None) -> None:
    """Pickle does not tell an object what it is pickled for. The first caller that is not a pickler does."""
    while caller and module_of(caller) in _PICKLERS:
        caller = caller.f_back
    if caller and module_of(caller).startswith(_SAVERS):
        warn(
            f"This checkpoint holds no {missing}. It holds a handle, which contains the group's secret and stops "
            f"working when the group ends. {remedy}"
        )
