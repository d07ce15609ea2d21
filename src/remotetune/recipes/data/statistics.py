"""What `remotetune data` says of rows: their plain form, their lengths and their repeats."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from remotetune.recipes.data import row_hashes
from remotetune.recipes.data.dataset import Numbers, RowDataset
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.messages.notices import counting


def canonical(row: Row) -> dict[str, Any]:
    """The same whatever shape and format the row came in, and itself a row that can be read."""
    beside = {"tools": row.tools, "chat_template_kwargs": row.template_kwargs, "label": row.label}
    extra = {name: value for name, value in beside.items() if value}
    if row.text is None and row.rejected:
        start = min(row.answers[0], row.rejected.answers[0])
        prompt, sides = list(row.messages[:start]), (row, row.rejected)
        chosen, rejected = (_messages(side)[start:] for side in sides)
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **extra}
    if row.text is None:
        return {"messages": _messages(row), **extra}
    if row.rejected and row.rejected.text:
        start = row.starts[0]
        answers = {"chosen": row.text[start:], "rejected": row.rejected.text[start:]}
        return {"prompt": row.text[:start], **answers}
    if row.stops:
        return {"segments": [{"label": label, "text": text} for text, label in row.segments]}
    return {"text": row.text, **extra} | ({"answer_starts": list(row.starts)} if row.starts else {})


def _messages(row: Row) -> list[dict[str, Any]]:
    return [
        {"role": message["role"], "content": message["content"], **message}
        | ({"weight": 0} if message["role"] == "assistant" and index not in row.answers else {})
        for index, message in enumerate(row.messages)
    ]


@dataclass(frozen=True)
class Statistics:
    """For each row: its characters, a hash of it, and a hash of what it asks."""

    characters: Numbers
    wholes: Numbers
    prompts: Numbers

    @classmethod
    def of(cls, rows: RowDataset) -> Self:
        facts = map(_facts, counting(rows, f"Comparing {rows.facts.name}", "rows"))
        return cls(*np.fromiter(facts, np.dtype((np.int64, 3)), len(rows)).T)

    def of_rows(self, numbers: Numbers) -> Self:
        return type(self)(self.characters[numbers], self.wholes[numbers], self.prompts[numbers])

    def duplicates(self) -> Numbers:
        """Each row that repeats an earlier one, with that one."""
        _, firsts, groups = np.unique(self.wholes, return_index=True, return_inverse=True)
        later = np.flatnonzero(firsts[groups] != np.arange(len(groups)))
        return np.stack([later, firsts[groups[later]]], axis=1)

    def asked_in(self, other: Self) -> Numbers:
        """The rows whose prompt the other has too."""
        return np.flatnonzero(np.isin(self.prompts, other.prompts))


def _facts(row: Row) -> tuple[int, int, int]:
    sides = filter(None, (row, row.rejected))
    length = max(
        len(one.text or "") + sum(len(m["content"]) for m in one.messages) for one in sides
    )
    asked = int.from_bytes(row_hashes.hashes(row)[:8], signed=True)
    return length, _hash(json.dumps(canonical(row))), asked


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
