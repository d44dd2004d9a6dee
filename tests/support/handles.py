"""Sharded tensors on the node servers of `support.peers`, which start much faster than a cluster."""

import secrets

from gpumuster_core.rows import create
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization.arrays import Spec
from gpumuster_core.serialization.tensors import to_array


def sharded(link, tensor):
    array = to_array(tensor)
    return ShardedTensor(create.put(link, secrets.token_hex(8), Spec.of(array), "cpu", lambda a, b: array[a:b]))
