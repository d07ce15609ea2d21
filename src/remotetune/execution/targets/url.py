"""Takes a target's URL apart."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

from remotetune.errors import TargetError, suggestion


@dataclass(frozen=True)
class TargetUrl:
    """scheme://machines/path?option=value&..."""

    machines: str
    path: str
    options: dict[str, str]

    @classmethod
    def parse(cls, url: str, *, form: str, options: Collection[str] | None = None) -> Self:
        """`form` shows how the URL is written. With `options`, no others are allowed."""
        rest, _, query = url.partition("://")[2].partition("?")
        machines, _, path = rest.partition("/")
        if re.search(r"(^|,)[^@,]*:[^@,]*@", machines):  # The URL is stored, and shown.
            raise TargetError(f"A target cannot hold a password.\n  Write it as {form}")
        pairs = (pair.partition("=") for pair in query.split("&") if pair)
        given = {unquote(name): unquote(value) for name, _, value in pairs}
        for name in given:
            if options is not None and name not in options:
                raise TargetError(
                    f"{url} has the unknown option {name!r}.{suggestion(name, options)}\n"
                    f"  The options are: {', '.join(options)}"
                )
        return cls(machines, unquote(path).rstrip("/"), given)


def malformed(url: str, form: str) -> TargetError:
    return TargetError(f"{url!r} is not a valid target.\n  Write it as {form}")
