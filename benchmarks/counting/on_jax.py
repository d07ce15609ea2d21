"""Counts a microbatch of the JAX engine on TPUs, at full size and without weights.

    cd benchmarks && python -m counting.on_jax

What is saved and looked up is read from the step as it is lowered for a TPU. Only a CPU's compiler
is at hand, so that one splits the step over the mesh and lays out its memory, with splash attention
in interpret mode. It widens bfloat16 to float32, so the peak is a bound and a loose one.
"""

import copy
import functools
import math
import multiprocessing
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import transformers
from flax import nnx
from model_shapes import SHAPES
from tables import print_table

from counting import collectives
from remotetune import TuningConfig
from remotetune.recipes.data.packing import Microbatch
from remotetune.recipes.distributed.mesh import MeshSizes
from remotetune.recipes.engines import base
from remotetune.recipes.engines.jax import (
    attention_kernels,
    lora,
    sharding,
    state_dict_map,
    weights,
)
from remotetune.recipes.engines.jax.architecture import Architecture
from remotetune.recipes.engines.jax.engine import JaxEngine
from remotetune.recipes.engines.jax.microbatches import feed
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.tasks.base import weighted_nll


@dataclass(frozen=True)
class Case:
    model: str
    quantize: str
    fsdp: int
    checkpointing: bool
    # Of each dp rank, all of them learned.
    tokens: int = 2048


@dataclass(frozen=True)
class Counts:
    """All but the last are for one chip."""

    weight_bytes: int
    # The adapter, its gradient so far, and Adam's state.
    trained_bytes: int
    # What the layers keep for the backward pass.
    saved_bytes: int
    # All that a step holds beside its arguments, as XLA lays it out for a CPU: mostly in float32.
    temporary_bytes: int
    received_bytes: int
    looked_up: int

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.trained_bytes + self.temporary_bytes


CASES = [
    Case("gemma-4b", "none", 1, False),
    Case("llama-8b", "nf4", 4, False),
    Case("gemma-27b", "nf4", 4, True),
]
HEADER = [
    "Model",
    "Weights, GiB",
    "Saved, GiB",
    "Peak at most, GiB",
    "Received, GiB",
    "Indices of gathers",
]


class _Weightless(JaxEngine):
    """Has the engine's own step, over arrays that are only shapes and shardings."""

    def __init__(self, folder: str, case: Case) -> None:
        config = TuningConfig(model={"name": folder, "quantize": case.quantize})
        model = Model.open(config.model)
        arch = Architecture.of(model, "bfloat16")
        self._setup, self.initial = base.EngineSetup(model, lambda _: None, config), None
        self._chunk = base.head_chunk(on_cpu=False)
        self._mesh = sharding.make_mesh(MeshSizes(fsdp=case.fsdp), jax.devices("cpu")[: case.fsdp])
        names, sizes = frozenset(arch.shapes), (config.lora.rank, config.lora.resolved_alpha)
        quantized = frozenset() if case.quantize == "none" else names
        rules = lora.Rules(case.quantize, quantized, names, *sizes)
        self.decoder = weights._structure(arch, rules, self._mesh)
        for slot in self.decoder.slots:
            self._fill(slot)
        self._split(nnx.LoRAParam)

    def _fill(self, slot: state_dict_map.Slot) -> None:
        parent, name = slot.parent(self.decoder), slot.path[-1]
        is_narrow = state_dict_map.is_narrow(slot.path) or slot.path[0] in ("embedder", "lm_head")
        dtype = "bfloat16" if is_narrow and not slot.is_adapter else "float32"
        store = weights._storage(parent, name, dtype)
        kind = nnx.LoRAParam if slot.is_adapter else nnx.Param

        def placed(part: Any) -> nnx.Variable:
            shape = (len(slot.names),) * slot.is_stacked + part.shape
            where = weights._where(self.decoder, slot, shape)
            return kind(jax.ShapeDtypeStruct(shape, part.dtype, sharding=where))

        parts = jax.eval_shape(lambda: store(slot.turned(jnp.zeros(slot.shape))))
        setattr(parent, name, jax.tree.map(placed, parts))

    def traced(self, case: Case, backend: str, *, interpret: bool) -> Any:
        arch, index = self.decoder.config, np.arange(case.tokens, dtype=np.int32)
        self._kernel = attention_kernels.splash_kernel(arch, self._mesh, interpret=interpret)
        ends = np.full_like(index, case.tokens)
        row = Microbatch(index[None], index[None], ends[None], index, index, 0 * index)
        placed = [x.sharding for x in self._weights], sharding.by_dp_rank(self._mesh)
        step = functools.partial(self._add_gradient, weighted_nll, case.checkpointing)
        with mock.patch.object(jax, "default_backend", lambda: backend):
            batch = feed([row] * case.fsdp, self._chunk, self._mesh)
            inputs = self._frozen, batch, np.ones((64, 1), np.float32), np.arange(2)
            jitted = jax.jit(step, donate_argnums=0, out_shardings=placed)
            return jitted.trace(self._weights, self._weights, *inputs)


def count(case: Case) -> Counts:
    """In a process that has a device for each chip."""
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**copy.deepcopy(SHAPES[case.model])).save_pretrained(
            folder
        )
        engine = _Weightless(folder, case)
    traced = engine.traced(case, "tpu", interpret=False)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    program = collectives.partitioned(engine.traced(case, "tpu", interpret=True).lower())
    compiled = engine.traced(case, "cpu", interpret=True).lower().compile()
    received = collectives.received(program, case.tokens // engine._chunk)
    return Counts(
        weight_bytes=_on_a_chip(engine._frozen),
        trained_bytes=4 * _on_a_chip(engine._weights),
        saved_bytes=saved_bytes(traced.jaxpr) // case.fsdp,
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
        received_bytes=round(sum(received.values())),
        looked_up=looked_up(text),
    )


def saved_bytes(jaxpr: Any) -> int:
    """What the forward loops over the layers stack up, on all chips."""
    loops = (x for x in jaxpr.eqns if x.primitive.name == "scan" and not x.params["reverse"])
    stacked = (x.aval for loop in loops for x in loop.outvars[loop.params["num_carry"] :])
    return sum(x.size * x.dtype.itemsize for x in stacked)


def looked_up(text: str) -> int:
    """The indices of all gathers in a step's StableHLO, which has one layer for each loop."""
    shapes = re.findall(r'"stablehlo\.gather".* : \(tensor<.*?>, tensor<((?:\d+x)*)', text)
    return sum(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def rows() -> Iterator[list[str]]:
    """One for each case, under `HEADER`. XLA reads its flags only as a process starts."""
    flags = f"--xla_force_host_platform_device_count={max(case.fsdp for case in CASES)}"
    # A step that is found in the cache is not split again.
    variables = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, variables, XLA_FLAGS=flags):
            every = pool.map(count, CASES)
        for case, counts in zip(CASES, every, strict=True):
            kind = "bfloat16" if case.quantize == "none" else case.quantize
            name = (
                f"{case.model}, {kind}, fsdp {case.fsdp}" + ", checkpointing" * case.checkpointing
            )
            sizes = (
                counts.weight_bytes,
                counts.saved_bytes,
                counts.peak_bytes,
                counts.received_bytes,
            )
            yield [name, *(f"{x / 2**30:.2f}" for x in sizes), f"{counts.looked_up:,}"]


def _on_a_chip(arrays: Any) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype) // 8
        for x in jax.tree.leaves(arrays)
    )


if __name__ == "__main__":
    print_table("JAX on TPUs, 2,048 tokens a chip, counted", HEADER, rows())
