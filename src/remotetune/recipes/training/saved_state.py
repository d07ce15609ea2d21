"""Writes and reads a `Trainer`'s weights and state, which has the form of a run's checkpoint."""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from remotetune.errors import ModelError, OutputError
from remotetune.recipes.files import archive, atomic
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.messages.error_text import first_line
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import tensors
from remotetune.recipes.models.lora import renamed
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.output import checkpoint
from remotetune.recipes.output.checkpoint import Checkpoint, TrainState
from remotetune.recipes.output.checkpoint_weights import is_checkpoint
from remotetune.recipes.output.directory import CONFIG
from remotetune.recipes.training.weights import Weights

Location = str | os.PathLike[str]


class Counts(NamedTuple):
    step: int
    drawn: int
    loss_scale: float | None


class Saver:
    """It replaces what it has itself written. Every rank gathers, and the main rank writes."""

    def __init__(self) -> None:
        self._own: set[Path] = set()

    def save(self, weights: Weights, output: Location, overwrite: bool) -> Path:
        return self._write(weights, weights.save, output, overwrite)

    def save_state(
        self, weights: Weights, counts: Counts, output: Location, overwrite: bool
    ) -> Path:
        def write(folder: Path) -> None:
            history = [{"step": step} for step in range(1, counts.step + 1)]
            state = TrainState("", None, {}, {}, 0, history, loss_scale=counts.loss_scale)
            own = {"trainer": tensors.of_json(_settings(weights) | {"drawn": counts.drawn})}
            parts = weights.engine.trainable_state(), weights.engine.optimizer_state(), own
            if weights.group.is_main:
                Checkpoint(state, *parts, context=weights.context_file).write(folder)

        return self._write(weights, write, output, overwrite, is_replaceable=is_checkpoint)

    def _write(
        self,
        weights: Weights,
        write: Callable[[Path], None],
        output: Location,
        overwrite: bool,
        **options: Any,
    ) -> Path:
        may_replace = overwrite or Path(os.path.expanduser(output)).resolve() in self._own
        sources = [weights.run.model.repository.name]
        writing = atomic.writing(output, overwrite=may_replace, inputs=sources, **options)
        group, failure = weights.group, None
        with contextlib.ExitStack() as stack:
            partial, final = group.on_main(lambda: stack.enter_context(writing))
            if not group.is_main:
                partial = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            try:
                with stack.pop_all():
                    write(partial)
            except Exception as error:  # Each library that writes has errors of its own.
                if not group.is_main:
                    raise
                told = f"Cannot write {final}: {first_line(error)}\n  Make room, or choose another."
                failure = error if isinstance(error, OutputError) else OutputError(told)
        # The others wait until it is there.
        if failure := group.broadcast(failure):
            raise failure
        self._own.add(final)
        return final


def load(weights: Weights, location: Location) -> tuple[Counts, Notes | None]:
    path, engine, group = Path(os.path.expanduser(location)), weights.engine, weights.group
    shapes = {name: value.shape for name, value in engine.trainable_state().items()}
    found: list[Checkpoint] = []

    def read() -> tuple[Counts, Notes | None]:
        saved = _read(path)
        parts = (renamed(x, engine.lora_targets.linears) for x in (saved.weights, saved.optimizer))
        found.append(
            saved := dataclasses.replace(saved, weights=next(parts), optimizer=next(parts))
        )
        own = tensors.as_json(saved.task["trainer"]) if "trainer" in saved.task else _of_run(path)
        other = [key for key, value in _settings(weights).items() if own.get(key, value) != value]
        if shapes != {name: value.shape for name, value in saved.weights.items()}:
            other = ["model, lora.rank or lora.targets"]
        if other:
            raise ModelError(
                f"The state in {path} was trained with another {other[0]}.\n"
                "  Make the Trainer with the settings that it had."
            )
        if (notes := _notes(path)) and notes.base_model != weights.notes.base_model:
            notice(f"Warning: the state in {path} was trained on {notes.base_model}.")
        return Counts(saved.state.step, own.get("drawn", 0), saved.state.loss_scale), notes

    known = group.on_main(read)
    values = (found[0].weights, found[0].optimizer) if found else ({}, {})
    engine.restore(*map(group.broadcast_tensors, values))
    return known


def _read(path: Path) -> Checkpoint:
    if not is_checkpoint(path):
        raise ModelError(
            f"{path} is no checkpoint.\n  Name what save_state wrote, or a folder in a run's "
            f"{checkpoint.FOLDER}/. To go on from an adapter, name it in model.adapter."
        )
    try:
        return Checkpoint.read(path, checkpoint.verified_state(path))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"Cannot read the checkpoint {path}: {error}\n  Copy it again.") from None


def _notes(path: Path) -> Notes | None:
    """A checkpoint of 0.1.0 has none."""
    if not (path / checkpoint.CONTEXT).is_file():
        return None
    with tempfile.TemporaryDirectory() as folder:
        archive.unpack(path / checkpoint.CONTEXT, Path(folder))
        return Notes.read(Repository(folder, None), is_adapter=False)


def _settings(weights: Weights) -> dict[str, Any]:
    initial = weights.engine.initial
    return _decisive(weights.run.config.train.optimizer, initial.alpha if initial else None)


def _of_run(path: Path) -> dict[str, Any]:
    """The same of a checkpoint that still lies in its run's output."""
    try:
        run = json.loads((path.resolve().parents[1] / CONFIG).read_bytes())
        return _decisive(run["train"]["optimizer"], run["lora"]["alpha"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _decisive(optimizer: str, alpha: float | None) -> dict[str, Any]:
    """The settings that a state depends on, and that its shapes do not show."""
    return {"train.optimizer": optimizer} | ({"lora.alpha": alpha} if alpha else {})
