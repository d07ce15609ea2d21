"""A run's output folder. Only what an unfinished attempt of the same run left is ever replaced."""

import contextlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock

from remotetune import full_disk, pending_job, urls
from remotetune.env_vars import JOB_OUTPUT
from remotetune.errors import OutputError
from remotetune.recipes.config.functions import name_of
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output import checkpoint
from remotetune.recipes.output.bucket import Bucket
from remotetune.recipes.output.metrics import Metrics
from remotetune.recipes.output.result import ADAPTER, BEST, MODEL, REPORT, Sample, TuningResult
from remotetune.recipes.output.run_identity import differences_from_run

FORMAT_VERSION = 1

CONFIG = "config.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.json"
ANSWERS = "answers.jsonl"
MERGED = "merged"
PROFILE = "profile"
TENSORBOARD = "tensorboard"
# Written last, so that it marks the run as finished.
SUMMARY = "summary.json"
_LOCK = ".lock"
OTHER_SETTINGS = "holds a run with other settings"
# The end of the name of a folder that we have named, as a pattern for glob.
STAMP = "-".join("[0-9a-f]" * length for length in (8, 6, 4))
# What a resumed run writes again.
_REMADE = (SAMPLES, ANSWERS, REPORT, ADAPTER, BEST, MODEL, MERGED, TENSORBOARD)
RUN_FILES = (METRICS, *_REMADE, PROFILE, checkpoint.FOLDER, SUMMARY, CONFIG)


@dataclass(frozen=True)
class OutputFolder:
    """With a bucket, the output is what is there, and the folder is a copy to work in."""

    path: Path
    bucket: Bucket | None = None

    @classmethod
    def of(cls, config: TuningConfig, path: Path | None = None) -> Self:
        """`path` is the folder to use, whatever the settings say."""
        output = urls.without_file_scheme(config.output or "")
        is_url = "://" in output
        if output and not is_url:
            return cls(path or Path(os.path.expanduser(output)).absolute())
        path = path or new_folder(Path(urls.redacted(output) if is_url else config.model.name).name)
        return cls(path, Bucket(output, path) if is_url else None)

    def at(self, path: Path) -> Self:
        return type(self)(path, self.bucket and Bucket(self.bucket.url, path))

    @property
    def location(self) -> str:
        """Where the user has asked for the output to be."""
        return urls.redacted(self.bucket.url) if self.bucket else str(self.path)

    @property
    def checkpoints(self) -> checkpoint.Checkpoints:
        return checkpoint.Checkpoints(self.path)

    def check(self, identity: Mapping[str, Any]) -> TuningResult | None:
        """Refuse unless the run with this identity may write here. Return it if it is finished."""
        if not self.is_finished(identity):
            return None
        notice(f"{self.location} holds this run, finished. Nothing is trained again.")
        return self.result()

    def tell_what_it_lacks(self, config: TuningConfig) -> None:
        """Of a finished run, which a call may have asked more of than the one that made it."""
        summary, merged = self.read(SUMMARY), self.path / MERGED
        if new := [x for x in map(name_of, config.metrics) if f"eval_{x}" not in summary]:
            notice(
                f"Warning: it was not scored with {', '.join(new)}.\n"
                "  Pass metrics to evaluate, with this output as the adapter."
            )
        is_asked = (
            config.merge and "merge_dtype" in config.model_fields_set and _is_complete(merged)
        )
        if (
            is_asked
            and (dtype := self.read(f"{MERGED}/{CONFIG}").get("dtype")) != config.merge_dtype
        ):
            notice(
                f"Warning: {merged} is in {dtype}, and is kept.\n"
                f"  For {config.merge_dtype}, remove it and call again, or use merge."
            )

    def is_finished(self, identity: Mapping[str, Any]) -> bool:
        """Refuses a folder that the run with this identity may not write to."""
        if not os.path.exists(self.path / CONFIG):
            taken = [name for name in RUN_FILES if os.path.exists(self.path / name)]
            # With a pending job, they may be from a download that broke off.
            if taken and not os.path.exists(self.path / pending_job.NAME):
                raise self.foreign_file_error(taken[0])
        else:
            self.check_same_run(identity)
            if (self.path / SUMMARY).exists():
                return True
        nearest = next(filter(os.path.exists, (self.path, *self.path.parents)))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise OutputError(
                f"The output {self.path} cannot be written: {nearest} is not a writable folder.\n"
                "  Choose another output."
            )
        return False

    def lacks_merge(self, config: TuningConfig) -> bool:
        return bool(config.merge and config.lora.rank) and not _is_complete(self.path / MERGED)

    def check_no_job_is_pending(self) -> None:
        marker = self.path / pending_job.NAME
        if marker.exists() and not (self.path / SUMMARY).exists():
            raise OutputError(
                f"{self.location} waits for the output of a job of run_tuning.\n  Fetch that "
                f"with `remotetune download {self.read(marker.name)['id']} {self.path}` once "
                f"the job has ended, or give it up by removing {marker}."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one run. The lock ends with its process, however that ends."""
        created = not os.path.exists(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            message = f"Another run is writing to {self.path}.\n  Choose another output."
            raise OutputError(message) from None
        except OSError as error:
            raise OutputError(
                f"Cannot create and lock {self.path}: {error.strerror}.\n  Choose another output, "
                "or for a job another file system with ?home=FOLDER in the target."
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
        begun = any((self.path / name).exists() for name in (METRICS, checkpoint.FOLDER))
        if not begun:
            (self.path / CONFIG).unlink(missing_ok=True)
        elif not (self.path / SUMMARY).exists():
            names = (self.path / f"interrupted-{number}" for number in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            aside.mkdir()
            for name in RUN_FILES:
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
            notice(f"An unfinished run's files are moved to {aside}, and training starts again.")

    def rewind(self, state: checkpoint.TrainState) -> None:
        """Go back to a checkpoint. The steps after it are taken and logged again."""
        # In a run of 0.1.0, which wrote neither, these are the user's own.
        for path in filter(Path.exists, (self.path / BEST, self.path / ANSWERS)):
            if not (state.evaluations.last.scores or "eval_steps" in self.read(CONFIG)):
                aside = path.rename(path.with_stem(f"{path.stem}-{os.urandom(2).hex()}"))
                notice(f"{path} is moved to {aside.name}, since the run writes its own.")
        for name in _REMADE:
            if (self.path / name).is_dir():
                shutil.rmtree(self.path / name)
            (self.path / name).unlink(missing_ok=True)
        # A later checkpoint is one that was passed over as damaged.
        for name in (PROFILE, checkpoint.FOLDER):
            for path in (self.path / name).glob("step-*"):
                if (checkpoint.step_of(path.name) or 0) > state.step:
                    shutil.rmtree(path)
        self.write_metrics(state.history)

    def write_metrics(self, lines: list[Metrics]) -> None:
        (self.path / METRICS).write_text("".join(json.dumps(line) + "\n" for line in lines))

    def write(self, name: str, values: object) -> None:
        partial = self.path / f".{name}.partial"
        partial.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", "utf-8")
        partial.replace(self.path / name)

    def record(self, line: Metrics) -> None:
        """A full disk does not stop the run, since the file is written again at the end."""
        with contextlib.suppress(OSError), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")

    @contextlib.contextmanager
    def explaining_full_disk(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not full_disk.is_full(error):
                raise
            raise OutputError(
                f"The run in {self.path} has run out of disk space: {error}\n  Free some, and make "
                "the same call. It goes on from its last checkpoint."
            ) from None

    def result(self) -> TuningResult:
        try:
            history = [json.loads(line) for line in (self.path / METRICS).read_bytes().splitlines()]
            samples = [Sample(**sample) for sample in self.read(SAMPLES)]
            result = TuningResult(self.path, self.read(SUMMARY), history, samples)
            next(result.adapter.iterdir())
            return result
        except (OSError, ValueError, TypeError, StopIteration) as error:
            raise OutputError(
                f"{self.location} holds a finished run, but part of it is missing or damaged: "
                f"{error!r}\n  Choose another output to train it again."
            ) from None

    def read(self, name: str) -> Any:
        return json.loads((self.path / name).read_bytes())

    def check_same_run(self, identity: Mapping[str, Any]) -> None:
        try:
            stored = self.read(CONFIG)
            version = stored["format_version"]
            theirs = stored["identity"] if version <= FORMAT_VERSION else None
        except (OSError, ValueError, KeyError, TypeError):
            raise self.foreign_file_error(CONFIG) from None
        if theirs is None:
            raise OutputError(
                f"{self.location} is in format {version}, and this remotetune reads formats up to "
                f"{FORMAT_VERSION}.\n  Upgrade remotetune, or choose another output."
            )
        self.refuse_if_other(differences_from_run(stored, identity), identity)

    def refuse_if_other(self, found: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        """`found` are the differences between the folder's run and the one with this identity."""
        if not found:
            return
        lines = "".join(f"\n    {k}: {old!r} there, {new!r} now" for k, (old, new) in found.items())
        remedy = "To train its adapter further, also pass that as model.adapter."
        if found.keys() & {"model.files", "model.weights"} and "model.name" not in found:
            remedy = (
                f"The files of {identity['model.name']} have changed since that run. To put its "
                "adapter on them on purpose, set model.check_base to false where you use it."
            )
        raise OutputError(
            f"{self.location} {OTHER_SETTINGS}:{lines}\n  Choose another output. {remedy}"
        )

    def foreign_file_error(self, name: str) -> OutputError:
        return OutputError(
            f"{self.location} holds a {name} that is not from a run of ours, and would be "
            "overwritten.\n  Choose another output."
        )


def _is_complete(model: Path) -> bool:
    names = {CONFIG, "tokenizer_config.json", "model.safetensors"}
    with contextlib.suppress(OSError, ValueError, KeyError):
        index = json.loads((model / "model.safetensors.index.json").read_bytes())
        names = names - {"model.safetensors"} | set(index["weight_map"].values())
    return all((model / name).exists() for name in names)


def new_folder(stem: str) -> Path:
    """Where output goes that the user has named no place for."""
    # Inside a job, the job's own output folder is the one that is kept.
    parent = Path(os.environ.get(JOB_OUTPUT, "outputs")).absolute()
    return parent / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
