"""Decides which GPUs a rank's process sees, as CUDA_VISIBLE_DEVICES."""

from collections.abc import Mapping, Sequence

from gpumuster_core import text
from gpumuster_core.errors import InvalidError
from gpumuster_core.models import Gpu, Rank

# From NVIDIA's MIG user guide, "CUDA Device Enumeration": with an older driver a process gets only the first MIG
# instance that it can see, and then no whole GPU either.
_FIRST_DRIVER_FOR_SEVERAL_INSTANCES = 570


def visible_gpus(place: Rank, places: Sequence[Rank], gpus: Mapping[int, Gpu], driver: str | None) -> list[int]:
    """The ids of the GPUs that the rank at `place` sees, in order. `driver` is its node's version, if known.

    Those are all of the group's GPUs on its node, so that peer-to-peer transfers work. But if one of them is a MIG
    instance, every rank there sees only its own, since all would otherwise end up on that instance.
    """
    on_node = sorted({gpu for other in places if other.node == place.node for gpu in other.gpus})
    instances = {gpu for gpu in on_node if gpus[gpu].uuid.startswith("MIG-")}
    if not instances:
        return on_node
    if len(place.gpus) > 1 and instances.intersection(place.gpus) and _shows_one_instance(driver):
        raise InvalidError(
            f"Rank {place.rank} would have {text.numbered('GPU', place.gpus)} on {place.host}, "
            f"but with driver {driver} a process that uses a MIG instance can use no other GPU. "
            f"Ask for one GPU for each rank, or update the driver to {_FIRST_DRIVER_FOR_SEVERAL_INSTANCES} or later."
        )
    return sorted(place.gpus)


def _shows_one_instance(driver: str | None) -> bool:
    major = (driver or "").partition(".")[0]
    return major.isdecimal() and int(major) < _FIRST_DRIVER_FOR_SEVERAL_INSTANCES
