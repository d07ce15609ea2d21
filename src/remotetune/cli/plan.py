"""`remotetune plan`."""

import argparse
import dataclasses

import remotetune
from remotetune.cli.printing import AddCommand, add_json_flag, as_text, print_json, print_table
from remotetune.cli.settings import add_config_argument


def add_commands(add: AddCommand) -> None:
    parser = add(
        "plan",
        help="say what a run will do and whether it fits, without loading weights",
        usage="%(prog)s [CONFIG] [--SETTING VALUE ...] [--json]",
        epilog="It takes every setting that `tune --help` lists.",
    )
    add_config_argument(parser)
    add_json_flag(parser)
    parser.set_defaults(run=_plan)


def _plan(arguments: argparse.Namespace) -> None:
    from remotetune.recipes.planning.report import check_fits
    from remotetune.recipes.settings import from_text, resolve

    config = resolve(arguments.config, from_text(arguments.settings))
    plan = remotetune.plan(config)
    print_json(dataclasses.asdict(plan)) if arguments.json else _show(plan)
    check_fits(plan, config)


def _show(plan: "remotetune.Plan") -> None:
    from remotetune.recipes.mesh import MeshSizes
    from remotetune.recipes.notices import size

    rows = [
        ("Run", f"{plan.task} on {plan.model}, with {plan.engine} in {plan.dtype}"),
        ("Steps", f"{plan.steps:,}" if plan.steps else "known once the host has read the rows"),
    ]
    if plan.tokens:
        lost = f"{plan.truncated_rows:,} truncated, {plan.dropped_rows:,} left without an answer"
        rows += [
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
    rows += [
        ("Mesh", f"{MeshSizes(**plan.mesh)} on {plan.accelerator}"),
        ("Memory", f"about {size(plan.memory_bytes)}{room} on each device"),
        *(("", f"{size(n):>11}  {part}") for part, n in plan.memory_parts.items() if n),
        ("Fits", {True: "yes", False: "no", None: "not known here"}[plan.fits]),
    ]
    print_table(rows)
    if plan.notes:
        print("", *map(as_text, plan.notes), sep="\n")
