"""A run's output folder. Nothing in one is ever overwritten."""

import contextlib
import dataclasses
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from remotetune.errors import ConfigError, OutputError
from remotetune.recipes.config import TuningConfig
from remotetune.recipes.notices import notice
from remotetune.recipes.training.result import Sample, StepMetrics, TuningResult

FORMAT_VERSION = 1

CONFIG = "config.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.json"
ADAPTER = "adapter"
# Written last, so that it marks the run as finished.
SUMMARY = "summary.json"
_LOCK = ".lock"
_OURS = (METRICS, SAMPLES, ADAPTER, SUMMARY, CONFIG)


def output_path(config: TuningConfig) -> Path:
    if config.output and "://" in config.output:
        raise ConfigError(f"output is {config.output}, and this version writes only to folders.")
    if config.output:
        return Path(config.output).expanduser().absolute()
    # Inside a job, the job's own output folder is the one that is kept.
    parent = Path(os.environ.get("REMOTETUNE_JOB_OUTPUT", "outputs")).absolute()
    return (
        parent
        / f"{Path(config.model.name).name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    )


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    def check(self, identity: Mapping[str, Any]) -> TuningResult | None:
        """Refuse unless the run with this identity may write here. Return it if it is finished."""
        if not os.path.exists(self.path / CONFIG):
            self._check_unused()
        else:
            self._check_same_run(identity)
            if (self.path / SUMMARY).exists():
                notice(f"{self.path} holds this run, finished. Nothing is trained again.")
                return self.result()
        nearest = next(
            folder for folder in (self.path, *self.path.parents) if os.path.exists(folder)
        )
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise OutputError(
                f"The output {self.path} cannot be written: {nearest} is not a writable folder.\n"
                "  Choose another output."
            )
        return None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for one run. The lock ends with its process, however that ends."""
        created = not os.path.exists(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise OutputError(
                f"Another run is writing to {self.path}.\n  Choose another output."
            ) from None
        except OSError as error:
            raise OutputError(
                f"Cannot create {self.path}: {error.strerror}.\n  Choose another output."
            ) from None
        with lock:
            try:
                yield
            finally:
                (self.path / _LOCK).unlink(missing_ok=True)
                if created:
                    with contextlib.suppress(OSError):  # Only an empty folder goes.
                        self.path.rmdir()

    def set_aside_unfinished(self) -> None:
        """Move what an interrupted run left into a folder of its own."""
        if (self.path / CONFIG).exists() and not (self.path / SUMMARY).exists():
            names = (self.path / f"interrupted-{number}" for number in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            aside.mkdir()
            for name in _OURS:
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
            notice(f"An unfinished run's files are moved to {aside}, and training starts again.")

    def write(self, name: str, values: object) -> None:
        partial = self.path / f".{name}.partial"
        partial.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", "utf-8")
        partial.replace(self.path / name)

    def record(self, metrics: StepMetrics) -> None:
        line = dataclasses.asdict(metrics)
        if metrics.eval_loss is None:
            del line["eval_loss"]
        if not metrics.skipped:
            del line["skipped"]
        with (self.path / METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def result(self) -> TuningResult:
        try:
            history = [json.loads(line) for line in (self.path / METRICS).read_bytes().splitlines()]
            samples = [Sample(**sample) for sample in self.read(SAMPLES)]
            next((self.path / ADAPTER).iterdir())
            return TuningResult(self.path, self.read(SUMMARY), history, samples)
        except (OSError, ValueError, TypeError, StopIteration) as error:
            raise OutputError(
                f"{self.path} holds a finished run, but part of it is missing or damaged: "
                f"{error!r}\n  Choose another output to train it again."
            ) from None

    def read(self, name: str) -> Any:
        return json.loads((self.path / name).read_bytes())

    def _check_unused(self) -> None:
        if taken := [name for name in _OURS if os.path.exists(self.path / name)]:
            raise self._foreign(taken[0])

    def _check_same_run(self, identity: Mapping[str, Any]) -> None:
        try:
            stored = self.read(CONFIG)
            version = stored["format_version"]
            theirs = stored["identity"] if version <= FORMAT_VERSION else None
        except (OSError, ValueError, KeyError, TypeError):
            raise self._foreign(CONFIG) from None
        if theirs is None:
            raise OutputError(
                f"{self.path} is in format {version}, and this remotetune reads formats up to "
                f"{FORMAT_VERSION}.\n  Upgrade remotetune, or choose another output."
            )
        self.check_identity(theirs, identity)

    def check_identity(self, theirs: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        # Going by the stored keys lets a later version add settings.
        differences = "".join(
            f"\n    {key}: {value!r} there, {identity.get(key)!r} now"
            for key, value in theirs.items()
            if identity.get(key) != value
        )
        if differences:
            raise OutputError(
                f"{self.path} holds a run with other settings:{differences}\n"
                "  Choose another output. To train its adapter further, also pass that as "
                "model.adapter."
            )

    def _foreign(self, name: str) -> OutputError:
        return OutputError(
            f"{self.path} holds a {name} that is not from a run of ours, and would be "
            "overwritten.\n"
            "  Choose another output."
        )
