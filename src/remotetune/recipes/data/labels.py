"""A classifier's labels, and its texts as tokens."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from remotetune.errors import DataError
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenize import check_embedded, fingerprint
from remotetune.recipes.data.tokens import Example

_SHOWN = 8


def choose_labels(
    rows: Sequence[Row],
    eval_rows: Sequence[Row],
    inherited: Sequence[str],
    config: Mapping[str, Any],
) -> tuple[str, ...]:
    """The parent adapter's, or the model's if they cover the rows', or the rows' own in order."""
    found = {row.label for row in rows if row.label}
    own = config.get("id2label") or {}
    if inherited:
        labels = tuple(inherited)
    elif found <= set(own.values()):
        labels = tuple(own[number] for number in sorted(own, key=int))
    else:
        are_numbers = all(label.removeprefix("-").isdecimal() for label in found)
        labels = tuple(sorted(sorted(found), key=int) if are_numbers else sorted(found))
    if len(labels) < 2:
        raise DataError(
            f"Every row has the label {labels[0]!r}.\n  Check the column in data.columns.label."
        )
    check_labels(itertools.chain(rows if inherited else (), eval_rows), labels)
    return labels


def head_settings(labels: Sequence[str]) -> dict[str, Any]:
    """What a classifier's configuration says of its labels, under transformers' names."""
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
        "problem_type": "single_label_classification",
    }


def check_labels(rows: Iterable[Row], labels: Sequence[str]) -> None:
    known = set(labels)
    unknown = (row for row in rows if row.label not in known)
    if first := next(unknown, None):
        count = 1 + sum(1 for _ in unknown)
        listing = ", ".join(labels[:_SHOWN]) + ", ..." * (len(labels) > _SHOWN)
        raise DataError(
            f"{first.place} has the label {first.label!r}, and {count:,} "
            f"row(s) in all have one that the classifier lacks.\n  It has: {listing}\n"
            "  Fix those rows, or train a new classifier on rows with every label."
        )


class LabelEncoder:
    """A row is its text as transformers' own pipeline encodes it, and then its label's number."""

    def __init__(
        self, tokenizer: Any, labels: Sequence[str], max_length: int, embeddings: int
    ) -> None:
        self._tokenizer = tokenizer
        self._numbers = {label: number for number, label in enumerate(labels)}
        self._embeddings = embeddings
        # RoBERTa has two positions that no token can take, which only its tokenizer knows.
        self.max_length: int = min(max_length, tokenizer.model_max_length)

    @property
    def key(self) -> list[object]:
        """All that decides a row's tokens."""
        return [fingerprint(self._tokenizer), list(self._numbers), self._embeddings]

    def example(self, row: Row) -> Example:
        ids = self._tokenizer.encode(row.text, verbose=False)
        if truncated := len(ids) > self.max_length:
            ids = self._tokenizer.encode(row.text, truncation=True, max_length=self.max_length)
        # transformers reads a decoder at the last token that is not the pad token.
        while len(ids) > 1 and ids[-1] == self._tokenizer.pad_token_id:
            ids.pop()
        if not ids:
            raise DataError(f"{row.place} has no tokens.\n  Give it a text.")
        check_embedded(ids, self._tokenizer, self._embeddings)
        label = 0 if row.label is None else self._numbers[row.label]
        return Example.of_ids([*ids, label], learned_from=len(ids), truncated=truncated)
