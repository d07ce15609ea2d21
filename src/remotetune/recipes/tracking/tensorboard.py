"""TensorBoard's event files, in the output folder."""

import time
from collections.abc import Sequence
from typing import Any

from remotetune.recipes.output.directory import TENSORBOARD
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.tracking.base import TrackedRun, numbers


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        self._folder = run.output / TENSORBOARD
        self._writer: Any = None

    def open(self) -> int:
        """Written anew from the run's history, so that no step is there twice."""
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for old in self._folder.glob("events.out.tfevents.*"):
            old.unlink()
        self._writer = EventFileWriter(str(self._folder))
        return -1

    def log(self, lines: Sequence[Metrics]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        for line in lines:
            values = [{"tag": tag, "simple_value": value} for tag, value in numbers(line).items()]
            event = Event(wall_time=time.time(), step=line["step"], summary={"value": values})
            self._writer.add_event(event)
        self._writer.flush()

    def close(self, result: TuningResult | None) -> None:
        self._writer.close()
