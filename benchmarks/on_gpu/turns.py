"""What one trainer's process does."""

import gc
import gzip
import json
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from trainers import ours, reinforcement
from trainers.work import Measurement, Work, gaps

import remotetune
from remotetune.recipes.engines import kernel_check
from remotetune.recipes.messages.oom import is_out_of_memory

T = TypeVar("T")

DOES_NOT_FIT = "does not fit"


@dataclass(frozen=True)
class Profile:
    """Of a step of one microbatch, with the optimizer's part."""

    kernels: int
    busy_seconds: float
    seconds: float
    peak_bytes: int
    planned_bytes: int


@dataclass(frozen=True)
class Check:
    # The largest relative error that any of its forms had.
    error: float
    seconds: float
    is_used: bool


def each(tasks: Mapping[Any, Callable[[], T]]) -> dict[Any, T | str]:
    """One that fails leaves its traceback, and the rest still run."""
    import torch

    found: dict[Any, T | str] = {}
    for key, task in tasks.items():
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        try:
            found[key] = task()
        except Exception as error:
            is_large = is_out_of_memory(error) or isinstance(
                error, remotetune.errors.DoesNotFitError
            )
            found[key] = DOES_NOT_FIT if is_large else traceback.format_exc()
    return found


def of_peer(trainer: Callable[[Work], Measurement], works: Mapping[Any, Work]) -> dict[Any, Any]:
    return each({key: partial(trainer, work) for key, work in works.items()})


def of_ours(
    works: Mapping[Any, Work], profiled: Mapping[Any, tuple[Work, bool]]
) -> tuple[dict[Any, Any], dict[Any, Any], dict[str, Check]]:
    """The race, the profiles, and what each kernel's check on the device has found."""
    checks: dict[str, Check] = {}
    passes = kernel_check.passes

    def noting(name: str, errors: Callable[[], Iterable[float]]) -> bool:
        seen: list[float] = []
        started = time.monotonic()
        is_used = passes(name, lambda: seen.extend(errors()) or seen)
        before = checks.get(name, Check(0, 0, True))
        checks[name] = Check(
            max(before.error, *seen) if seen else float("nan"),
            before.seconds + time.monotonic() - started,
            before.is_used and is_used,
        )
        return is_used

    with mock.patch.object(kernel_check, "passes", noting):
        raced = of_peer(_own_turn, works)
        profiles = each({key: partial(_profile, *case) for key, case in profiled.items()})
    return raced, profiles, checks


def _own_turn(work: Work) -> Measurement:
    return (reinforcement.own_grpo if work.task == "grpo" else ours.measure)(work, "torch")


def _profile(work: Work, checkpointing: bool) -> Profile:
    train = {"gradient_checkpointing": checkpointing, "profile_steps": [work.steps]}
    settings = ours.settings(work, "torch", work.steps, **train)
    with tempfile.TemporaryDirectory() as folder:
        planned = remotetune.plan(**settings, accelerator=_accelerator(), output=Path(folder, "a"))
        result = remotetune.recipes.sft(**settings, output=Path(folder, "a"))
        [trace] = result.output.rglob("trace.json.gz")
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    launched = [x["dur"] for x in events if x.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    return Profile(
        len(launched),
        sum(launched) / 1e6,
        # The profiler slows its step.
        statistics.median(gaps([line["elapsed"] for line in result.history[:-1]])),
        result.metrics["peak_memory_bytes"],
        planned.memory_bytes,
    )


def _accelerator() -> str:
    from remotetune.execution.host.system.hardware import find_chips

    families = [family for chip in find_chips() for family in chip.families]
    return next(
        (x.name for x in remotetune.accelerators.catalogue() if x.family in families), "cpu"
    )
