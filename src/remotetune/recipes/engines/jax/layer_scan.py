"""Runs a decoder's layers as a scan over each period, and within that over each stack.

So XLA compiles one layer for each stack, whatever the depth.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from remotetune.recipes.engines.jax.stacks import Stack

# Takes what is carried and one layer's inputs, and gives what is carried and its outputs.
Step = Callable[[Any, Any], tuple[Any, Any]]
_WIDENED = ("uint4", "bfloat16", "float16")


def scan(
    stacks: Sequence[Stack], steps: Sequence[Step], carried: Any, inputs: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Each stack has a step, and inputs and outputs whose first axis is its layers."""
    outputs: list[Any] = []
    members = zip(stacks, steps, inputs, strict=True)
    for _, period in itertools.groupby(members, lambda member: member[0].start):
        carried, found = _scan_period(carried, *zip(*period, strict=True))
        outputs += found
    return carried, outputs


def part_at(stacked: Any, *index: jax.Array) -> Any:
    """Of each array of a tree, within a loop.

    On a CPU, XLA widens 4-bit and 16-bit numbers to cut them. Unless they seem to depend on the
    index, it does so before the loop, and holds a copy of the whole stack.
    """
    is_narrow = any(x.dtype.name in _WIDENED for x in jax.tree.leaves(stacked))
    if is_narrow and jax.default_backend() == "cpu":
        stacked, index = jax.lax.optimization_barrier((stacked, index))
    return jax.tree.map(lambda x: x[index], stacked)


def _scan_period(
    carried: Any, stacks: Sequence[Stack], steps: Sequence[Step], inputs: Sequence[Any]
) -> tuple[Any, list[Any]]:
    repeats = stacks[0].repeats
    are_runs = [len(stack.numbers) > repeats for stack in stacks]

    def reshaped(trees: Sequence[Any], change: Callable[[jax.Array], jax.Array]) -> list[Any]:
        pairs = zip(trees, are_runs, strict=True)
        return [jax.tree.map(change, tree) if is_run else tree for tree, is_run in pairs]

    def run_period(carried: Any, parts: list[Any]) -> tuple[Any, list[Any]]:
        outputs = []
        for step, part, is_run in zip(steps, parts, are_runs, strict=True):
            carried, output = jax.lax.scan(step, carried, part) if is_run else step(carried, part)
            outputs.append(output)
        return carried, outputs

    by_period = reshaped(inputs, lambda x: x.reshape(repeats, -1, *x.shape[1:]))
    carried, outputs = jax.lax.scan(run_period, carried, by_period)
    return carried, reshaped(outputs, lambda x: x.reshape(-1, *x.shape[2:]))
