"""`remotetune compare`."""

import argparse
import dataclasses
import sys

import remotetune
from remotetune.cli.printing import AddCommand, add_json_flag, print_json


def add_commands(add: AddCommand) -> None:
    parser = add("compare", help="show how runs differ, with their metrics and curves")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="the output folder or URL of a run, or of a sweep"
    )
    parser.add_argument("--html", metavar="FILE", help="also write it as a self-contained page")
    add_json_flag(parser)
    parser.set_defaults(run=_compare)


def _compare(args: argparse.Namespace) -> None:
    comparison = remotetune.compare(*args.runs)
    if args.html:
        print(f"The page is {comparison.save(args.html)}.", file=sys.stderr)
    print_json(dataclasses.asdict(comparison)) if args.json else print(comparison)
