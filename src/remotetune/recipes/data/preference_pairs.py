"""Tokenizes a preference pair, with separate limits for the prompt and the answers."""

import sys

from remotetune.errors import DataError
from remotetune.recipes.config.sections import DpoConfig
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenize import ChatEncoder, MaskedIds
from remotetune.recipes.data.tokens import Example


def pair_example(row: Row, encoder: ChatEncoder, settings: DpoConfig) -> Example:
    assert row.rejected
    rows, are_escaped = zip(*map(encoder.prepared, (row, row.rejected)), strict=True)
    sides = [_one_sequence(side, encoder) for side in rows]
    prompt = min(learned.index(True) for _, learned in sides)
    # A prompt loses its opening, but not the start token, which models lean on.
    surplus = max(0, prompt - (settings.max_prompt_length or prompt))
    spared = int(sides[0][0][0] == encoder.tokenizer.bos_token_id and prompt - surplus > 1)
    end = prompt + (settings.max_completion_length or sys.maxsize - prompt)
    sequences = [
        encoder.cut(
            ids[:spared] + ids[spared + surplus : end],
            learned[:spared] + learned[spared + surplus : end],
        )
        for ids, learned in sides
    ]
    longest = max(len(ids) for ids, _ in sides)
    truncated = surplus > 0 or longest > min(end, encoder.max_length)
    whole = tuple(seq for seq in sequences if seq)
    unasked = any(map(encoder.template.reasons_against_prompt, rows))
    return Example(whole if len(whole) == 2 else (), truncated, any(are_escaped), False, unasked)


def _one_sequence(row: Row, encoder: ChatEncoder) -> MaskedIds:
    # TRL counts the separator after an answer, and a pair's loss is meant to be TRL's.
    first, *others = encoder.sequences(row, separators=True)
    if others:
        raise DataError(
            f"{row.place} has answers of several turns, and the model's chat template rewrites "
            "earlier turns.\n  Let the two conversations differ in their last turn alone."
        )
    return first
