"""Reads what one device receives from others, in a step that XLA has split over a mesh."""

import collections
import math
import re
import tempfile
from pathlib import Path
from typing import Any

_HEADER = re.compile(r"^(ENTRY )?%?(\S+) .*\{$")
_OPERATION = re.compile(r"= (\(.*?\)|\S+) ([\w-]+)\(")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|to_apply|body|true_computation|false_computation)=%?([\w.-]+)")
# How many times its result a device receives in a ring of n.
_RECEIVED = {
    "all-gather": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "collective-permute": lambda n: 1,
}


def partitioned(lowered: Any) -> str:
    """The program as it was just after the split, before a CPU widens its types."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        lowered.compile(options)
        dumps = sorted(Path(folder).glob("*after_spmd-partitioning*.txt"))
        return dumps[-1].read_text() if dumps else ""


def received(program: str, open_turns: int) -> dict[tuple[str, str], float]:
    """Bytes by collective and type. A loop whose end is data is taken to have `open_turns`."""
    bodies: dict[str, list[str]] = collections.defaultdict(list)
    name = entry = ""
    for line in program.splitlines():
        if header := _HEADER.match(line):
            name, entry = header[2], header[2] if header[1] else entry
        bodies[name].append(line)
    totals: dict[tuple[str, str], float] = collections.defaultdict(float)

    def add(name: str, times: int) -> None:
        for line in bodies[name]:
            if not (operation := _OPERATION.search(line)):
                continue
            result, kind = operation.groups()
            for dtype, bits, shape in _ARRAY.findall(result) if kind in _RECEIVED else ():
                size = math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) / 8
                totals[kind, dtype] += times * size * _RECEIVED[kind](_group_size(line))
            turns = 1
            if condition := re.search(r"condition=%?([\w.-]+)", line):
                end = re.search(r"s32\[\] constant\((\d+)\)", "".join(bodies[condition[1]]))
                turns = int(end[1]) if end else open_turns
            for called in _CALLED.findall(line):
                add(called, times * turns)

    add(entry, 1)
    return dict(totals)


def _group_size(line: str) -> int:
    """XLA lists the groups, gives their shape, or names the axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if shape := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(shape[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"('\w+')=(\d+)", named[1]))
        axes = re.findall(r"('\w+')(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    if "source_target_pairs" in line:
        return 2
    raise ValueError(f"The groups of this collective have an unknown form: {line}")
