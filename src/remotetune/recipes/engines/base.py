"""What an engine offers. Batching, schedules, clipping and logging are written above this."""

import resource
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, SupportsFloat

import numpy as np
import numpy.typing as npt

from remotetune.recipes.adapter import Adapter, Shapes
from remotetune.recipes.data.pack import Bin
from remotetune.recipes.models import Model
from remotetune.recipes.team import ALONE, Team

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class EngineSetup:
    model: Model
    # Given the modules that can take an adapter, makes the one to use, if any.
    make_adapter: Callable[[Shapes], Adapter | None]
    seed: int = 0
    dropout: float = 0.0
    weight_decay: float = 0.0
    gradient_checkpointing: bool = False
    team: Team = ALONE


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy."""

    max_new_tokens: int
    end_tokens: list[int]
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Device:
    name: str
    is_cpu: bool
    # How many like it the process can see.
    count: int


class Engine(Protocol):
    device: Device
    dtype: str
    shapes: Shapes

    def can_pack(self, bin_tokens: int, longest_row: int) -> bool:
        """Whether packed bins of this size give what padded rows give."""

    def forward(self, batch: Bin) -> npt.NDArray[np.float32]:
        """The log-probability of each label, without dropout."""

    def forward_backward(self, batch: Bin, weight: float) -> SupportsFloat:
        """Add the gradient of `weight` times the labels' summed loss, and return that loss."""

    def gradient_norm(self) -> float:
        """Called once a step, when its gradient is whole. The team's are added up first."""

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        """Apply the gradient that has been added up, scaled, and forget it."""

    def discard_gradient(self) -> None: ...

    def adapter(self) -> Adapter: ...

    def generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[list[int]]:
        """The tokens after each prompt. What follows an end token means nothing."""

    def weight_bytes(self) -> int:
        """The memory that the frozen model takes."""

    def peak_memory_bytes(self) -> int:
        """On an accelerator its peak, and on a CPU the process's."""


def head_chunk(device: Device) -> int:
    """How many labels' logits exist at a time. Accelerators need more to stay busy."""
    return 128 if device.is_cpu else 512


def process_peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
