"""Feeds one tracker from a thread, and catches up after the tracker has been down."""

import contextlib
import re
import threading
import time

from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.tracking.base import Tracker

SECONDS_BETWEEN_TRIES = 30.0
# How long the end of a run waits for the last metrics, and then for a model's upload.
SECONDS_FOR_METRICS = 30.0
SECONDS_FOR_CLOSING = 1800.0

_BATCH_LINES = 50


class BackgroundTracker:
    def __init__(self, name: str, tracker: Tracker, lines: list[Metrics]) -> None:
        self._name = name
        self._tracker = tracker
        self._lines = lines
        self._result: TuningResult | None = None
        self._deadline = 0.0
        self._has_warned = False
        self._changed, self._ending, self._delivered = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, line: Metrics) -> None:
        self._lines.append(line)
        self._changed.set()

    def end(self, result: TuningResult | None) -> None:
        self._result, self._deadline = result, time.monotonic() + SECONDS_FOR_METRICS
        self._ending.set()
        self._changed.set()

    def wait(self) -> None:
        if self._delivered.wait(max(0, self._deadline - time.monotonic())):
            self._thread.join(SECONDS_FOR_CLOSING if self._result else SECONDS_FOR_METRICS)
        if self._thread.is_alive():
            self._warn("it does not answer")

    def _work(self) -> None:
        while True:
            is_last_try = self._ending.is_set()
            try:
                self._deliver()
                break
            except Exception as error:  # Each client has errors of its own.
                self._warn(error)
            if is_last_try:
                self._delivered.set()
                return
            self._ending.wait(SECONDS_BETWEEN_TRIES)
        self._delivered.set()
        try:
            self._tracker.close(self._result)
        except Exception as error:
            self._has_warned = False
            self._warn(error)

    def _deliver(self) -> None:
        last = self._tracker.open()
        sent = sum(line["step"] <= last for line in list(self._lines))
        while True:
            self._changed.clear()
            is_ending = self._ending.is_set()
            while lines := self._lines[sent : sent + _BATCH_LINES]:
                # A resumed run repeats the steps after its checkpoint, which the tracker may have.
                if fresh := [line for line in lines if line["step"] > last]:
                    self._tracker.log(fresh)
                sent += len(lines)
            if is_ending:
                return
            self._changed.wait()

    def _warn(self, problem: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            reason = re.sub(r"://[^/\s]*@", "://", " ".join(str(problem).split()))[:300]
            with contextlib.suppress(ValueError):  # The run may have ended, and closed the stream.
                notice(
                    f"Warning: cannot track with {self._name}: {reason or repr(problem)}\n"
                    "  The run is not affected, and metrics.jsonl has every step."
                )
