"""Finds how a chat template writes tool calls, by rendering probes, as patterns to read them."""

import contextlib
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from remotetune.recipes.data.templates.argument_values import JSON
from remotetune.recipes.data.templates.dialect import (
    ANSWER,
    ARGUMENTS,
    NEXT,
    QUESTION,
    THOUGHT,
    TOOL_NAME,
    Dialect,
    call_id,
)
from remotetune.recipes.data.templates.reasoning import Frame

Pattern = re.Pattern[str]

_NUMBERS = dict(zip(ARGUMENTS, (7001, 7002), strict=True))
_STRINGS = dict(zip(ARGUMENTS, (THOUGHT, NEXT + "\\"), strict=True))
# Each is bounded, so that a search stays linear.
_FIELDS = {
    TOOL_NAME: ("name", r"""[^][\s<>(){}"'][^][\n<>(){}"']{0,127}"""),
    call_id(0): ("id", r"[\w.:-]{1,128}"),
    ARGUMENTS[0]: ("key", r"""[^\s<>(){}"',=][^\n<>(){}"',=]{0,255}?"""),
}
# gpt-oss's template puts the recipient before the channel, and the model mostly after it.
_HARMONY = "to=functions."
_HARMONY_OPENING = (
    r"(?:<\|channel\|>\w{1,16} )?to=functions\.(?P<name>[\w.-]{1,128}+).{0,64}?<\|message\|>"
)
_HARMONY_PREAMBLE = "<|channel|>commentary<|message|>"


@dataclass(frozen=True)
class JsonCall:
    """The call is one JSON object, with these keys."""

    name: str
    arguments: str
    id: str
    others: Collection[str]


@dataclass(frozen=True)
class Parameters:
    """The arguments stand one by one, in tags or as in Python."""

    # Up to the value: for one that is read as a literal, and for one that is text as it stands.
    literal: Pattern | None
    text: Pattern | None
    literal_end: Pattern
    text_end: Pattern
    separator: Pattern
    # The space around a text, and the tag with which a parameter opens.
    padding: tuple[str, str]
    tag: str
    quote: str


@dataclass(frozen=True)
class CallSyntax:
    """A turn is: [lead, text, gap,] opening, body, end, {following, body, end,} closing.

    With no `body`, it is the arguments as a JSON object.
    """

    lead: str
    gap: str
    opening: Pattern
    body: JsonCall | Parameters | None
    end: Pattern
    following: Pattern | None
    closing: Pattern
    # Whether nothing marks a call, so that an answer may look like one.
    is_bare: bool

    @classmethod
    def of(cls, dialect: Dialect, frame: Frame, ends: Collection[str]) -> Self | None:
        """None if the template shows no calls, or not their names. `ends` are the end tokens."""
        if not dialect.takes_calls:
            return None
        count = 2 if dialect.takes_several_calls else 1
        turn = _rendered(dialect, frame, ends, count, _NUMBERS)
        spans, holder = _bodies(turn)
        if len(spans) != count:
            return None
        edges = [0, *itertools.chain(*spans), len(turn)]
        texts = [turn[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        opening, between, closing = map(_pieces, (texts[0], texts[1], texts[-1]))
        end = _shared(between, closing)
        following, closing = between[len(end) :], closing[len(end) :]
        body: JsonCall | Parameters | None = _json_call(holder) if holder else None
        if not holder:
            numbers = turn[slice(*spans[0])]
            assign, joint = map(_pieces, re.split("7001|7002|" + "|".join(ARGUMENTS), numbers)[1:3])
            close = _shared(joint, end)
            tag = _shared(joint[len(close) :][::-1], opening[::-1])[::-1]
            opening, following = _without(opening, tag), _without(following, tag)
            end, separator = end[len(close) :], _without(joint[len(close) :], tag)
            ways = [end + closing, end + following] if following else [end]
            last = "|".join(_regex(way, named=False) for way in ways)
            strings = _rendered(dialect, frame, ends, 1, _STRINGS)
            body = _parameters(strings, tag, assign, close, separator, last)
        if TOOL_NAME not in opening and not isinstance(body, JsonCall):
            return None
        lead, gap = _around_text(dialect, frame, ends)
        # A name that nothing precedes is looked for only at the start, or after a tag.
        first = "(?<![^>])" * (opening[:1] == [TOOL_NAME]) + _regex(opening).removeprefix(r"\s*+")
        if _HARMONY in texts[0]:
            lead, first = _HARMONY_PREAMBLE, _HARMONY_OPENING
        return cls(
            lead,
            gap,
            re.compile(first),
            body,
            re.compile(_regex(end)),
            re.compile(_regex(following)) if count > 1 else None,
            re.compile(_any_start(closing)),
            is_bare=not re.search(r"\w", "".join(opening).replace(TOOL_NAME, "")),
        )


def _rendered(
    dialect: Dialect,
    frame: Frame,
    ends: Collection[str],
    count: int,
    arguments: dict[str, Any],
    text: str = "",
) -> str:
    """What a model would write for these calls, from where its answer starts to its end token."""
    turn = dialect.probe(*dialect.calling(count, text, arguments)[:2]).rpartition(QUESTION)[2]
    turn = frame.without_empty(turn.removeprefix(frame.header))[1].removeprefix(frame.lead)
    calls, key, rest = turn.removeprefix(frame.closer).rpartition(ARGUMENTS[1])
    for end in filter(None, ends):
        rest = rest.partition(end)[0]
    return (calls + key + rest).replace(call_id(1), call_id(0))


def _around_text(dialect: Dialect, frame: Frame, ends: Collection[str]) -> tuple[str, str]:
    """What stands before and after the text that precedes a call."""
    alone, beside = (_rendered(dialect, frame, ends, 1, _NUMBERS, text) for text in ("", ANSWER))
    lead, _, rest = beside.partition(ANSWER)
    gap, calls, _ = rest.partition(alone.strip())
    return (lead.strip(), gap.strip()) if calls else ("", "")


def _bodies(turn: str) -> tuple[list[tuple[int, int]], dict[str, Any] | None]:
    """Where each call's body is, and the last one's value if they are JSON."""
    spans: list[tuple[int, int]] = []
    holder = None
    for start in (found.start() for found in re.finditer("{", turn)):
        with contextlib.suppress(ValueError):
            value, end = JSON.raw_decode(turn, start)
            is_call = _NUMBERS in value.values() and TOOL_NAME in value.values()
            if (is_call or value == _NUMBERS) and not (spans and start < spans[-1][1]):
                spans.append((start, end))
                holder = value
    listed = re.finditer(rf"(?s){ARGUMENTS[0]}.*?7001.*?{ARGUMENTS[1]}.*?7002", turn)
    return spans or [found.span() for found in listed], holder


def _json_call(holder: dict[str, Any]) -> JsonCall | None:
    name, arguments, number = (
        next((key for key, value in holder.items() if value == wanted), "")
        for wanted in (TOOL_NAME, _NUMBERS, call_id(0))
    )
    return JsonCall(name, arguments, number or "id", {*holder, "type"}) if name else None


def _parameters(
    strings: str, tag: list[str], assign: list[str], close: list[str], gap: list[str], end: str
) -> Parameters:
    """From the pieces around a number, and a call with strings. `end` follows the last value."""
    before, _, rest = strings.partition(ARGUMENTS[0])[2].partition(THOUGHT)
    after = rest.partition(ARGUMENTS[1])[0]
    opens, closes = _pieces(before), _without(_pieces(after), [*gap, *tag])
    quote = opens[-1] if opens[:-1] == assign and opens and len(opens[-1]) > 1 else ""
    is_literal = quote or NEXT + "\\\\" in strings
    key = [*tag, ARGUMENTS[0]]
    another = _regex([*gap, *key, *_shared(assign, opens)], named=False)
    return Parameters(
        literal=re.compile(_regex(key + assign)) if opens != assign else None,
        text=None if is_literal else re.compile(_regex(key + opens)),
        literal_end=re.compile(_regex(close)),
        # Nothing is escaped in a text, so only what follows shows that a quote or a tag ends it.
        text_end=re.compile(_regex(closes).removeprefix(r"\s*+") + f"(?={another}|{end})"),
        separator=re.compile(_regex(gap)),
        padding=(before[len(before.rstrip()) :], after[: len(after) - len(after.lstrip())]),
        tag="".join(tag) if "".join(tag).startswith("<") else "",
        quote=quote,
    )


def _pieces(text: str) -> list[str]:
    """Tags, words and signs. A model is free in the space between them."""
    parts = re.split(rf"({'|'.join(_FIELDS)}|\b\d+\b)", text)
    return [piece for part in parts for piece in re.findall(r"<[^<>]*>?|\w+|\S", part)]


def _regex(pieces: Sequence[str], *, named: bool = True) -> str:
    regex = ""
    for index, piece in enumerate(pieces):
        group, pattern = _FIELDS.get(piece, ("", re.escape(piece)))
        if group and named:
            pattern = f"(?P={group})" if piece in pieces[:index] else f"(?P<{group}>{pattern})"
        regex += r"\s*+" + (r"\d++" if piece.isdigit() else pattern)  # Some number their calls.
    return regex


def _any_start(pieces: Sequence[str]) -> str:
    """Calls that are whole count even if what closes their list is cut off."""
    return "".join(f"(?:{_regex([piece], named=False)}" for piece in pieces) + ")?" * len(pieces)


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [piece for piece, _ in pairs]


def _without(pieces: list[str], suffix: list[str]) -> list[str]:
    return pieces[: max(0, len(pieces) - len(suffix))]
