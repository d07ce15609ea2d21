"""The metrics that have a name. Each compares an answer with the row's own."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal

from remotetune.errors import missing_extra
from remotetune.recipes.data.schemas.messages import Message

Answers = Sequence[str | list[Message]]
Scores = list[float | None]

# A hyphen after a letter or a digit is no sign.
_NUMBER = re.compile(
    r"(?:(?<!\w)-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
)
_NOT_JSON = object()


def exact_match(completions: Answers, references: Answers) -> Scores:
    pairs = zip(completions, references, strict=True)
    return [float(text_of(ours).strip() == text_of(theirs).strip()) for ours, theirs in pairs]


def last_number(completions: Answers, references: Answers) -> Scores:
    pairs = zip(map(_last_number, completions), map(_last_number, references), strict=True)
    return [None if theirs is None else float(ours == theirs) for ours, theirs in pairs]


def json_valid(completions: Answers) -> Scores:
    return [float(_parsed(answer) is not _NOT_JSON) for answer in completions]


def json_match(completions: Answers, references: Answers) -> Scores:
    pairs = zip(map(_parsed, completions), map(_parsed, references), strict=True)
    return [None if theirs is _NOT_JSON else float(ours == theirs) for ours, theirs in pairs]


def chrf(completions: Answers, references: Answers) -> Scores:
    try:
        from sacrebleu.metrics.chrf import CHRF
    except ImportError:
        raise missing_extra("torch", "sacrebleu, which computes chrf,") from None
    metric, pairs = CHRF(), zip(completions, references, strict=True)
    return [metric.sentence_score(text_of(ours), [text_of(theirs)]).score for ours, theirs in pairs]


BUILT_IN = {one.__name__: one for one in (exact_match, last_number, json_valid, json_match, chrf)}


def text_of(answer: str | list[Message]) -> str:
    """A message's text, and after that its tool calls as JSON."""
    if isinstance(answer, str):
        return answer
    functions = (call["function"] for call in answer[-1].get("tool_calls", ()))
    calls = [{key: one.get(key) for key in ("name", "arguments")} for one in functions]
    written = json.dumps(calls, ensure_ascii=False, sort_keys=True) if calls else ""
    return "\n".join(filter(None, [answer[-1]["content"], written]))


def _last_number(answer: str | list[Message]) -> Decimal | None:
    found = _NUMBER.findall(text_of(answer).replace("\N{MINUS SIGN}", "-"))
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def _parsed(answer: str | list[Message]) -> object:
    def number(text: str) -> tuple[Decimal]:
        return (Decimal(text),)  # Equal for 1 and 1.0, and unlike `true`.

    try:
        # `int` refuses NaN and Infinity, which are not JSON.
        return json.loads(text_of(answer), parse_int=number, parse_float=number, parse_constant=int)
    except (ValueError, ArithmeticError, RecursionError):
        return _NOT_JSON
