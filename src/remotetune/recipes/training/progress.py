"""A bar on a terminal, and plain lines elsewhere."""

import os
import sys
import time
from types import TracebackType
from typing import Self

from tqdm import tqdm

from remotetune.recipes.notices import notice
from remotetune.recipes.training.result import Line

# A worker's output is a pipe. Its caller sets this to its own width if it has a terminal.
WIDTH_VARIABLE = "REMOTETUNE_TERMINAL_WIDTH"

_SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, steps: int, done: int = 0) -> None:
        self._steps = steps
        self._printed_at = 0.0
        width = os.environ.get(WIDTH_VARIABLE)
        self._bar = tqdm(
            total=steps,
            initial=done,
            file=sys.stderr,
            disable=not (width or sys.stderr.isatty()),
            ncols=min(int(width) - 1, 100) if width else None,
            bar_format="step {n}/{total} |{bar}| {desc} [{elapsed}<{remaining}]",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._bar.close()

    def show(self, metrics: Line, tokens_per_second: float) -> None:
        step = metrics["step"]
        loss = "not finite" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
        status = f"loss {loss}, {tokens_per_second:,.0f} tokens/s"
        line = f"step {step}/{self._steps}: {status}"
        due = time.monotonic() > self._printed_at + _SECONDS_BETWEEN_LINES or step == self._steps
        self._bar.set_description_str(status, refresh=False)
        self._bar.update()
        if metrics.get("eval_loss") is not None:
            accuracy = metrics.get("eval_accuracy")
            more = "" if accuracy is None else f", accuracy {accuracy:.1%}"
            notice(f"{line}, eval loss {metrics['eval_loss']:.4f}{more}")
        elif self._bar.disable and (due or step == 1):
            self._printed_at = time.monotonic()
            notice(line)
