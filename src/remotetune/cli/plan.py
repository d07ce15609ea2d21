"""`remotetune plan`."""

import argparse
import dataclasses

import remotetune
from remotetune.cli.printing import AddCommand, add_json_flag, print_json, print_table
from remotetune.cli.settings import add_config_argument
from remotetune.display.text import as_text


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


def _plan(args: argparse.Namespace) -> None:
    from remotetune.recipes.config.loading import from_text, resolve
    from remotetune.recipes.planning.plan import check_fits

    config = resolve(args.config, from_text(args.settings))
    plan = remotetune.plan(config)
    print_json(dataclasses.asdict(plan)) if args.json else _show(plan)
    check_fits(plan, config)


def _show(plan: "remotetune.Plan") -> None:
    from remotetune.recipes.planning.plan import table_rows

    print_table(table_rows(plan))
    if plan.notes:
        print("", *map(as_text, plan.notes), sep="\n")
