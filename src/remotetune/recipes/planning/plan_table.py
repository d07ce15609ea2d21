"""A plan as a table, and in a notebook with its memory drawn."""

from remotetune.display import charts, html
from remotetune.display.text import size
from remotetune.recipes.distributed.mesh import MeshSizes
from remotetune.recipes.planning.plan import Plan


def rows(plan: Plan, *, with_parts: bool = True) -> list[tuple[str, str]]:
    found = [
        ("Run", f"{plan.task} on {plan.model}, with {plan.engine} in {plan.dtype}"),
        ("Steps", f"{plan.steps:,}" if plan.steps else "known once the host has read the rows"),
    ]
    if plan.tokens:
        lost = f"{plan.truncated_rows:,} truncated, {plan.dropped_rows:,} left without an answer"
        found += [
            ("Rows", f"{plan.train_rows:,} to train on, {plan.eval_rows:,} to evaluate on"),
            ("", f"{lost}, {plan.skipped_rows:,} skipped"),
            ("Tokens", f"{plan.tokens:,}, of which {plan.learned_tokens:,} are learned"),
            (
                "Packing",
                f"computes {plan.packed_tokens:,} where padding takes {plan.padded_tokens:,}: "
                f"{plan.packing_saving:.0%} saved",
            ),
        ]
    room = f" of {size(plan.device_memory_bytes)}" if plan.device_memory_bytes else ""
    parts = plan.memory_parts if with_parts else {}
    return [
        *found,
        ("Mesh", f"{MeshSizes(**plan.mesh)} on {plan.accelerator}"),
        ("Memory", f"about {size(plan.memory_bytes)}{room} on each device"),
        *(("", f"{size(count):>11}  {part}") for part, count in parts.items() if count),
        ("Fits", {True: "yes", False: "no", None: "not known here"}[plan.fits]),
    ]


def as_cell(plan: Plan) -> str:
    parts = {f"{part}, {size(count)}": count for part, count in plan.memory_parts.items() if count}
    remedies = [("To make it fit", "\n".join(plan.remedies))] * bool(plan.remedies)
    limits = "\n".join(map(str, plan.length_limits))
    remedies += [("With shorter rows", limits)] * bool(limits)
    return html.fragment(
        html.table([*rows(plan, with_parts=False), *remedies]),
        charts.row(charts.shares("Memory on each device", parts, plan.device_memory_bytes)),
        *(html.element("p", note) for note in plan.notes),
    )
