"""The weights in a run's output: the last step's, and the best one's."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from remotetune.full_disk import retry_if_disk_full
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import lora, tensors
from remotetune.recipes.models.notes import FILE
from remotetune.recipes.output import checkpoint
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.output.result import BEST
from remotetune.recipes.training.weights import Weights


@dataclass(frozen=True)
class RunWeights(Weights):
    folder: OutputFolder

    @property
    def best_file(self) -> Path | None:
        """The best step's weights as a checkpoint has them, while the run trains."""
        return self._best if self._best.exists() else None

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
        self.save(self.folder.path / self.name)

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
