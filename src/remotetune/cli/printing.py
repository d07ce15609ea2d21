"""Results on standard output, for people or as JSON."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence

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


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(
                str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)
            ).rstrip()
        )


def one_line(text: str) -> str:
    """Model output with its control characters spelled out, so that it cannot drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def as_text(text: str) -> str:
    """As `one_line`, but with its line breaks and tabs."""
    return re.sub(r"[^\n\t]+", lambda found: one_line(found[0]), text)
