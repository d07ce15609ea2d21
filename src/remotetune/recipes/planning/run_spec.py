"""A checked run: everything that can be read and refused before a framework loads."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from remotetune.errors import ConfigError, DataError, ModelError, suggestion
from remotetune.recipes import engines, tasks, tracking
from remotetune.recipes.config.tuning_config import TASK_SECTIONS, EngineName, TuningConfig
from remotetune.recipes.data import sampling
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.labels import choose_labels
from remotetune.recipes.data.schemas.columns import schema_of
from remotetune.recipes.engines.dimensions import dimensions_of
from remotetune.recipes.models import fingerprints
from remotetune.recipes.models.dimensions import Dimensions
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.lora_targets import LoraTargets, Shapes, targeted
from remotetune.recipes.models.merge import check_mergeable
from remotetune.recipes.models.model_info import Model
from remotetune.recipes.models.sharded_weights import check_safetensors
from remotetune.recipes.models.untrained_tokens import untrained_tokens
from remotetune.recipes.output.push import check_push
from remotetune.recipes.output.run_identity import REWARD_SOURCE, UNREAD
from remotetune.recipes.planning.inputs import Inputs
from remotetune.recipes.tasks.scorer import check_names

# Gives those of some tokens that occur in the rows.
Among = Callable[[Collection[int]], Collection[int]]

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Settings that change where or how fast a run goes, or what it reports, and not what it learns.
_INCIDENTAL = {
    "model.check_base",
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
class RunSpec:
    config: TuningConfig
    inputs: Inputs
    engine: EngineName
    model: Model
    parent: Adapter | None
    # Both are empty until the job's host has read them, if only it can.
    train_rows: RowDataset
    eval_rows: RowDataset
    # Empty unless the task is classify.
    labels: tuple[str, ...]
    # The config.json of its first start, if it goes on from a checkpoint.
    begun: Mapping[str, Any] | None = None

    @classmethod
    def check(
        cls,
        config: TuningConfig,
        inputs: Inputs,
        *,
        on_tpu: bool | None = None,
        installed: bool = True,
    ) -> Self:
        """Without `installed`, the engine may be missing here, since the run is for a host."""
        config = inputs.notes.applied_to(config)
        train_rows = eval_rows = RowDataset()
        if inputs.data and inputs.has_rows(config):
            train_rows, eval_rows = sampling.divided(
                inputs.data, inputs.eval, config.data, config.seed
            )
        engine = engines.choose(config.engine, on_tpu=on_tpu, installed=installed)
        model = inputs.open_model(config.model)
        config = config.model_copy(update={"model": model.settings})
        engines.check_supports(engine, model, config, installed=installed)
        if installed:
            tracking.check_installed(config.track)
        if config.merge:
            check_mergeable(model)
        if config.push_to_hub:
            check_push(config.push_to_hub)
        task = tasks.task_class(config.task)
        if config.train.learning_rate is None:
            rate = {"learning_rate": task.default_learning_rate(model.width, config)}
            config = config.model_copy(update={"train": config.train.model_copy(update=rate)})
        parent = Adapter.load(inputs.adapter) if inputs.adapter else None
        if parent:
            _check_agrees(config, parent)
        if model.is_encoder and not task.is_classifier:
            raise ModelError(
                f"{config.model.name} is an encoder, which writes no text.\n"
                "  Pass task='classify', or another model."
            )
        _check_task_is_meant(config, inputs.data)
        task.check(config, inputs.code)
        check_names(inputs.code.metrics, task)
        _check_best_by(config, inputs, has_no_eval_rows=bool(train_rows and not eval_rows))
        _check_modules(config, model, parent)
        labels: tuple[str, ...] = ()
        if task.is_classifier and train_rows:
            # A label may be so rare that all its rows are held out.
            inherited = parent.labels if parent else ()
            labels = choose_labels(train_rows.whole, eval_rows, inherited, model.config)
        return cls(config, inputs, engine, model, parent, train_rows, eval_rows, labels)

    @property
    def best_by(self) -> str:
        return _best_by(self.config)

    @property
    def dimensions(self) -> Dimensions:
        return dimensions_of(self.model)

    def adapted(self, config: TuningConfig) -> Shapes:
        """The modules that get an adapter under these settings."""
        if self.parent or not config.lora.rank:
            return self.parent.shapes if self.parent else {}
        linears, is_guess = self.dimensions.linears, self.dimensions.source == "guessed"
        names = linears if is_guess else targeted(linears, config.lora.targets)
        return {name: linears[name] for name in names}

    @property
    def held_out_rows(self) -> list[int]:
        """Which of the data's rows, counted from 0, are the eval rows."""
        return [] if self.inputs.eval else list(self.eval_rows.numbers.tolist())

    @property
    def notes(self) -> list[str]:
        """What is allowed, and may well be an oversight."""
        config, defaults = self.config, TuningConfig()
        needs = {x: f"track='{x}'" for x in ("wandb", "mlflow") if x not in config.track}
        needs |= {name: f"task='{name}'" for name in TASK_SECTIONS if name != config.task}
        found = [
            f"Warning: the {name} settings have no effect without {need}."
            for name, need in needs.items()
            if getattr(config, name).model_dump() != getattr(defaults, name).model_dump()
        ]
        if config.grpo.max_turns and not config.tools:
            found.append("Warning: grpo.max_turns has no effect without tools.")
        if config.merge_dtype != defaults.merge_dtype and not config.merge:
            found.append("Warning: merge_dtype has no effect without merge.")
        # A metric of the user's may be what uses them.
        if (unused := self.train_rows.facts.unused_columns) and not self.inputs.code.reads_records:
            found.insert(0, f"These columns are not used: {', '.join(unused)}.")
        if config.data.chat_template_kwargs and self.train_rows and self.train_rows[0].text:
            found.append("Warning: data.chat_template_kwargs has no effect on rows of plain text.")
        if task := self.train_rows.facts.likelier_task:
            found.append(f"Warning: to learn the {schema_of(task).learns}, pass task='{task}'.")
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
        if revision == self.model.repository.revision or self.inputs.model:
            return self
        settings = self.config.model.model_copy(update={"revision": revision})
        return dataclasses.replace(self, model=self.inputs.open_model(settings))

    def resumed(self, stored: Mapping[str, Any]) -> Self:
        """With what its first start made of the settings that were left open."""
        dtype = stored["model"]["dtype"]
        changes = {"model.dtype": dtype, "data.max_length": stored["data"]["max_length"]}
        changes |= {"train.steps": stored["train"]["steps"], "train.epochs": None}
        config = self.config.changed(changes)
        model = self.at_revision(stored["model"]["revision"]).model
        settings = model.settings.model_copy(update={"dtype": dtype})
        model = dataclasses.replace(model, settings=settings).dated(stored.get("template_date"))
        model = dataclasses.replace(model, quantizes_experts=stored.get("quantizes_experts", False))
        run = dataclasses.replace(self, config=config, model=model, begun=stored)
        return run._holding_out(stored["held_out_rows"], stored.get("data_rows"))

    def _holding_out(self, numbers: list[int], total: int | None) -> Self:
        """`total` is how many rows the numbers were drawn from, where the run has stored that."""
        data, settings, seed = self.inputs.data, self.config.data, self.config.seed
        if not (data and self.train_rows) or isinstance(settings.eval, str) or self.inputs.eval:
            return self
        # A run that stored no total drew single rows, and only that total gives the same draw.
        if numbers and (
            total != len(data)
            if total
            else numbers != sampling.held_out(len(data), settings.eval, seed)
        ):
            raise DataError(
                f"{data.facts.name} now gives other rows than when this run began, so those that "
                "it held out cannot be told from those that it has trained on.\n"
                "  Finish it with the remotetune that began it, or choose another output."
            )
        if numbers == self.held_out_rows:
            return self
        train_rows, eval_rows = sampling.divided(data, None, settings, seed, numbers)
        return dataclasses.replace(self, train_rows=train_rows, eval_rows=eval_rows)

    def make_adapter(self, among: Among, targets: LoraTargets) -> Adapter | None:
        if not self.config.lora.rank:
            return None
        tokens = {*targets.new_tokens, *self._untrained_tokens(among, targets)}
        targets = dataclasses.replace(targets, new_tokens=sorted(tokens))
        if self.parent:
            return self.parent.fitted_to(targets)
        if self.begun and "quantizes_experts" not in self.begun:  # It gave experts no adapters.
            linears = {name: shape for name, shape in targets.linears.items() if len(shape) == 2}
            targets = dataclasses.replace(targets, linears=linears)
        return Adapter.new(self.config.lora, targets, self.config.seed)

    def _untrained_tokens(self, among: Among, targets: LoraTargets) -> Collection[int]:
        if self.begun:  # Its checkpoint has rows for exactly these.
            return list(self.begun.get("trained_tokens", ()))
        added = self.model.tokenizer.added_tokens_decoder.keys()
        return [] if self.labels else untrained_tokens(targets, among(added), added)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What makes two calls the same run. Files count by their content, not their path."""
        settings, model = self.config.model_dump(mode="json"), self.model
        identity: dict[str, Any] = {"task": self.config.task, "seed": self.config.seed}
        for section in ("model", "data", "lora", "train", *{self.config.task} & {*TASK_SECTIONS}):
            identity |= {f"{section}.{key}": value for key, value in settings[section].items()}
        identity["model.name"] = model.base.name
        identity["model.files"] = fingerprints.sampled(model.repository)
        identity["model.weights"] = fingerprints.of_weights(model.repository)
        identity["model.tokenizer_files"] = fingerprints.of_tokenizer(model.vocabulary)
        template = model.chat_template
        identity["model.chat_template"] = template and fingerprints.of_text(json.dumps(template))
        identity["inherits"] = self.inputs.notes.is_inherited
        identity["lora.alpha"] = self.config.lora.resolved_alpha
        identity["data.path"] = _content(self.inputs.data)
        identity["data.mix"] = [source | {"path": None} for source in identity["data.mix"]] or None
        identity["data.chat_template_kwargs"] = identity["data.chat_template_kwargs"] or None
        if self.config.data.eval_sources:
            identity["data.eval"] = _content(self.inputs.eval)
        if self.parent:
            identity["model.adapter"] = f"content {self.parent.digest()[:16]}"
        identity["train.best_by"] = (
            None if self.best_by == _main_metric(self.config) else self.best_by
        )
        for metric in self.inputs.code.metrics:
            if self.best_by == f"eval_{metric.name}":
                identity["train.best_by"] += f", source {metric.digest}"
                identity["metric_tokens"] = self.config.metric_tokens
        if rewards := self.inputs.code.rewards:
            identity["rewards"] = [reward.name for reward in rewards]
            identity[REWARD_SOURCE] = [reward.digest for reward in rewards]
            identity["tools"] = [f"{x.name}, source {x.digest}" for x in self.inputs.code.tools]
        # With patience, the evaluations decide where the run ends.
        left_out = _INCIDENTAL - {"train.eval_every"} if self.config.train.patience else _INCIDENTAL
        return {key: value for key, value in identity.items() if key not in left_out}


def _best_by(config: TuningConfig) -> str:
    return f"eval_{(config.train.best_by or _main_metric(config)).removeprefix('eval_')}"


def _main_metric(config: TuningConfig) -> str:
    return tasks.task_class(config.task).main_metric


def _check_best_by(config: TuningConfig, inputs: Inputs, *, has_no_eval_rows: bool) -> None:
    own = (f"eval_{metric.name}" for metric in inputs.code.metrics)
    of_task = _main_metric(config), *tasks.task_class(config.task).eval_metrics
    known, name = [*dict.fromkeys(of_task), *own], _best_by(config)
    if name not in known:
        raise ConfigError(
            f"train.best_by is {config.train.best_by!r}, which this run does not measure."
            f"{suggestion(name, known)}\n  Choose one of {', '.join(known)}, or add it to metrics."
        )
    needs: dict[str, object] = {"metrics": config.metrics, "train.best_by": config.train.best_by}
    needs["train.patience"] = config.train.patience
    if has_no_eval_rows and (setting := next(filter(needs.get, needs), None)):
        raise ConfigError(
            f"{setting} needs eval rows, and this run has none.\n"
            "  Name some in data.eval, or a fraction to hold out."
        )


def _content(rows: RowDataset | None) -> str:
    return f"content {rows.facts.digest[:16]}" if rows else UNREAD


def _check_task_is_meant(config: TuningConfig, rows: RowDataset | None) -> None:
    if rows and (task := rows.facts.likelier_task) and "task" not in config.model_fields_set:
        raise DataError(
            f"No task is named, and sft would not learn the {schema_of(task).learns} in "
            f"{rows.facts.name}: it does not use {', '.join(rows.facts.unused_columns)}.\n"
            f"  Pass task='{task}' to learn them, or task='sft' to go without them."
        )


def _check_modules(config: TuningConfig, model: Model, parent: Adapter | None) -> None:
    """Of a family that is not known here, the engine checks them once it has the model."""
    if not config.lora.rank or (not parent and config.lora.targets == TuningConfig().lora.targets):
        return
    dimensions = dimensions_of(model)
    if parent and dimensions.source == "family":
        parent.named_for(dimensions.linears)
    elif not parent and dimensions.source != "guessed":
        targeted(dimensions.linears, config.lora.targets)


def _check_agrees(config: TuningConfig, parent: Adapter) -> None:
    if parent.labels and not tasks.task_class(config.task).is_classifier:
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
