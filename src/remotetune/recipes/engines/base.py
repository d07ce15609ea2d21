"""What an engine offers. Batching, losses, schedules, clipping and logging are written above."""

import resource
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from remotetune.recipes.adapter import Adapter
from remotetune.recipes.config import TuningConfig
from remotetune.recipes.data.pack import Bin
from remotetune.recipes.mesh import MeshSizes
from remotetune.recipes.models import Model
from remotetune.recipes.outline import Outline
from remotetune.recipes.team import ALONE, Team, Vector
from remotetune.recipes.tensors import Tensors

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class EngineSetup:
    model: Model
    # Makes the adapter to use, if any.
    make_adapter: Callable[[Outline], Adapter | None]
    config: TuningConfig = field(default_factory=TuningConfig)
    # With these, the model gets a classifier's head.
    labels: tuple[str, ...] = ()
    team: Team = ALONE

    @property
    def trains_every_weight(self) -> bool:
        return self.config.lora.rank == 0


@dataclass(frozen=True)
class Loss:
    """`formula(xp, sums, terms)` is a scalar, computed with the array library `xp`.

    `sums` has each run's log-probability, and `terms` a line of constants for each run. A line of
    zeros has to add nothing. JAX compiles once for each formula that compares equal.
    """

    formula: Callable[[Any, Any, Any], Any]
    terms: Vector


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
    # How many like it the host has and the run does not use.
    idle: int


@dataclass(frozen=True)
class DeviceMemory:
    """On a CPU, the peak is the whole process's, and the limit is the machine's memory."""

    device: str
    used_bytes: int
    peak_bytes: int
    limit_bytes: int | None


class Engine(Protocol):
    device: Device
    dtype: str
    # Within this process.
    mesh: MeshSizes
    outline: Outline
    # The adapter as it was before training.
    initial: Adapter | None

    def can_pack(self, bin_tokens: int, longest_row: int) -> bool:
        """Whether packed bins of this size give what padded rows give."""

    def forward(self, batch: Bin) -> Vector:
        """The log-probability of each label, without dropout."""

    def classify(self, batch: Bin) -> Vector:
        """For each label's node, the log-probability of every class."""

    def generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[list[int]]:
        """The tokens after each prompt. What follows an end token means nothing."""

    def seed_dropout(self, seed: int) -> None: ...

    def forward_backward(self, batch: Bin, loss: Loss) -> Callable[[], Vector]:
        """Add the loss's gradient. What it returns waits for the labels' log-probabilities."""

    def gradient_norm(self) -> float:
        """Called once a step, when its gradient is whole. The team's are added up first."""

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        """Apply the gradient that has been added up, scaled, and forget it."""

    def discard_gradient(self) -> None: ...

    def trained(self) -> Tensors:
        """Copies of what is trained, under PEFT's names or, with no adapter, Hugging Face's."""

    def moments(self) -> Tensors:
        """The optimizer's state, under each weight's name and then torch's name for the moment."""

    def restore(self, trained: Tensors, moments: Tensors) -> None: ...

    def save_model(self, folder: Path) -> None:
        """Write the weights and configuration of a model that has no adapter."""

    def profiling(self, folder: Path) -> AbstractContextManager[None]:
        """Write a trace of what happens within."""

    def trainable_parameters(self) -> int: ...

    def weight_bytes(self) -> int:
        """The memory that the model takes without its adapter."""

    def memory(self) -> DeviceMemory:
        """Of the fullest device."""


def head_chunk(device: Device) -> int:
    """How many labels' logits exist at a time. Accelerators need more to stay busy."""
    return 128 if device.is_cpu else 512


def process_peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
