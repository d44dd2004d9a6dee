"""Saves and loads a shared buffer under TorchRL's names for that.

TorchRL's own methods would give every handle that loads the saver's batch size, prefetched batches and random numbers.
"""

import io
import os
from pathlib import Path
from typing import Any

import torch
from torchrl.data import TensorDictReplayBuffer

from gpumuster.torchrl._samplers import SharedPrioritizedSampler, checked_settings, read_settings, write_settings
from gpumuster.torchrl._storage import SharedStorage
from gpumuster_core.errors import FileError, MismatchError
from gpumuster_core.rows.io import save_locks, saving
from gpumuster_core.rows.io.files import explaining

_STORAGE, _SAMPLER, _TRANSFORMS = "storage", "sampler", "transform.t"  # As in TorchRL's own folders.


class SavableBuffer(TensorDictReplayBuffer):
    _storage: SharedStorage
    _prioritized: SharedPrioritizedSampler | None

    def state_dict(self) -> dict[str, Any]:
        return {
            "_storage": self._storage.state_dict(),
            "_sampler": self._settings(),
            "_transforms": self._transform.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def resume() -> None:
            self._resume(state_dict.get("_sampler", {}), state_dict.get("_transforms", {}), "the state_dict")

        self._storage.load_state_dict(state_dict.get("_storage", {}), when_checked=resume)
        self._forget_prefetched()

    def dumps(self, path: str | os.PathLike[str]) -> None:
        folder = Path(path).expanduser()
        if _is_torchrls_own(folder):
            raise FileError(f"{folder} is from one of TorchRL's own buffers. Remove it, or choose another folder.")
        transforms, pickled = self._transform.state_dict(), io.BytesIO()
        torch.save(transforms, pickled)
        self._storage.dumps(folder / _STORAGE)
        silence_timeout = self._storage.replay.link.access.silence_timeout
        with saving.writing(folder), save_locks.saving(folder / _STORAGE, silence_timeout):
            write_settings(folder / _SAMPLER, self._settings())
            if transforms:
                saving.replace_file(folder / _TRANSFORMS, pickled.getvalue())
            else:
                (folder / _TRANSFORMS).unlink(missing_ok=True)

    def loads(self, path: str | os.PathLike[str]) -> None:
        folder = Path(path).expanduser()
        if _is_torchrls_own(folder):
            raise FileError(f"{folder} is from one of TorchRL's own buffers. Load that, and extend this one from it.")
        settings, file = read_settings(folder / _SAMPLER), folder / _TRANSFORMS
        with explaining(str(file)):
            transforms = torch.load(file) if self._transform.state_dict() and file.exists() else {}
        self._storage.loads(folder / _STORAGE, when_checked=lambda: self._resume(settings, transforms, str(folder)))
        self._forget_prefetched()

    def _settings(self) -> dict[str, float]:
        return self._prioritized.state_dict() if self._prioritized else {}

    def _resume(self, settings: dict[str, Any], transforms: dict[str, Any], source: str) -> None:
        """Take those of the saved settings that this handle has a use for.

        Only the transforms can tell whether their state fits. So they load it before anything that is shared changes.
        """
        settings = checked_settings(settings, source)
        if transforms and self._transform.state_dict():
            try:
                self._transform.load_state_dict(transforms)
            except RuntimeError as error:
                raise MismatchError(f"The transforms in {source} do not fit this buffer's. {error}") from error
        if self._prioritized:
            self._prioritized.load_state_dict(settings)

    def _forget_prefetched(self) -> None:
        with self._futures_lock:
            self._clear_prefetch_queue_locked()


def _is_torchrls_own(folder: Path) -> bool:
    return os.path.exists(folder / _STORAGE / "storage_metadata.json")  # noqa: PTH110 - this one accepts any text
