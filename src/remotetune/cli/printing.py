"""Results on standard output, for people or as JSON."""

import argparse
import json
import os
import sys
from collections.abc import Callable

from remotetune.display.text import Rows, table

AddCommand = Callable[..., argparse.ArgumentParser]


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_detached(job_id: str, *, as_json: bool) -> None:
    print(
        f"Follow it with `remotetune logs -f {job_id}`, then `remotetune download {job_id}`.",
        file=sys.stderr,
    )
    print(json.dumps({"id": job_id}) if as_json else job_id)


def print_table(rows: Rows) -> None:
    print(table(rows))


def drop_output() -> None:
    """Python would try again at exit what could not be written, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
