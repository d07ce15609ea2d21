"""Finds the secrets in a call that nobody has captured, such as a token in a global."""

import collections
import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterable, Mapping

from remotetune.env_vars import user_env_vars
from remotetune.execution.jobs.token_patterns import TOKEN
from remotetune.execution.serialization.object_path import names_used_by

_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|secret|api[_-]?key)\d*$", re.IGNORECASE)
_KEY_NAME = re.compile(
    r"(token|(access|secret|private|auth|wandb|kaggle)[_-]?key|authorization|(^|_)(pass|pat))\d*$",
    re.IGNORECASE,
)
# No path, no special token of a tokenizer, no sentence.
_PASSWORD = re.compile(r"(?![/~.<\[])\S{8,}")
_NO_WORD = re.compile(rf"(?![A-Za-z]?[a-z-]*$){_PASSWORD.pattern}")
_KEY = re.compile(r"(?![/~.<\[])(?=.*\d)(?=.*[A-Za-z\d]{12})(Bearer )?\S{16,}")
# A longer text is data. Searching all of that would take longer than sending it.
_MAX_SEARCHED = 4096
_MIN_TOKEN = 20
# So is a column of passwords.
_MAX_PER_NAME = 20


def secrets_in_globals(function: object) -> dict[str, str]:
    """The secrets among a function's globals and defaults, which its file may spell out."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "__func__", function))  # type: ignore[arg-type]
    if not isinstance(function, types.FunctionType):
        return {}
    named = (*function.__globals__.items(), *names_used_by(function))
    return {k: v for k, v in named if type(v) is str and _is_credential(k, v)}


class SecretScan:
    def __init__(self, captured: Mapping[str, str]) -> None:
        self._counts = collections.Counter(captured.keys())
        self._known = set(captured.values())
        # By a name for the user, the values to look out for.
        self.candidates: dict[str, str] = {}
        flags = (word.partition("=") for word in sys.argv)
        words = [part for flag, _, value in flags for part in (flag, value) if part]
        options = ((name, value) for name, value in itertools.pairwise(words) if name[0] == "-")
        env = user_env_vars()
        self.consider([*env.items(), *options])
        for name, value in env.items():  # Under its name, a later process can put it back.
            if len(value) <= _MAX_SEARCHED and TOKEN.fullmatch(value):
                self._add(name, value)

    def consider(self, named: Iterable[tuple[object, object]]) -> bool:
        """Environment variables, arguments or globals. Returns whether it found a new secret."""
        count = len(self.candidates)
        for name, value in named:
            if type(value) is str and type(name) is str and _is_credential(name, value):
                self._add(name, value)
        return len(self.candidates) > count

    def search(self, text: str) -> bool:
        """Returns whether it holds a new one."""
        count = len(self.candidates)
        is_searched = _MIN_TOKEN <= len(text) <= _MAX_SEARCHED
        # Prose has no word that long, which shows far sooner than the pattern could say so.
        if is_searched and max(map(len, text.split()), default=0) >= _MIN_TOKEN:
            for token in TOKEN.findall(text):
                self._add("a token", token)
        return len(self.candidates) > count

    def _add(self, name: str, value: str) -> None:
        if value not in self._known and self._counts[name] < _MAX_PER_NAME:
            self._known.add(value)
            self._counts[name] += 1
            number = self._counts[name]
            self.candidates[name if number == 1 else f"{name} ({number})"] = value


def _is_credential(name: str, value: str) -> bool:
    """Stricter than for a captured variable, since `pad_token` and `sort_key` are no secrets."""
    form = _form_for(name)
    return bool(form and len(value) <= _MAX_SEARCHED and form.fullmatch(value))


@functools.lru_cache(maxsize=1024)
def _form_for(name: str) -> re.Pattern[str] | None:
    if found := _PASSWORD_NAME.search(name):
        return _PASSWORD if found[1].lower().startswith("pass") else _NO_WORD
    return _KEY_NAME.search(name) and _KEY
