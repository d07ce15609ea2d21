"""Counts a step of a trainer on torch, as one of its ranks would see it."""

import contextlib
import gc
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from torch import distributed

from counting import empty_model, gpu_path
from counting.counter import Counter
from counting.roofline import Launch
from counting.trainers import Trainer
from remotetune import TuningConfig, accelerators
from remotetune.recipes.distributed.hardware import DeviceSpec
from remotetune.recipes.planning.fit import Fit
from remotetune.recipes.planning.inputs import Inputs
from remotetune.recipes.planning.run_spec import RunSpec


@dataclass(frozen=True)
class Counts:
    # Of a step's first microbatch, and of a later one, which also adds to the gradient.
    first: list[Launch]
    later: list[Launch]
    # Over a step of two microbatches, once the optimizer has its state.
    peak_bytes: int
    planned_bytes: int
    # By one rank, in a step of one microbatch.
    received_bytes: int


def count(
    kind: type[Trainer],
    shape: dict[str, Any],
    settings: dict[str, Any],
    accelerator: str,
    tokens: int,
    learned: int,
) -> Counts:
    with counting(shape, settings, accelerator, tokens) as (counter, run, spec):
        trainer = kind(run, spec.hardware.devices, tokens, learned)
        counter.received_bytes = 0
        trainer.forward_backward()
        trainer.optim_step()
        received = counter.received_bytes
        gc.collect()
        counter.memory.reset_peak()
        first, later = (_launches(counter, trainer) for _ in range(2))
        trainer.optim_step()
    return Counts(first, later, counter.memory.peak, Fit.of(run, None, spec).total, received)


@contextlib.contextmanager
def counting(
    shape: dict[str, Any], settings: dict[str, Any], accelerator: str, tokens: int
) -> Iterator[tuple[Counter, RunSpec, DeviceSpec]]:
    """`settings` are a run's, by their dotted names."""
    with tempfile.TemporaryDirectory() as folder:
        empty_model.save(shape, Path(folder))
        fixed = {"model.name": folder, "train.micro_batch_tokens": tokens}
        config = TuningConfig(engine="torch", device="cpu").changed(settings | fixed)
        run = RunSpec.check(config, Inputs(None, None, None))
        spec = DeviceSpec.of(accelerators.lookup(accelerator), 1, "torch", run.model)
        counter, ranks = Counter(), spec.hardware.devices
        # A dispatch mode holds for one thread, and transformers would load in several.
        in_one_thread = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
        with _first_of(ranks), in_one_thread, gpu_path.taken(counter, spec), counter.counting():
            yield counter, run, spec


def _launches(counter: Counter, trainer: Trainer) -> list[Launch]:
    counter.launches.clear()
    trainer.forward_backward()
    return counter.launches.copy()


@contextlib.contextmanager
def _first_of(ranks: int) -> Iterator[None]:
    if ranks > 1:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        if ranks > 1:
            distributed.destroy_process_group()
