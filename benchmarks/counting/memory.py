"""The bytes of the tensors that are alive, as a GPU's allocator would report them."""

import contextlib
import weakref
from collections.abc import Iterator
from unittest import mock

import torch

# CUDA's caching allocator rounds each tensor up to this.
_BLOCK = 512


class LiveMemory:
    def __init__(self) -> None:
        self.used = self.peak = 0
        self._sizes: dict[int, int] = {}

    def add(self, storage: torch.UntypedStorage) -> None:
        """Counts it until it is freed. One that is known counts once, at its present size."""
        key, size = id(storage), -(-storage.nbytes() // _BLOCK) * _BLOCK
        if key not in self._sizes:
            # torch keeps a storage's Python object for as long as any tensor has that storage.
            weakref.finalize(storage, self._remove, key).atexit = False
        self.used += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.used)

    def reset_peak(self) -> None:
        self.peak = self.used

    @contextlib.contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP frees gathered weights by resizing their storage, which is not an operator."""
        resize = torch.UntypedStorage.resize_

        def followed(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            resize(storage, size)
            self.add(storage)
            return storage

        with mock.patch.object(torch.UntypedStorage, "resize_", followed):
            yield

    def _remove(self, key: int) -> None:
        self.used -= self._sizes.pop(key)
