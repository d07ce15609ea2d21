"""Counts a step of GRPO on one GPU: the prefill, the decoding, and the update."""

import gc
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from counting import on_torch
from counting.counter import Counter
from counting.roofline import ROOFLINES, Launch
from counting.trainers import Ours, PeftLike
from remotetune.recipes.config.grpo import GrpoConfig
from remotetune.recipes.data.packing import Packer
from remotetune.recipes.data.tokens import Example
from remotetune.recipes.distributed.mesh import MeshSizes
from remotetune.recipes.engines.base import Sampling, TokenLoss
from remotetune.recipes.engines.torch import cuda_graphs, kv_cache, sampler
from remotetune.recipes.planning.layout import Layouts
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.tasks.grpo_losses import GrpoLoss

HEADER = (
    *("Trainer", "Prefill, ms", "Decoding, ms", "Update, ms", "Step, ms"),
    *("Kernels for a token", "Peak, GiB", "Planned, of the peak"),
)
PROMPTS, GROUP, SHARED, OWN, TOKENS = 8, 8, 500, 100, 256
# The tokens of a pass: the baseline's four rows, and what holds one of our groups.
_ROWS_A_PASS, _MICROBATCH = 4, 3072
_PROMPTS = [[1] * SHARED + [2 + n] * OWN for n in range(PROMPTS) for _ in range(GROUP)]
_GROUPS = [Example.of_ids(x + [n] * TOKENS, learned_from=len(x)) for n, x in enumerate(_PROMPTS)]

# The work of each phase, and how often a step does it. None is not counted.
Phases = Iterator[tuple[Callable[[], object], int | None]]


def rows(shape: dict[str, Any], settings: dict[str, Any]) -> list[list[str]]:
    table = []
    for name, phases in {"remotetune": _ours, "PEFT-like": _peft_like}.items():
        with on_torch.counting(shape, settings, "h100x1", _MICROBATCH) as (counter, run, spec):
            counted = list(_counted(counter, phases(run)))
        times = [ROOFLINES["h100"].milliseconds(launches) * n for launches, n in counted]
        largest = Packer(_GROUPS, "tree", paired=False).shapes(_MICROBATCH, 1)[0][0]
        memory = Layouts(run, run.config, spec, None)._estimates(MeshSizes())[0]
        cached = len(_PROMPTS) * (SHARED + OWN + TOKENS)
        planned = sum(memory.parts(largest, checkpointing=False, cached_tokens=cached).values())
        table.append(
            [
                name,
                *(f"{time:,.0f}" for time in (*times, sum(times))),
                f"{sum(launch.kernels for launch in counted[1][0]):,}",
                f"{counter.memory.peak / 2**30:.2f}",
                f"{planned / counter.memory.peak:.2f}" * (phases is _ours),
            ]
        )
    return table


def _counted(counter: Counter, phases: Phases) -> Iterator[tuple[list[Launch], int]]:
    for number, (work, times) in enumerate(phases):
        gc.collect()
        if not number:
            counter.memory.reset_peak()
        counter.launches.clear()
        work()
        if times:
            yield counter.launches.copy(), times


def _ours(run: RunSpec) -> Phases:
    trainer, held = Ours(run, 1, 2, 1), []
    engine = trainer.engine
    trainer.forward_backward()
    trainer.optim_step()

    def prefill() -> None:
        with mock.patch.object(cuda_graphs, "suits", return_value=False):
            where = engine.network, engine._run, engine._rank_mesh
            held.append(kv_cache.KvCache(*where, _PROMPTS, TOKENS, []))

    def decode() -> None:
        """As a CUDA graph does it, over all the cache's slots."""
        cache, count = held.pop(), len(_PROMPTS)
        logits = engine._run(cache._step, count, cache._shape[1])
        sampler.draw(logits, torch.ones(count), Sampling([], 1.0))

    def update() -> None:
        inputs = np.ones((len(_GROUPS) * TOKENS, 4))
        loss = TokenLoss.of(GrpoLoss(GrpoConfig()).on_policy, inputs, _GROUPS, 1.0)
        engine.forward_backward(
            [next(Packer(_GROUPS, "tree", paired=False).groups(_MICROBATCH, 1))], loss
        )

    yield from [(prefill, 1), (decode, TOKENS), (update, PROMPTS)]


def _peft_like(run: RunSpec) -> Phases:
    trainer, held = PeftLike(run, 1, 2, 1), []
    trainer.forward_backward()
    trainer.optim_step()

    def extend(length: int) -> torch.Tensor:
        ids = torch.ones(len(_PROMPTS), length, dtype=torch.int64)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            cache = held.pop() if held else None
            output = trainer.network(input_ids=ids, past_key_values=cache, logits_to_keep=1)
        held.append(output.past_key_values)
        return output.logits[:, -1]

    def decode() -> None:
        sampler.draw(extend(1), torch.ones(len(_PROMPTS)), Sampling([], 1.0))

    def update() -> None:
        held.clear()
        ids = torch.ones(_ROWS_A_PASS, SHARED + OWN + TOKENS, dtype=torch.int64)
        with torch.autocast("cpu", torch.bfloat16):
            logits = trainer.network(input_ids=ids, use_cache=False, logits_to_keep=TOKENS).logits
        logits.log_softmax(2).gather(2, ids[:, :TOKENS, None]).sum().backward()

    # The token that is counted is the middle one.
    yield from [(lambda: extend(SHARED + OWN), 1), (lambda: extend(TOKENS // 2), None)]
    yield from [(decode, TOKENS), (update, len(_PROMPTS) // _ROWS_A_PASS)]
