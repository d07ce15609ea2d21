"""One output of a cell, redrawn in place: a bar for each run, and their curves.

It is plain HTML, so it needs no widget extension and stays in the saved notebook.
"""

import math
import sys
import time
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from remotetune.display import charts, html
from remotetune.display.base import Display
from remotetune.display.status import FINISHED, RunHistory, Status
from remotetune.display.text import as_text

# Jupyter's server stops passing on a kernel's output when too much comes at once.
_SECONDS_BETWEEN_REDRAWS = 0.5


class NotebookDisplay(Display):
    def __init__(self) -> None:
        self._histories: dict[str, RunHistory] = {}
        self._handle: Any = None
        self._drawn_at = -math.inf
        self._is_stale = False

    def show(self, status: Status, label: str = "") -> None:
        history = self._histories.setdefault(label, RunHistory())
        is_new_phase = status.phase != history.latest.phase
        history.add(status)
        self._is_stale = True
        self._draw() if is_new_phase else self.refresh()
        if status.phase == FINISHED and not label:  # The job may go on to another run.
            self._histories, self._handle = {}, None

    def say(self, text: str) -> None:
        # A notebook paints standard error red.
        self.write(f"{as_text(text)}\n", sys.stderr if "Warning: " in text else sys.stdout)

    def refresh(self) -> None:
        if time.monotonic() > self._drawn_at + _SECONDS_BETWEEN_REDRAWS:
            self._draw()

    def end(self, label: str = "") -> None:
        if (history := self._histories.get(label)) and history.latest.phase != FINISHED:
            history.add(history.latest.ended())
            self._is_stale = True
        self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        if not self._is_stale:
            return
        bundle = {
            "text/html": html.fragment(progress(self._histories)),
            "text/plain": "\n".join(_summary(*each) for each in self._histories.items()),
        }
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)
        self._drawn_at, self._is_stale = time.monotonic(), False


def progress(histories: Mapping[str, RunHistory]) -> Markup:
    """The bars and the curves of these runs, by their labels."""
    bars = Markup().join(
        Markup('<div class="run"><progress max="{}" value="{}"></progress> {}</div>').format(
            history.latest.steps or 1, history.latest.step, _summary(label, history)
        )
        for label, history in histories.items()
    )
    if list(histories) == [""]:
        curves = {"loss": histories[""].losses, "eval loss": histories[""].eval_losses}
    else:
        curves = {label.strip(): history.losses for label, history in histories.items()}
    rewards = {name.strip() or "reward": x.rewards for name, x in histories.items() if x.rewards}
    drawn = [charts.chart("Reward", rewards)] if rewards else []
    # GRPO's loss stays near 0 however well it learns.
    drawn += [charts.chart("Loss", curves)] * (len(rewards) < len(histories) or not rewards)
    for name in dict.fromkeys(name for history in histories.values() for name in history.metrics):
        each = {label.strip() or name: x.metrics.get(name, {}) for label, x in histories.items()}
        drawn.append(charts.chart(f"Eval {name}", each))
    return bars + charts.row(*drawn)


def _summary(label: str, history: RunHistory) -> str:
    status = history.latest
    step = [f"step {status.step}/{status.steps}"] if status.steps else []
    return ", ".join([f"{label}{status.phase}", *step, *status.figures])
