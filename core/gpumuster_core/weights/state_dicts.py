"""A `state_dict` as the bytes of one version, and those bytes loaded into a model.

    where each value starts, in the order of the sorted keys: int64 ... | tensors ... | pickle of the other values

Tensors that are tied lie there once, and their keys have the same start.
"""

import pickle
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from gpumuster_core.errors import InvalidError
from gpumuster_core.serialization.arrays import DTYPES, Array, Spec, raw
from gpumuster_core.serialization.tensors import spec_of, to_array, to_tensor
from gpumuster_core.weights.versions import Specs

Model = torch.nn.Module | MutableMapping[str, Any]

_EXTRA_STATE = "_extra_state"  # torch's key for a module's extra state, whose form may change.
_ALIGNMENT = 64
_START_BYTES = 8
_MEMCPY_FROM_BYTES = 256 << 10


class Entry(NamedTuple):
    """A value, and where it lies. `module` is the one whose `state_dict` has it, if that was asked for here."""

    value: Any
    container: Any
    key: Any
    module: torch.nn.Module | None


class Flattened:
    """The values in a module or in nested dictionaries. Their keys are joined by dots, as in a `state_dict`."""

    def __init__(self, outermost: torch.nn.Module | Mapping[str, Any]) -> None:
        self.entries: dict[str, Entry] = {}
        self.state_dicts: dict[torch.nn.Module, dict[str, Any]] = {}
        self._add(outermost, "", None)
        self.specs: Specs = {
            key: spec_of(entry.value, key) if isinstance(entry.value, torch.Tensor) else None
            for key, entry in self.entries.items()
        }

    def _add(self, container: Any, prefix: str, module: torch.nn.Module | None) -> None:
        if isinstance(container, torch.nn.Module):
            module = container
            container = self.state_dicts.setdefault(module, module.state_dict(keep_vars=True))
        for key, value in container.items():
            name = f"{prefix}{key}"
            if isinstance(value, torch.nn.Module | Mapping) and not name.endswith(_EXTRA_STATE):
                self._add(value, f"{name}.", module)
            elif name in self.entries:
                raise InvalidError(f"Two values have the key {name!r}, once nested keys are joined by dots.")
            else:
                self.entries[name] = Entry(value, container, key, module)


class Packed:
    """A `state_dict` whose place in a block has been worked out. It still refers to the caller's tensors."""

    def __init__(self, state_dict: object) -> None:
        if not isinstance(state_dict, Mapping):
            raise InvalidError(
                f"publish needs a state_dict, such as model.state_dict(), not a {type(state_dict).__name__}."
            )
        flattened = Flattened(state_dict)
        self.specs, state = flattened.specs, {key: entry.value for key, entry in flattened.entries.items()}
        if not state:
            raise InvalidError("The state_dict is empty, so there is nothing to publish.")
        self._tensors: list[tuple[int, Spec, torch.Tensor]] = []
        placed: dict[Hashable, int] = {}
        starts: list[int | None] = []
        end = _START_BYTES * len(state)
        for key, spec in sorted(self.specs.items()):
            identity = _identity(state[key]) if spec else None
            if spec and identity not in placed:
                placed[identity] = end + -end % _ALIGNMENT
                self._tensors.append((placed[identity], spec, state[key]))
                end = placed[identity] + spec.nbytes
            starts.append(placed.get(identity))
        self._starts = np.array([end if start is None else start for start in starts], np.int64)
        others = {key: _pickled(key, state[key]) for key, spec in self.specs.items() if spec is None}
        self._others = np.frombuffer(pickle.dumps(others) if others else b"", np.uint8)
        self.nbytes = end + len(self._others)

    def write_to(self, block: Array) -> None:
        block[: self._starts.nbytes] = raw(self._starts)
        with torch.inference_mode():
            for start, spec, tensor in self._tensors:
                _copy(_view(block, start, spec), tensor)
        block[self.nbytes - len(self._others) :] = self._others

    def pieces(self) -> Iterator[Array]:
        """The same bytes, for a socket. One tensor at a time leaves its GPU."""
        yield raw(self._starts)
        end = self._starts.nbytes
        for start, spec, tensor in self._tensors:
            yield np.zeros(start - end, np.uint8)
            yield raw(to_array(tensor))
            end = start + spec.nbytes
        yield self._others


class Target:
    """A model or a dictionary, with the `specs` that a version must have to be loaded into it."""

    def __init__(self, model: Model) -> None:
        flattened = Flattened(model)
        self._entries, self.specs = flattened.entries, flattened.specs
        self._loading_themselves = {
            module: state for module, state in flattened.state_dicts.items() if not _has_only_its_own(state, module)
        }
        for key, entry in self._entries.items():
            values = entry.value if isinstance(entry.value, list | tuple) and entry.module is None else ()
            if any(isinstance(value, torch.Tensor | torch.nn.Module) for value in values):
                raise InvalidError(f"{key!r} is a sequence, which cannot be loaded in place. Use a dictionary.")

    def load(self, block: Array) -> None:
        """Nothing refers to the block afterwards."""
        try:
            self._load(block)
        except BaseException as error:
            if not isinstance(error, Exception):  # An interrupt must not leave parts of two versions.
                self._load(block)
            raise

    def _load(self, block: Array) -> None:
        starts = dict(zip(sorted(self.specs), np.frombuffer(block, np.int64, len(self.specs)).tolist(), strict=True))
        others_start = next((starts[key] for key, spec in self.specs.items() if spec is None), None)
        pickles = {} if others_start is None else pickle.loads(block[others_start:].data)
        others = {key: pickle.loads(pickled) for key, pickled in pickles.items()}
        loaded = set()  # For tied tensors.
        for key, entry in self._entries.items():
            spec, start = self.specs[key], starts[key]
            if spec is None:
                entry.container[entry.key] = others[key]
            elif entry.module in self._loading_themselves:  # It may keep what it gets.
                entry.container[entry.key] = _view(block, start, spec).to(entry.value.device, copy=True)
            elif (id(entry.value), start) not in loaded:
                with torch.inference_mode():
                    _copy(entry.value, _view(block, start, spec))
                loaded.add((id(entry.value), start))
        for module, state in self._loading_themselves.items():
            module.load_state_dict(state)


def _has_only_its_own(state: dict[str, Any], module: torch.nn.Module) -> bool:
    """If the values are not the module's very parameters and buffers, only the module knows how to load them."""
    return set(map(id, [*module.parameters(), *module.buffers()])).issuperset(map(id, state.values()))


def _identity(tensor: torch.Tensor) -> Hashable:
    """A `state_dict` has detached tensors, so tied ones are different objects."""
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr() or id(tensor), view


def _view(block: Array, start: int, spec: Spec) -> torch.Tensor:
    return to_tensor(np.ndarray(spec.shape, DTYPES[spec.dtype], block, start))


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """With one thread, as ranks usually have, NumPy's `memcpy` is faster than torch's loop."""
    is_plain = all(t.is_cpu and t.is_contiguous() and not (t.is_conj() or t.is_neg()) for t in (target, source))
    if is_plain and target.nbytes >= _MEMCPY_FROM_BYTES and torch.get_num_threads() == 1:
        np.copyto(raw(to_array(target)), raw(to_array(source)))
        torch.autograd.graph.increment_version(target)  # So that a backward pass that needs the old values says so.
    else:
        target.copy_(source)


def _pickled(key: str, value: object) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise InvalidError(f"{key!r} is not a tensor, and cannot be pickled: {error}") from None
    return pickled
