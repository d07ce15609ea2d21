"""What kernels do, and the least time that a GPU could take for it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

# Assumed: the shares of a datasheet's rates that good kernels reach.
_OF_FLOPS = 0.7
_OF_BANDWIDTH = 0.85


class Launch(NamedTuple):
    name: str
    kernels: int
    # Read and written.
    bytes: int
    # Of matrix products alone.
    flops: int = 0
    is_float32: bool = False


@dataclass(frozen=True)
class Roofline:
    """A datasheet's rates for each second, without sparsity."""

    flops: float
    float32_flops: float
    bytes: float

    def milliseconds(self, launches: Iterable[Launch]) -> float:
        """Without launch overhead and communication."""
        return 1000 * sum(map(self._seconds, launches))

    def _seconds(self, launch: Launch) -> float:
        flops = _OF_FLOPS * (self.float32_flops if launch.is_float32 else self.flops)
        return max(launch.flops / flops, launch.bytes / (_OF_BANDWIDTH * self.bytes))


ROOFLINES = {"h100": Roofline(989e12, 67e12, 3.35e12), "t4": Roofline(65e12, 8.1e12, 0.32e12)}
