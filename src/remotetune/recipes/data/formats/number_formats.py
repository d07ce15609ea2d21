"""A cell's value as its number format shows it, with English names and separators."""

import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from typing import Any

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|a/p|e[+-]0+|y+|m+|d+|h+|s+(?:\.0+)?|.', re.I | re.S
)
_CONDITION = re.compile(r"\[([<>=]+)(-?\d*\.?\d+)]")
_TESTS = {
    **{"<": operator.lt, "<=": operator.le, "=": operator.eq},
    **{">": operator.gt, ">=": operator.ge, "<>": operator.ne},
}
_DIGITS = ("0", "#", "?")
# These follow the settings of whoever opens the file, so they have no one form.
_OF_THE_READER = re.compile(r"mm-dd-yy$|m/d/yy h:mm$|\[\$-(F[48]00|x-sys)", re.I)
# The last two digits of a locale's number give its language.
_NOT_ENGLISH = re.compile(r"\[\$[^]-]*-(?![0-9a-f]*09]|en\b)", re.I)
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_DAY_ZERO = datetime.datetime(1899, 12, 30)
_SECONDS = {"h": 3600, "m": 60, "s": 1}

Temporal = datetime.datetime | datetime.date | datetime.time | datetime.timedelta


class UnknownFormatError(Exception):
    pass


def text(value: str, style: str) -> str:
    if "@" not in style or "@" not in (tokens := _sections(style)[-1]):
        return value
    return "".join(value if token == "@" else _literal(token) for token in tokens)


def number(value: float, style: str) -> str:
    plain = f"{abs(value):.15g}" if isinstance(value, float) else str(abs(value))
    if style == "General":
        return "-" * (value < 0) + plain
    (tokens, has_sign), size = _section_for(value, style), Decimal(plain)
    if not any(token in _DIGITS for token in tokens):
        shown = "".join(plain if t.lower() in ("general", "@") else _literal(t) for t in tokens)
    elif "/" in tokens and "?" in tokens:
        shown = _fraction(Fraction(size), "".join(tokens))
    else:
        shown = _decimal(size * 100 ** tokens.count("%"), tokens)
    return "-" * (has_sign and bool(re.search("[1-9]", shown))) + shown.strip()


def date_time(value: Temporal, style: str) -> str:
    if _OF_THE_READER.match(style) or style == "General":
        return str(value).removesuffix(" 00:00:00")
    tokens = _sections(style)[0]
    codes = [token.lower() for token in tokens]
    if isinstance(value, datetime.timedelta):
        value = _DAY_ZERO + value
    elif isinstance(value, datetime.time):
        value = datetime.datetime.combine(_DAY_ZERO, value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    places = max(len(code.partition(".")[2]) if code[0] == "s" else 0 for code in codes)
    value += datetime.timedelta(seconds=0.5 / 10**places)
    has_names = any(code.startswith(("mmm", "ddd")) for code in codes)
    if value < _DAY_ZERO or (has_names and _NOT_ENGLISH.search(style)):
        raise UnknownFormatError
    units = {n: c.lstrip("[")[0] for n, c in enumerate(codes) if re.match(r"[ymdhs]|\[[hms]+]", c)}
    order = ["", *units.values(), ""]
    for (index, unit), before, after in zip(units.items(), order, order[2:], strict=False):
        is_minute = unit == "m" and len(codes[index]) < 3 and (before == "h" or after == "s")
        code = codes[index].replace("m", "n") if is_minute else codes[index]
        tokens[index] = f'"{_part(value, code, bool({"am/pm", "a/p"} & set(codes)))}"'
    halves = {"am/pm": ("AM", "PM")[value.hour >= 12], "a/p": "AP"[value.hour >= 12]}
    return "".join(halves.get(token.lower()) or _literal(token) for token in tokens).strip()


def _part(value: datetime.datetime, code: str, has_halves: bool) -> str:
    """`n` means minutes."""
    if code[0] == "[":
        elapsed = int((value - _DAY_ZERO).total_seconds()) // _SECONDS[code[1]]
        return str(elapsed).zfill(len(code) - 2)
    code, point, places = code.partition(".")
    if code[0] == "y":
        return str(value.year)[-2 if len(code) < 3 else 0 :]
    if code[0] in "md" and len(code) > 2:
        names, index = (_MONTHS, value.month - 1) if code[0] == "m" else (_DAYS, value.weekday())
        return names.split()[index][: {"mmm": 3, "ddd": 3, "mmmmm": 1}.get(code)]
    hour = (value.hour % 12 or 12) if has_halves else value.hour
    counts = {"m": value.month, "d": value.day, "h": hour, "n": value.minute, "s": value.second}
    return str(counts[code[0]]).zfill(len(code)) + point + f"{value.microsecond:06}"[: len(places)]


def _sections(style: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    # openpyxl's copy of the built-in accounting format lacks its semicolons.
    for token in _TOKEN.findall(style.replace("_)_(", "_);_(")):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _section_for(value: float, style: str) -> tuple[list[str], bool]:
    """Its tokens, and whether a minus goes before them."""
    first, *others = _sections(style)
    sections = [first, *(one for one in others if "@" not in one)][:3]
    usual: list[Any] = [(">" if len(sections) == 3 else ">=", 0), ("<", 0)]
    for index, tokens in enumerate(sections[:-1]):
        own = _CONDITION.search("".join(tokens))
        test, bound = own.groups() if own else usual[index]
        if test not in _TESTS:
            raise UnknownFormatError
        if _TESTS[test](value, float(bound)):
            return tokens, value < 0 and bool(own)
    return sections[-1], value < 0 and (len(sections) == 1 or bool(_CONDITION.search(style)))


def _decimal(size: Decimal, tokens: list[str]) -> str:
    slots = [n for n, token in enumerate(tokens) if token in _DIGITS]
    point = tokens.index(".") if "." in tokens[: slots[-1] + 2] else slots[-1] + 1
    whole, decimals = [n for n in slots if n < point], [n for n in slots if n > point]
    shown = ["" if re.match("[0#?]|e[+-]", token, re.I) else _literal(token) for token in tokens]
    is_grouped = False
    for index, token in enumerate(tokens):
        if token == "," and index > slots[0] and tokens[index - 1] in (*_DIGITS, ","):
            shown[index] = ""
            is_grouped |= bool(whole) and index < whole[-1]
            size /= 1 if whole and index < whole[-1] else 1000
    with localcontext(rounding=ROUND_HALF_UP):
        for index, token in enumerate(tokens):
            if re.match("e[+-]", token, re.I):
                if len(whole) != 1:
                    raise UnknownFormatError
                power = int(f"{size:.{len(decimals)}e}".partition("e")[2]) if size else 0
                sign = "-" if power < 0 else token[1].strip("-")
                shown[index] = token[0] + sign + str(abs(power)).zfill(len(token) - 2)
                size = size.scaleb(-power)
        digits, _, rest = f"{size:.{len(decimals)}f}".partition(".")
    for place, index in enumerate(decimals):
        shown[index] = rest[place] if tokens[index] == "0" or int(rest[place:]) else ""
    digits = digits.lstrip("0").zfill(len("".join(tokens[n] for n in whole).lstrip("#?")))
    groups = [d + "," * (is_grouped and n > 0 and n % 3 == 0) for n, d in enumerate(digits[::-1])]
    for index in reversed(whole):
        shown[index] = groups.pop(0) if groups else ""
    first = whole[0] if whole else point
    shown[first] = "".join(reversed(groups)) + shown[first]
    return "".join(shown)


def _fraction(size: Fraction, style: str) -> str:
    if not (found := re.fullmatch(r"([#0]\\? )?\?+/(\?+|[1-9]\d*)", style)):
        raise UnknownFormatError
    has_whole, below = found.groups()
    is_fixed = below.isdecimal()
    under = int(below) if is_fixed else size.limit_denominator(10 ** len(below) - 1).denominator
    over = int(size * under + Fraction(1, 2))
    whole, over = divmod(over, under) if has_whole else (0, over)
    return f"{whole or ''} {over}/{under}" if over else str(whole)


def _literal(token: str) -> str:
    """Padding and colours show nothing."""
    if token[0] in '"\\':
        return token[1:-1] if token[0] == '"' else token[1:]
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if re.match(r"(?![tz])[a-z]|\[(dbnum|natnum)", token, re.I):
        raise UnknownFormatError
    return "" if token[0] in "[_*" else token
