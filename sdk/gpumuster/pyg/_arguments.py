"""Checks what users pass as nodes and edges, and turns it into arrays."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpumuster_core.errors import BadIndexError, InvalidError, MismatchError
from gpumuster_core.rows.client.table import steps
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.serialization.arrays import Array
from gpumuster_core.serialization.tensors import as_tensor, to_array


def heterogeneous(found: str, remedy: str) -> InvalidError:
    return InvalidError(f"{found}, as in a heterogeneous graph. Only homogeneous graphs are supported. {remedy}")


def integer(given: Any, name: str, least: int) -> int:
    try:
        number = operator.index(given)
    except TypeError:
        raise InvalidError(f"{name} must be an integer, but is {given!r:.80}.") from None
    if number < least:
        raise InvalidError(f"{name} must be {least} or more, but is {number}.")
    return number


def counts_of(num_neighbors: Any) -> list[int]:
    """How many neighbours each hop takes."""
    if isinstance(num_neighbors, Mapping):
        raise heterogeneous("num_neighbors has a list for each edge type", "Pass one list.")
    try:
        counts = list(num_neighbors)
    except TypeError:
        raise InvalidError(
            f"num_neighbors must have a number for each hop, such as [10, 10], but is {num_neighbors!r:.80}."
        ) from None
    return [integer(count, f"num_neighbors[{hop}]", -1) for hop, count in enumerate(counts)]


def seeds_of(input_nodes: Any, num_nodes: int) -> tuple[Array, bool]:
    """The seeds' numbers, and whether they were given as a mask."""
    if input_nodes is None:
        return np.arange(num_nodes), False
    first = input_nodes[0] if isinstance(input_nodes, tuple | list) and input_nodes else input_nodes
    if isinstance(first, str):
        raise heterogeneous(f"input_nodes names the node type {first!r:.80}", "Pass only the nodes.")
    given = _flat(input_nodes, "input_nodes")
    if given.dtype != bool:
        return _nodes(given, "input_nodes", num_nodes).copy(), False
    if len(given) != num_nodes:
        raise MismatchError(f"input_nodes is a mask of {len(given):,} values, but the graph has {num_nodes:,} nodes.")
    return np.flatnonzero(given), True


def edges_of(edge_index: Any, num_nodes: int, layout: str = "coo") -> tuple[Array, Array]:
    """Each edge's source and target."""
    rows, columns = _pair_of(edge_index)
    if layout == "csr":
        rows = _expanded(rows, num_nodes, len(columns))
    if layout == "csc":
        columns = _expanded(columns, num_nodes, len(rows))
    if len(rows) != len(columns):
        raise MismatchError(f"edge_index has {len(rows):,} sources and {len(columns):,} targets. Each edge needs both.")
    return _nodes(rows, "edge_index", num_nodes), _nodes(columns, "edge_index", num_nodes)


def _pair_of(edge_index: Any) -> tuple[Array, Array]:
    if isinstance(edge_index, Mapping):
        raise heterogeneous("edge_index has edges for each type", "Pass one tensor.")
    if not isinstance(edge_index, tuple | list):
        edge_index = _array(edge_index, "edge_index")
        if edge_index.ndim != 2 or len(edge_index) != 2:
            raise InvalidError(f"edge_index must have shape (2, number of edges), but has {edge_index.shape}.")
    if len(edge_index) != 2:
        raise InvalidError(f"edge_index must be two rows, the sources and the targets, but has {len(edge_index):,}.")
    return _flat(edge_index[0], "A row of edge_index"), _flat(edge_index[1], "A row of edge_index")


def _expanded(pointers: Array, num_nodes: int, num_edges: int) -> Array:
    """The node of each edge, from where each node's edges begin."""
    fits = pointers.dtype.kind in "iu" and len(pointers) == num_nodes + 1
    if not fits or pointers[0] != 0 or pointers[-1] != num_edges or (pointers[1:] < pointers[:-1]).any():
        raise InvalidError(
            f"The pointers of edge_index must be {num_nodes + 1:,} integers that rise from 0 to {num_edges:,}."
        )
    degrees: Array = np.diff(pointers).astype(np.int64)
    return np.repeat(np.arange(num_nodes), degrees)


def _nodes(given: Array, name: str, num_nodes: int) -> Array:
    """Unlike rows, nodes do not count from the end."""
    if len(given):
        if given.dtype.kind not in "iu":
            raise BadIndexError(f"{name} must hold integers, but holds {given.dtype}.")
        for node in (int(given.min()), int(given.max())):
            if not 0 <= node < num_nodes:
                raise BadIndexError(
                    f"{name} holds the node {node:,}, but the graph has {num_nodes:,} nodes, numbered from 0."
                )
    return given.astype(np.int64, copy=False)


def _flat(given: Any, name: str) -> Array:
    array = _array(given, name)
    if array.ndim != 1:
        raise InvalidError(f"{name} must have one dimension, but has shape {array.shape}.")
    return array


def _array(given: Any, name: str) -> Array:
    if isinstance(given, ShardedTensor) and len(given):  # It may have more rows than one gather may ask for.
        pieces = steps(0, len(given), given.nbytes // len(given))
        return np.concatenate([to_array(given[start:stop]) for start, stop in pieces])
    if isinstance(given, np.ndarray):  # It may be a mapped file, which a tensor would have to copy.
        return given
    try:
        return to_array(as_tensor(given[:] if isinstance(given, ShardedTensor) else given))
    except InvalidError as error:
        raise InvalidError(f"{name} cannot be used. {error}") from None
