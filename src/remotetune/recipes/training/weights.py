"""Writes a run's weights with what is needed to use them: the last step's, and the best one's."""

import functools
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from remotetune.full_disk import retry_if_disk_full
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.files import archive
from remotetune.recipes.files.temporary import TempFolders
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import export, lora, tensors
from remotetune.recipes.models.notes import FILE, Notes
from remotetune.recipes.output import checkpoint
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.output.result import ADAPTER, BEST, MODEL
from remotetune.recipes.planning.run_spec import RunSpec


@dataclass(frozen=True)
class Weights:
    """Every rank gathers its shards, and the main rank writes."""

    run: RunSpec
    engine: Engine
    group: ProcessGroup
    notes: Notes
    folder: OutputFolder
    _scratch: TempFolders = field(default_factory=TempFolders)

    @property
    def name(self) -> str:
        """Of the last step's folder."""
        return ADAPTER if self.engine.initial else MODEL

    @property
    def best_file(self) -> Path | None:
        """The best step's weights as a checkpoint has them, while the run trains."""
        return self._best if self._best.exists() else None

    @functools.cached_property
    def context_file(self) -> Path | None:
        """For checkpoints, which serve a resume without it too."""
        if not self.group.is_main:
            return None
        try:
            self._write_context(files := self._scratch.folder())
            archive.pack(files, packed := self._scratch.folder() / checkpoint.CONTEXT)
        except OSError as error:
            notice(f"Warning: this run's checkpoints cannot be used as adapters: {error}")
            return None
        return packed

    def keep_as_best(self, *, is_last: bool) -> bool:
        """A failure leaves the earlier best as it is, and the run going, if it has steps left."""
        trained, partial = self.engine.trainable_state(), self._best.with_suffix(".partial")

        def write() -> None:
            tensors.write(trained, partial)
            if self.engine.initial:
                self._write_best_adapter(trained)
            partial.replace(self._best)

        def try_writing() -> bool:
            try:
                retry_if_disk_full(write, notice) if is_last else write()
            except OSError as error:
                partial.unlink(missing_ok=True)
                if is_last:
                    raise
                notice(f"Warning: this step is the best so far, and cannot be kept: {error}")
                return False
            return True

        return self.group.on_main(try_writing)

    def restore_best(self, saved: Path | None) -> None:
        """From a checkpoint's file, or to none."""

        def write() -> None:
            self._best.unlink(missing_ok=True)
            if saved:
                checkpoint.link_or_copy(saved, self._best)
            if saved and self.engine.initial:
                self._write_best_adapter(tensors.read(saved))

        if self.group.is_main:
            retry_if_disk_full(write, notice)

    def save_last(self) -> None:
        path = self.folder.path / self.name
        if not self.engine.initial:
            self._save_model(path)
            return
        trained = self.engine.trainable_state()

        def write() -> None:
            self._write_context(path)
            lora.write_weights(trained, path)

        if self.group.is_main:
            retry_if_disk_full(write, notice)

    def finish(self, *, best_is_earlier: bool) -> None:
        """A whole model's best step is written only now, since the engine has to go back to it."""
        if best_is_earlier and not self.engine.initial:
            best = tensors.read(self._best) if self.group.is_main else {}
            best = lora.renamed(best, self.engine.lora_targets.linears)
            self.engine.restore(self.group.broadcast_tensors(best), {})
            self._save_model(self.folder.path / BEST)
        self._best.unlink(missing_ok=True)

    @property
    def _best(self) -> Path:
        return self.folder.path / ".best.safetensors"

    def _write_best_adapter(self, trained: tensors.Tensors) -> None:
        """Its folder appears whole, and from then on only its weights are replaced."""
        path, partial = self.folder.path / BEST, self.folder.path / f".{BEST}"
        if (path / FILE).exists():
            lora.write_weights(trained, path)
            return
        shutil.rmtree(partial, ignore_errors=True)
        self._write_context(partial)
        lora.write_weights(trained, partial)
        partial.replace(path)

    def _save_model(self, path: Path) -> None:
        model = self.run.model
        if self.group.size == 1:
            retry_if_disk_full(lambda: self.engine.save_model(path), notice)
        else:  # The others could not know that they have to gather theirs again.
            self.engine.save_model(path)

        def write() -> None:
            export.copy_companions(model, path, classifies=bool(self.run.labels))
            export.copy_speculative(model, path)
            self._write_context(path)

        if self.group.is_main:
            retry_if_disk_full(write, notice)

    def _write_context(self, path: Path) -> None:
        if initial := self.engine.initial:
            base, dropout = self.run.model.base, self.run.config.lora.dropout
            initial.save_config(
                path, base=base, dropout=dropout, lora_targets=self.engine.lora_targets
            )
            if self.notes.has_reference:
                tensors.write(initial.tensors(), path / lora.REFERENCE_FILE)
        self.run.model.tokenizer.save_pretrained(path)
        self.notes.write(path)
