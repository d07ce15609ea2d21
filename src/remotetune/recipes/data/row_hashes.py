"""Hashes by which rows count as the same, whatever their case and spacing."""

import hashlib

from remotetune.recipes.data.schemas.row_schemas import Row


def hashes(row: Row) -> bytes:
    """Two of eight bytes each: of what the row asks, and of all its text."""
    if row.text is None:
        texts = [message["content"] for message in row.messages]
        start = min(row.answers, default=len(texts))
        asked, rest = " ".join(texts[:start]), " ".join(texts[start:])
    else:
        start = row.starts[0] if row.starts and row.starts[0] else len(row.text)
        asked, rest = row.text[:start], row.text[start:]
    state = hashlib.blake2b(" ".join(asked.casefold().split()).encode(), digest_size=8)
    prompt = state.digest()
    state.update(" ".join(rest.casefold().split()).encode())
    return prompt + state.digest()
