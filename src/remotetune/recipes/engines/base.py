"""What an engine offers. Batching, losses, schedules, clipping and logging are written above."""

import resource
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from remotetune.recipes.config.sections import MeshConfig
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.packing import Indices, Microbatch, label_starts
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed.mesh import MeshSizes
from remotetune.recipes.distributed.process_group import SINGLE_PROCESS, ProcessGroup, Vector
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.tensors import Tensor, Tensors

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
# A token is drawn by whole shares of this, whose sums are the same in any order and on any device.
WHOLE_SHARE = 2**30

# What a mesh works on at once: a microbatch for each dp rank, or None if that has run out of rows.
MicrobatchGroup = Sequence[Microbatch | None]
# The microbatches that this process reports, and no other does, with their labels' logprobs.
TokenLogprobs = list[tuple[Microbatch, Vector]]
# Takes the rows that go on and a number of steps, and gives those rows' next tokens.
Decode = Callable[[Sequence[int], int], Indices]


@dataclass(frozen=True)
class EngineSetup:
    model: Model
    # Makes the adapter to use, if any.
    make_adapter: Callable[[LoraTargets], Adapter | None]
    config: TuningConfig = field(default_factory=TuningConfig)
    # With these, the model gets a classifier's head.
    labels: tuple[str, ...] = ()
    process_group: ProcessGroup = SINGLE_PROCESS

    @property
    def trains_every_weight(self) -> bool:
        return self.config.lora.rank == 0


@dataclass(frozen=True)
class Loss:
    """`formula(xp, sequence_logprobs, loss_inputs)` is a scalar, in the array library `xp`.

    `loss_inputs` has a row of constants for each sequence, and a row of zeros has to add nothing.
    JAX compiles once for each formula that compares equal.
    """

    formula: Callable[[Any, Any, Any], Any]
    loss_inputs: Vector

    def within(self, microbatches: Iterable[Microbatch | None]) -> Self:
        """The part that these microbatches hold."""
        is_present = np.zeros((len(self.loss_inputs), 1), bool)
        for batch in filter(None, microbatches):
            is_present[batch.sequence_ids] = True
        return replace(self, loss_inputs=self.loss_inputs * is_present)


@dataclass(frozen=True)
class TokenLoss:
    """The sum of `formula(xp, logprobs, loss_inputs)`, which has a value for each label.

    `loss_inputs` has a row of constants for each label of each sequence in turn.
    """

    formula: Callable[[Any, Any, Any], Any]
    loss_inputs: Vector
    starts: Indices
    # The logits are divided by it.
    temperature: float

    @classmethod
    def of(
        cls,
        formula: Callable[[Any, Any, Any], Any],
        loss_inputs: Tensor,
        examples: Sequence[Example],
        temperature: float,
    ) -> Self:
        return cls(formula, loss_inputs.astype(np.float32), label_starts(examples), temperature)

    def inputs_of(self, batch: Microbatch) -> Vector:
        return self.loss_inputs[batch.label_numbers(self.starts)]


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy."""

    end_tokens: list[int]
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Device:
    name: str
    is_cpu: bool
    # How many like it this host has, whether or not the run uses them.
    on_host: int


@dataclass(frozen=True)
class DeviceMemory:
    """One device's memory: in use now, at its peak, and the limit if that is known.

    On a CPU, the peak is the whole process's, and the limit is the machine's memory.
    """

    __module__ = "remotetune.recipes"

    device: str
    used_bytes: int
    peak_bytes: int
    limit_bytes: int | None


class Engine(Protocol):
    """Every process of the group has to make the same calls, in the same order."""

    device: Device
    dtype: str
    mesh: MeshSizes
    lora_targets: LoraTargets
    # The adapter as it was before training.
    initial: Adapter | None

    def can_pack(self, micro_batch_tokens: int, longest_row: int) -> bool:
        """Whether packed microbatches of this size give what padded rows give."""

    def forward(self, groups: Sequence[MicrobatchGroup], temperature: float = 1.0) -> TokenLogprobs:
        """The log-probability of each label, without dropout."""

    def hold_reference(self) -> None:
        """Keep a copy of what is trained, as it is now."""

    def as_reference(self) -> AbstractContextManager[None]:
        """Within it, the model has the weights of that copy."""

    def classify(self, groups: Sequence[MicrobatchGroup]) -> TokenLogprobs:
        """For each label's node, the log-probability of every class."""

    def prefill(self, prompts: Sequence[list[int]], uniforms: Vector, sampling: Sampling) -> Decode:
        """`uniforms` has a number for each prompt and each step that may follow."""

    def set_checkpointing(self, is_on: bool) -> None:
        """Whether later backward passes compute each layer again. At first, as the settings say."""

    def seed_dropout(self, seed: int) -> None: ...

    def forward_backward(
        self, groups: Sequence[MicrobatchGroup], loss: Loss | TokenLoss
    ) -> Callable[[], TokenLogprobs]:
        """Add the loss's gradient. What it returns waits for the labels' log-probabilities."""

    def try_formula(
        self, formula: Callable[[Any, Any, Any], Any], logprobs: Vector, loss_inputs: Vector
    ) -> None:
        """Raises what a `TokenLoss` with it would raise within a pass."""

    def gradient_norm(self) -> float:
        """Called once a step, when its gradient is whole. The ranks' are added up first."""

    def optim_step(self, learning_rate: float, gradient_scale: float) -> None:
        """Apply the gradient that has been added up, scaled, and forget it."""

    def discard_gradient(self) -> None: ...

    def trainable_state(self) -> Tensors:
        """Whole copies of what is trained, under PEFT's names or else Hugging Face's.

        Only the main rank gets them, here and from `optimizer_state`.
        """

    def optimizer_state(self) -> Tensors:
        """The optimizer's state, under each weight's name and then torch's name for the part."""

    def restore(self, trained: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None: ...

    def save_model(self, folder: Path) -> None:
        """Write the weights and configuration of a model that has no adapter."""

    def profiling(self, folder: Path) -> AbstractContextManager[None]:
        """Write a trace of what happens within."""

    def trainable_parameters(self) -> int: ...

    def weight_bytes(self) -> int:
        """The memory that the model takes without its adapter."""

    def device_weight_bytes(self) -> int:
        """The part of that on the fullest device."""

    def memory(self) -> DeviceMemory:
        """Of the fullest device."""


class Blocks(Protocol):
    """An engine's `building_blocks.py`. Meshes and networks are its own libraries' objects."""

    def build_mesh(self, settings: MeshConfig, /) -> Any: ...

    def load_model(self, model: Model, mesh: Any, /) -> Any: ...

    def apply_lora(
        self, network: Any, model: Model, make: Callable[[LoraTargets], Adapter], dropout: float, /
    ) -> Any: ...

    def save_adapter(self, network: Any, model: Model, folder: Path, /) -> None: ...

    def memory_usage(self) -> list[DeviceMemory]: ...


def head_chunk(*, on_cpu: bool) -> int:
    """How many labels' logits exist at a time. Accelerators need more to stay busy."""
    return 128 if on_cpu else 512


def process_peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
