"""The processes of a run, and what they do together."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from remotetune.errors import RemoteTuneError
from remotetune.recipes.models.tensors import Tensor, Tensors

T = TypeVar("T")
Vector = npt.NDArray[np.float32]

MAX_BROADCAST_BYTES = 2**28


@dataclass(frozen=True)
class ProcessGroup:
    """Every rank has to make the same calls, in the same order."""

    rank: int
    size: int
    # Adds up an array over the ranks.
    all_reduce: Callable[[Vector], Vector]
    # Gives every rank the main rank's value.
    broadcast: Callable[[Any], Any]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def any(self, is_so: bool) -> bool:
        """Whether it is so for some rank."""
        return bool(self.all_reduce(np.array([is_so], np.float32))[0])

    def on_main(self, work: Callable[[], T]) -> T:
        """The main rank does the work. Every rank gets its result, or its error."""
        try:
            result = work() if self.is_main else None
        except RemoteTuneError as error:
            self.broadcast(error)
            raise
        shared: T | RemoteTuneError = self.broadcast(result)
        if isinstance(shared, RemoteTuneError):
            raise shared
        return shared

    def broadcast_tensors(self, tensors: Tensors) -> Mapping[str, Tensor]:
        """The main rank's tensors. Every rank has to read the same ones, in the same order."""
        is_small = sum(tensor.nbytes for tensor in tensors.values()) <= MAX_BROADCAST_BYTES
        sent = self.broadcast(tensors if is_small else list(tensors))
        return sent if isinstance(sent, dict) else _LazyBroadcast(self, sent, tensors)


@dataclass(frozen=True)
class _LazyBroadcast(Mapping[str, Tensor]):
    """Sends a tensor when it is read, so that only the main rank ever holds them all."""

    process_group: ProcessGroup
    names: list[str]
    tensors: Tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        tensor: Tensor = self.process_group.broadcast(self.tensors.get(name))
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


SINGLE_PROCESS = ProcessGroup(0, 1, lambda vector: vector, lambda value: value)
