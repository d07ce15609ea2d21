"""A checked run: everything that can be read and refused before a framework loads."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from remotetune.errors import ConfigError, ModelError
from remotetune.recipes import engines, tracking
from remotetune.recipes.adapter import Adapter
from remotetune.recipes.config import EngineName, TuningConfig
from remotetune.recipes.data import split
from remotetune.recipes.data.columns import is_label
from remotetune.recipes.data.labels import choose_labels
from remotetune.recipes.data.table import Table
from remotetune.recipes.merge import check_mergeable
from remotetune.recipes.models import Model
from remotetune.recipes.outline import Outline, targeted
from remotetune.recipes.push import check_push
from remotetune.recipes.shards import check_safetensors
from remotetune.recipes.sources import Sources
from remotetune.recipes.training.output import UNREAD
from remotetune.recipes.training.schedule import default_learning_rate

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Settings that change where or how fast a run goes, or what it reports, and not what it learns.
_INCIDENTAL = {
    "data.packing",
    "data.skip_bad_rows",
    "train.micro_batch_tokens",
    "train.gradient_checkpointing",
    "train.eval_every",
    "train.save_every",
    "train.keep",
    "train.deterministic",
    "train.profile_steps",
}


@dataclass(frozen=True)
class Run:
    config: TuningConfig
    sources: Sources
    engine: EngineName
    model: Model
    parent: Adapter | None
    # Both are empty until the job's host has read them, if only it can.
    train_rows: Table
    eval_rows: Table
    # Empty unless the task is classify.
    labels: tuple[str, ...]

    @classmethod
    def check(
        cls,
        config: TuningConfig,
        sources: Sources,
        *,
        on_tpu: bool | None = None,
        installed: bool = True,
    ) -> Self:
        """Without `installed`, the engine may be missing here, since the run is for a host."""
        train_rows = eval_rows = Table()
        if sources.data and sources.has_rows(config):
            train_rows, eval_rows = split.divided(
                sources.data, sources.eval, config.data, config.seed
            )
        engine = engines.choose(config.engine, on_tpu=on_tpu, installed=installed)
        model = Model.open(
            config.model, sources.adapter, folder=sources.model, tokenizer=sources.tokenizer
        )
        config = config.model_copy(update={"model": model.settings})
        engines.check_supports(engine, model, config, installed=installed)
        if installed:
            tracking.check_installed(config.track)
        if config.merge:
            check_mergeable(model)
        if config.push_to_hub:
            check_push(config.push_to_hub)
        if config.train.learning_rate is None:
            rate = {"learning_rate": default_learning_rate(model.width, config)}
            config = config.model_copy(update={"train": config.train.model_copy(update=rate)})
        parent = Adapter.load(sources.adapter) if sources.adapter else None
        if parent:
            _check_agrees(config, parent)
        if model.is_encoder and config.task != "classify":
            raise ModelError(
                f"{config.model.name} is an encoder, which writes no text.\n"
                "  Pass task='classify', or another model."
            )
        _check_modules(config, model, parent)
        labels: tuple[str, ...] = ()
        if config.task == "classify" and train_rows:
            # A label may be so rare that all its rows are held out.
            inherited = parent.labels if parent else ()
            labels = choose_labels(train_rows.whole, eval_rows, inherited, model.config)
        return cls(config, sources, engine, model, parent, train_rows, eval_rows, labels)

    @property
    def held_out_rows(self) -> list[int]:
        """Which of the data's rows, counted from 0, are the eval rows."""
        return [] if self.sources.eval else list(self.eval_rows.numbers.tolist())

    @property
    def notes(self) -> list[str]:
        """What is allowed, and may well be an oversight."""
        config, defaults = self.config, TuningConfig()
        needs = {
            name: f"track='{name}'" for name in ("wandb", "mlflow") if name not in config.track
        }
        if config.task != "dpo":
            needs["dpo"] = "task='dpo'"
        found = [
            f"Warning: the {name} settings have no effect without {need}."
            for name, need in needs.items()
            if getattr(config, name).model_dump() != getattr(defaults, name).model_dump()
        ]
        if unused := self.train_rows.facts.unused_columns:
            found.insert(0, f"These columns are not used: {', '.join(unused)}.")
        if any(map(is_label, unused)) and config.task == "sft" and self.train_rows[0].text:
            found.append(
                "Warning: this run learns to write. To learn the labels, pass task='classify'."
            )
        if {"chosen", "rejected"} <= set(unused):
            found.append("Warning: to learn from chosen and rejected, pass task='dpo'.")
        return found

    def check_weights(self) -> None:
        """That there are some which the engine can read. Fetches none."""
        repository = self.model.repository
        names = (name + end for name in _WEIGHTS for end in ("", ".index.json"))
        if self.engine == "jax":
            check_safetensors(repository)
        elif "transformers_weights" not in self.model.config and all(map(repository.lacks, names)):
            raise ModelError(
                f"{repository.name} has no weights: neither {' nor '.join(_WEIGHTS)}.\n"
                "  Use the model as transformers saves it, and not a GGUF or ONNX copy."
            )

    def at_revision(self, revision: str | None) -> Self:
        """This run on the commit of the model that it began with."""
        if revision == self.model.repository.revision or self.sources.model:
            return self
        settings = self.config.model.model_copy(update={"revision": revision})
        model = Model.open(settings, self.sources.adapter, tokenizer=self.sources.tokenizer)
        return dataclasses.replace(self, model=model)

    def make_adapter(self, outline: Outline) -> Adapter | None:
        if self.parent:
            return self.parent.fitted_to(outline)
        lora = self.config.lora
        return Adapter.new(lora, outline, self.config.seed) if lora.rank else None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What makes two calls the same run. Files count by their content, not their path."""
        settings = self.config.model_dump(mode="json")
        identity: dict[str, Any] = {"task": self.config.task, "seed": self.config.seed}
        for section in ("model", "data", "lora", "train", *(["dpo"] * (self.config.task == "dpo"))):
            identity |= {f"{section}.{key}": value for key, value in settings[section].items()}
        identity["model.name"] = self.model.base.name
        identity["model.files"] = self.model.repository.fingerprint()
        identity["lora.alpha"] = self.config.lora.resolved_alpha
        identity["data.path"] = _content(self.sources.data)
        if self.config.data.eval_source:
            identity["data.eval"] = _content(self.sources.eval)
        if self.parent:
            identity["model.adapter"] = f"content {self.parent.digest()[:16]}"
        return {key: value for key, value in identity.items() if key not in _INCIDENTAL}


def _content(rows: Table | None) -> str:
    return f"content {rows.facts.digest[:16]}" if rows else UNREAD


def _check_modules(config: TuningConfig, model: Model, parent: Adapter | None) -> None:
    """Of a family that is not known here, the engine checks them once it has the model."""
    if not config.lora.rank or (not parent and config.lora.targets == TuningConfig().lora.targets):
        return
    dimensions = model.dimensions
    if parent and dimensions.source == "family":
        parent.check_fits(dimensions.linears)
    elif not parent and dimensions.source != "guessed":
        targeted(dimensions.linears, config.lora.targets)


def _check_agrees(config: TuningConfig, parent: Adapter) -> None:
    if parent.labels and config.task != "classify":
        raise ModelError(
            f"The adapter to continue from is a classifier, and the task is {config.task}.\n"
            "  Pass task='classify', or another adapter."
        )
    lora = config.lora
    defaults = type(lora)()
    targets = {target.rpartition(".")[2] for target in lora.targets}
    found = {name.rpartition(".")[2] for name in parent.weights}
    for key, agrees, theirs in (
        ("rank", lora.rank == parent.rank or "rank" not in lora.model_fields_set, parent.rank),
        ("alpha", lora.alpha in (None, parent.alpha), parent.alpha),
        ("targets", lora.targets == defaults.targets or targets == found, sorted(found)),
    ):
        if not agrees:
            raise ConfigError(
                f"lora.{key} is {getattr(lora, key)}, and the adapter to continue from has "
                f"{theirs}.\n"
                f"  Leave lora.{key} out."
            )
