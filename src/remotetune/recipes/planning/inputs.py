"""Brings a run's inputs to this machine, from wherever the settings say that they are."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from remotetune import urls
from remotetune.errors import ConfigError, ModelError
from remotetune.recipes.config.sections import ON_HOST, DataConfig, ModelConfig
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.mix import load_sources
from remotetune.recipes.files import archive
from remotetune.recipes.files.hub import local_folder
from remotetune.recipes.files.temporary import TempFolders
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.lora import CONFIG_FILE
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.models.template_files import ChatTemplate
from remotetune.recipes.output.checkpoint_weights import is_checkpoint, unpack_checkpoint
from remotetune.recipes.output.result import ADAPTER, BEST, MODEL
from remotetune.recipes.scoring.functions import UserCode

_UNTIL_EXIT = TempFolders()


@dataclass(frozen=True)
class Inputs:
    """A run's inputs on this machine. The settings keep the names that the user gave."""

    # None while they wait for the job's host to read them. `eval` is also None if it is held out.
    data: RowDataset | None
    eval: RowDataset | None
    # A folder or a hub name.
    adapter: str | None
    # Copies of the folders that the settings name, on a host that does not have those.
    model: Path | None = None
    tokenizer: Path | None = None
    # The template that the settings name, on such a host.
    chat_template: ChatTemplate | None = None
    # What the run takes from its parent adapter, or from a model that is a run's result.
    notes: Notes = dataclasses.field(default_factory=Notes)
    code: UserCode = dataclasses.field(default_factory=UserCode)
    # Holds an adapter that had to be fetched or unpacked.
    scratch: TempFolders = dataclasses.field(default_factory=TempFolders, compare=False, repr=False)

    @classmethod
    def of(
        cls,
        config: TuningConfig,
        *,
        for_a_host: bool = False,
        inherits: Callable[[], bool] = lambda: True,
    ) -> Self:
        """`for_a_host` leaves unread what the settings say that only a job's host can read."""
        if config.task != "grpo" and (config.rewards or config.tools):
            raise ConfigError(
                f"{'rewards' if config.rewards else 'tools'} are for grpo, and the task is "
                f"{config.task}.\n  Pass task='grpo', or leave them out."
            )
        scratch = TempFolders()
        adapter = config.model.adapter and find_adapter(config.model.adapter, scratch)
        notes = Notes.of_adapter(adapter) if adapter else _notes_of_model(config.model)
        notes = notes if notes == Notes() else notes.to_continue(inherits=inherits())
        inputs = cls(None, None, adapter, notes=notes, code=UserCode.of(config), scratch=scratch)
        return inputs.with_rows(config, for_a_host=for_a_host)

    def with_rows(self, config: TuningConfig, *, for_a_host: bool = False) -> Self:
        """Reads those that are still missing."""
        settings = self.notes.applied_to(config).data

        def read(sources: list[DataConfig], *usual: str, is_scored: bool) -> RowDataset | None:
            if not sources or (for_a_host and str(sources[0].path).startswith(ON_HOST)):
                return None
            keeps = config.task == "grpo" or (is_scored and self.code.reads_records)
            return load_sources(sources, config.task, usual, keeps_records=keeps)

        return dataclasses.replace(
            self,
            data=self.data or read(settings.sources, "train", is_scored=not settings.eval_sources),
            eval=self.eval or read(settings.eval_sources, "validation", "test", is_scored=True),
        )

    def open_model(self, settings: ModelConfig) -> Model:
        return Model.open(
            settings,
            self.adapter,
            folder=self.model,
            tokenizer=self.tokenizer,
            chat_template=self.chat_template,
            notes=self.notes,
        )

    def has_rows(self, config: TuningConfig) -> bool:
        return bool(self.data and (self.eval or not config.data.eval_sources))

    @property
    def skipped_rows(self) -> int:
        return sum(rows.facts.skipped for rows in (self.data, self.eval) if rows)


def _notes_of_model(settings: ModelConfig) -> Notes:
    """A run on a merged or fully tuned model goes on from it, which then is the base."""
    if "name" in settings.model_fields_set:
        with contextlib.suppress(ModelError):  # It is raised again once the rows have been read.
            no_base = dict.fromkeys(("base_model", "base_weights", "base_sampled"))
            return Notes.of_model(settings).model_copy(update=no_base)
    return Notes()


def find_adapter(location: str | os.PathLike[str], scratch: TempFolders) -> str:
    """The adapter's own folder, or its hub name. What is fetched or unpacked lies in `scratch`."""
    name = os.fspath(location)
    if "://" not in name and not name.endswith(archive.SUFFIXES) and not local_folder(name):
        return name
    path = _local_path(name, scratch)
    found = path if is_checkpoint(path) else folder_holding(path, CONFIG_FILE, scratch)
    if is_checkpoint(found):
        return str(unpack_checkpoint(found, scratch.folder()))
    if found == path / BEST:
        notice(f"The run in {path} has not finished, so this is its best adapter so far.")
    return str(found)


def folder_holding(path: Path, filename: str, scratch: TempFolders = _UNTIL_EXIT) -> Path:
    """The folder nearest the top of a folder or archive that has this file, or else the top."""
    if (path / filename).is_file():
        return path
    if path.is_dir():
        archives = [entry for entry in path.iterdir() if entry.name.endswith(archive.SUFFIXES)]
        if len(archives) == 1 and not any(path.glob(f"*/{filename}")):
            return folder_holding(archives[0], filename, scratch)
        top = path
    elif path.is_file():
        archive.unpack(path, top := scratch.folder())
    else:
        raise ModelError(f"There is no folder or archive {path}.\n  Check the path.")
    for depth in range(4):
        found = sorted(file.parent for file in top.glob("*/" * depth + filename))
        # A run's output means its last step.
        found = [
            x
            for x in found
            if x.name != BEST or not {x.with_name(ADAPTER), x.with_name(MODEL)} & {*found}
        ]
        if len(found) > 1:
            names = ", ".join(str(folder.relative_to(top)) for folder in found[:5])
            raise ModelError(f"{path} has {filename} in several folders: {names}.\n  Name one.")
        if found:
            return found[0]
    if top != path and len(saved := list(filter(is_checkpoint, (top, *top.iterdir())))) == 1:
        return saved[0]
    if top != path and not (top / "config.json").is_file():
        raise ModelError(f"{path} holds no {filename}.\n  Check that it is the right archive.")
    return top


def _local_path(name: str, scratch: TempFolders) -> Path:
    name = urls.without_file_scheme(name)
    if "://" in name:
        return urls.download(name, scratch.folder())
    return Path(os.path.expanduser(name)).absolute()
