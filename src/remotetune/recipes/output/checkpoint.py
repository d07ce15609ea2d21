"""What a resume needs, in one format for both engines."""

import dataclasses
import errno
import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from remotetune.errors import ModelError, OutputError
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import tensors
from remotetune.recipes.models.tensors import Tensors
from remotetune.recipes.output.evaluation import Evaluations
from remotetune.recipes.output.metrics import Metrics

FORMAT_VERSION = 1

FOLDER = "checkpoints"
# It holds the digests, and goes to a bucket last.
STATE = "state.json"
WEIGHTS = "weights.safetensors"
# What an adapter's folder has besides its weights, so that a checkpoint can serve as one.
CONTEXT = "context.tar.gz"
_PARTS = ("weights", "optimizer", "task")
# The format lets these be absent. `best` is there if the best step is an earlier one.
_EVALUATIONS, _BEST = "evaluations.json", "best.safetensors"


@dataclass
class TrainState:
    """How far a run has come."""

    # Names the run in the trackers.
    run_id: str
    # The model's commit, which a branch may since have left.
    revision: str | None
    scores_before: Metrics
    # By prompt, since a resume may ask others.
    answers_before: dict[str, str]
    memory_before_bytes: int
    history: list[Metrics] = field(default_factory=list)
    busy_seconds: float = 0.0
    tokens: int = 0
    loss_scale: float | None = None
    evaluations: Evaluations = field(default_factory=Evaluations)

    @property
    def step(self) -> int:
        return len(self.history)

    @property
    def losses(self) -> list[float]:
        return [line["loss"] for line in self.history if "skipped" not in line]

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.busy_seconds


@dataclass(frozen=True)
class Checkpoint:
    state: TrainState
    # Under PEFT's names, or Hugging Face's when every weight is trained.
    weights: Tensors
    # Under a weight's name and then the state's, such as `.exp_avg`.
    optimizer: Tensors
    task: Tensors
    # The files with the best step's weights, and with the `CONTEXT`.
    best: Path | None = None
    context: Path | None = None

    def write(self, folder: Path) -> None:
        state = dataclasses.asdict(self.state)
        (folder / _EVALUATIONS).write_text(json.dumps(state.pop("evaluations")) + "\n")
        digests = {"state": _digest_of_state(state)}
        digests["evaluations"] = _digest(folder / _EVALUATIONS)
        if self.best and self.state.evaluations.best_step != self.state.step:
            link_or_copy(self.best, folder / _BEST)
            digests["best"] = _digest(folder / _BEST)
        if self.context:
            link_or_copy(self.context, folder / CONTEXT)
        for part in _PARTS:
            tensors.write(getattr(self, part), folder / f"{part}.safetensors")
            digests[part] = _digest(folder / f"{part}.safetensors")
        stored = {"format_version": FORMAT_VERSION, "sha256": digests, "state": state}
        (folder / STATE).write_text(json.dumps(stored) + "\n")
        for written in (*folder.iterdir(), folder):
            _fsync(written)

    @classmethod
    def read(cls, folder: Path, state: TrainState) -> Self:
        """`state` is the folder's `verified_state`."""
        weights, optimizer, task = (tensors.read(folder / f"{part}.safetensors") for part in _PARTS)
        step = state.evaluations.best_step
        best = folder / (WEIGHTS if step == state.step else _BEST)
        return cls(state, weights, optimizer, task, best if step else None)


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of an output folder."""

    output: Path

    def save(self, checkpoint: Checkpoint) -> bool:
        """A failure leaves the earlier ones as they are, and the run going."""
        path = self.output / FOLDER / f"step-{checkpoint.state.step:06}"
        partial = path.with_name(".partial")
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            checkpoint.write(partial)
            partial.rename(path)
            _fsync(path.parent)  # Before an older one goes.
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            notice(f"Warning: cannot save the checkpoint {path}: {error}")
            return False
        return True

    def prune(self, keep: int, spared: Path | None = None) -> None:
        for old in set(self.newest_first()[keep:]) - {spared}:
            shutil.rmtree(old, ignore_errors=True)

    def latest(self) -> tuple[Path, TrainState] | None:
        """The newest one that is whole."""
        for path in self.newest_first():
            try:
                return path, verified_state(path)
            except OutputError:
                raise
            except PermissionError as error:  # Passing over it would end in its removal.
                raise OutputError(
                    f"Cannot read the checkpoint {path}: {error}\n  Make it readable, or remove it."
                ) from None
            except (OSError, ValueError, KeyError, TypeError) as error:
                notice(f"Warning: the checkpoint {path} is damaged, and is passed over: {error}")
        return None

    def load(self) -> Checkpoint | None:
        found = self.latest()
        return Checkpoint.read(*found) if found else None

    def newest_first(self) -> list[Path]:
        paths = (self.output / FOLDER).glob("step-*")
        steps = {path: step for path in paths if (step := step_of(path.name)) is not None}
        return sorted(steps, key=lambda path: -steps[path])


def step_of(name: str) -> int | None:
    """Of a checkpoint's folder."""
    found = re.fullmatch(r"step-(\d+)", name)
    return int(found[1]) if found else None


def verified_weights(path: Path) -> Path:
    """Of a checkpoint's folder, whose other parts may have been removed."""
    try:
        if _digest(path / WEIGHTS) == _stored(path)["sha256"]["weights"]:
            return path / WEIGHTS
        raise ValueError(f"{WEIGHTS} is not what was written")
    except OutputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"The checkpoint {path} is damaged: {error}\n  Copy it again, or name another."
        ) from None


def link_or_copy(source: Path, place: Path) -> None:
    """For files that are only ever replaced, and never written to."""
    try:
        os.link(source, place)
    except OSError:  # It is on another file system, or on one that has no links.
        shutil.copyfile(source, place)


def _stored(path: Path) -> Any:
    stored = json.loads((path / STATE).read_bytes())
    if stored["format_version"] > FORMAT_VERSION:
        raise OutputError(
            f"{path} is in format {stored['format_version']}, and this remotetune reads formats "
            f"up to {FORMAT_VERSION}.\n  Upgrade remotetune."
        )
    return stored


def verified_state(path: Path) -> TrainState:
    stored = _stored(path)
    files = {part: f"{part}.safetensors" for part in _PARTS}
    files |= {
        Path(name).stem: name
        for name in (_EVALUATIONS, _BEST)
        if Path(name).stem in stored["sha256"]
    }
    for part, name in files.items():
        if _digest(path / name) != stored["sha256"][part]:
            raise ValueError(f"{name} is not what was written")
    actual = _digest_of_state(stored["state"])
    if stored["sha256"].get("state", actual) != actual:  # The format lets it be absent.
        raise ValueError(f"{STATE} is not what was written")
    state = TrainState(**stored["state"])
    if "evaluations" in files:
        state.evaluations = Evaluations.from_json(json.loads((path / _EVALUATIONS).read_bytes()))
    return state


def _digest_of_state(state: object) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
