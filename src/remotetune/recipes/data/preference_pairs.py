"""Tokenizes a preference pair, with separate limits for the prompt and the answers."""

import sys

from remotetune.errors import DataError
from remotetune.recipes.config.sections import DpoConfig
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenize import Codec, Marked
from remotetune.recipes.data.tokens import Example


def pair_example(row: Row, codec: Codec, settings: DpoConfig) -> Example:
    assert row.rejected
    rows, are_quoted = zip(*map(codec.prepared, (row, row.rejected)), strict=True)
    sides = [_one_run(side, codec) for side in rows]
    prompt = min(learned.index(True) for _, learned in sides)
    # A prompt loses its opening, but not the start token, which models lean on.
    surplus = max(0, prompt - (settings.max_prompt_length or prompt))
    spared = int(sides[0][0][0] == codec.tokenizer.bos_token_id and prompt - surplus > 1)
    end = prompt + (settings.max_completion_length or sys.maxsize - prompt)
    runs = [
        codec.cut(
            ids[:spared] + ids[spared + surplus : end],
            learned[:spared] + learned[spared + surplus : end],
        )
        for ids, learned in sides
    ]
    longest = max(len(ids) for ids, _ in sides)
    truncated = surplus > 0 or longest > min(end, codec.max_length)
    whole = tuple(run for run in runs if run)
    unasked = any(map(codec.template.reasons_against_prompt, rows))
    return Example(whole if len(whole) == 2 else (), truncated, any(are_quoted), False, unasked)


def _one_run(row: Row, codec: Codec) -> Marked:
    # TRL counts the separator after an answer, and a pair's loss is meant to be TRL's.
    first, *others = codec.runs(row, separators=True)
    if others:
        raise DataError(
            f"{row.place} has answers of several turns, and the model's chat template rewrites "
            "earlier turns.\n  Let the two conversations differ in their last turn alone."
        )
    return first
