"""Tokenizes a set of rows, and accounts for those that `max_length` cuts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remotetune.errors import DataError
from remotetune.recipes.data.shapes import Row
from remotetune.recipes.data.tokenize import Example
from remotetune.recipes.notices import notice


@dataclass(frozen=True)
class Examples:
    """`truncated` rows lost some tokens; `dropped` rows lost their whole answer."""

    kept: list[Example]
    truncated: int
    dropped: int


def tokenize_rows(
    rows: Sequence[Row], tokenize: Callable[[Row], Example], max_length: int, kind: str
) -> Examples:
    examples = [tokenize(row) for row in rows]
    kept = [example for example in examples if example.runs]
    dropped = [row.place for row, example in zip(rows, examples, strict=True) if not example.runs]
    truncated = sum(example.truncated for example in kept)
    limit = f"max_length={max_length}"
    if dropped and not kept:
        raise DataError(
            f"{limit} cuts off the whole answer of all {len(rows):,} {kind} rows.\n"
            "  Raise data.max_length (up to the model's own limit), or shorten the prompts."
        )
    if dropped:
        notice(
            f"{limit} cuts off the whole answer of {len(dropped):,} of {len(rows):,} {kind} rows, "
            f"which are left out (the first is {dropped[0]})."
        )
    if truncated:
        notice(f"A length limit cuts {truncated:,} of {len(rows):,} {kind} rows short ({limit}).")
    return Examples(kept, truncated, len(dropped))
