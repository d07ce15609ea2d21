"""Hands each step's metrics to the user's callbacks, none of which can end the run."""

import functools
from collections.abc import Sequence

from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.scoring.functions import NamedFunction, call_all, described


class Callbacks:
    def __init__(self, callbacks: Sequence[NamedFunction]) -> None:
        self._callbacks = callbacks
        self._failed: set[str] = set()

    def call(self, line: Metrics) -> None:
        calls = [functools.partial(one.function, dict(line)) for one in self._callbacks]
        for callback, result in zip(self._callbacks, call_all(calls), strict=True):
            if isinstance(result, Exception) and callback.name not in self._failed:
                self._failed.add(callback.name)
                notice(
                    f"Warning: at step {line['step']} the callback {callback.name} raised "
                    f"{described(result)}\n  The run goes on and calls it, with no more warnings."
                )
