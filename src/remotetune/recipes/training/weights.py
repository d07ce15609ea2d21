"""Writes a run's weights with what is needed to use them."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

from remotetune.full_disk import retry_if_disk_full
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.files import archive
from remotetune.recipes.files.temporary import TempFolders
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import export, lora, tensors
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.output import checkpoint
from remotetune.recipes.output.result import ADAPTER, MODEL
from remotetune.recipes.planning.run_spec import RunSpec


@dataclass(frozen=True)
class Weights:
    """Every rank gathers its shards, and the main rank writes."""

    run: RunSpec
    engine: Engine
    group: ProcessGroup
    notes: Notes
    _scratch: TempFolders = field(default_factory=TempFolders, init=False)

    @property
    def name(self) -> str:
        """Of the last step's folder."""
        return ADAPTER if self.engine.initial else MODEL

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

    def save(self, path: Path) -> None:
        if not self.engine.initial:
            self._save_model(path)
            return
        trained = self.engine.trainable_state()

        def write() -> None:
            self._write_context(path)
            lora.write_weights(trained, path)

        if self.group.is_main:
            retry_if_disk_full(write, notice)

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
