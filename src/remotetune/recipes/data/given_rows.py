"""The rows that a `Trainer` is given a few at a time, as examples."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from remotetune.errors import DataError
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.data import in_memory
from remotetune.recipes.data.dataset import Facts
from remotetune.recipes.data.in_memory import NAME
from remotetune.recipes.data.loading import read_into
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.sources import Files
from remotetune.recipes.data.tokens import Example

TOKEN_COLUMNS = ("prompt_ids", "completion_ids")


def listed(rows: Any) -> list[Any]:
    if isinstance(rows, Mapping) and not hasattr(rows, "num_rows"):
        raise DataError("The rows are one dictionary.\n  Give a list, with one for each row.")
    is_rows = isinstance(rows, Iterable) or hasattr(rows, "to_batches")
    if isinstance(rows, str | bytes) or not is_rows:
        raise DataError(f"The rows are {rows!r:.80}.\n  Give a list of dictionaries, or a table.")
    if not (found := list(in_memory.records(rows))):
        raise DataError("There are no rows.\n  Give at least one.")
    return found


def are_tokens(records: Sequence[Any]) -> bool:
    return all(isinstance(one, Mapping) and one.keys() >= {*TOKEN_COLUMNS} for one in records)


def read(records: Sequence[Any], settings: DataConfig) -> tuple[list[Row], Facts]:
    """As sft reads a file of them. Nothing is cached, since a loop's rows are seldom seen twice."""
    with tempfile.TemporaryDirectory() as name:
        in_memory.write(records, path := Path(name, NAME))
        dataset = read_into(Path(name), Files(NAME, {NAME: path}), settings)
        return list(dataset), dataset.facts


def of_tokens(records: Sequence[Any], embeddings: int, context: int) -> list[Example]:
    examples = []
    for number, record in enumerate(records, 1):
        prompt, completion = (np.asarray(record[column]) for column in TOKEN_COLUMNS)
        for column, ids in zip(TOKEN_COLUMNS, (prompt, completion), strict=True):
            is_listed = ids.ndim == 1 and len(ids) and ids.dtype.kind in "iu"
            if not (is_listed and 0 <= ids.min() <= ids.max() < embeddings):
                raise DataError(
                    f"Row {number}: {column} is not a list of tokens from 0 to {embeddings - 1}.\n"
                    "  Give at least one, as sample(returns='tokens') does."
                )
        if len(prompt) + len(completion) > context:
            raise DataError(
                f"Row {number} has {len(prompt) + len(completion):,} tokens, and the model takes "
                f"{context:,}.\n  Shorten it."
            )
        examples.append(Example.of_ids([*prompt, *completion], learned_from=len(prompt)))
    return examples
