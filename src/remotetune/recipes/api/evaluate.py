"""A model's loss and metrics on a data file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from remotetune.errors import ConfigError, ModelError
from remotetune.recipes import tasks
from remotetune.recipes.api.inference import Inference, Location, Section
from remotetune.recipes.config.functions import Function
from remotetune.recipes.config.sections import TASKS, TaskName
from remotetune.recipes.config.tuning_config import EngineChoice, TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.loading import fitting_task, with_run_marker
from remotetune.recipes.data.mix import load_sources
from remotetune.recipes.data.schemas.columns import schema_of
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.messages.oom import explaining_memory_errors
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.models.tuned import Tuned
from remotetune.recipes.planning.inputs import find_adapter
from remotetune.recipes.scoring.functions import UserCode
from remotetune.recipes.tasks.base import Task
from remotetune.recipes.tasks.scorer import Scorer, check_names


@quietly
def evaluate(
    model: Section,
    data: Section | Iterable[Any],
    *,
    adapter: Location | None = None,
    engine: EngineChoice = "auto",
    device: str = "auto",
    task: TaskName | None = None,
    dpo: Mapping[str, Any] | None = None,
    reference: Location | None = None,
    metrics: Sequence[str | Function] = (),
    metric_tokens: int | None = None,
) -> dict[str, Any]:
    """Score a model on every row of a dataset.

    Args:
        model: As in `sample`.
        data: A path, rows, or the `data` section of the settings.
        adapter: As in `sample`. Its run's settings are the defaults.
        engine: As in the settings.
        device: As in the settings.
        task: The default is the adapter's, if the columns allow it.
        dpo: The `dpo` section of the settings.
        reference: The reference's adapter, or `""` for none. The default is the run's.
        metrics: As in the settings.
        metric_tokens: As in the settings.

    Returns:
        A dictionary with `eval_loss`, `eval_rows`, the task's own metrics, and `eval_NAME` for
        each of `metrics`.
    """
    config = TuningConfig(
        model=model,
        engine=engine,
        device=device,
        **settings(data, task, dpo, metrics, metric_tokens),
    )
    request = EvalRequest.of(config, task, reference)
    return request.score(Inference.open(config, adapter))


def settings(
    data: object, task: TaskName | None, dpo: object, metrics: object, metric_tokens: int | None
) -> dict[str, Any]:
    given = {"data": data, "task": task or "sft", "dpo": dpo or {}}
    return given | {"metrics": metrics, "metric_tokens": metric_tokens}


@dataclass(frozen=True)
class EvalRequest:
    task: TaskName | None
    reference: Location | None
    code: UserCode
    # The folder of the rows, once they have been read.
    rows: Path | None = None

    @classmethod
    def of(cls, config: TuningConfig, task: TaskName | None, reference: Location | None) -> Self:
        if not config.data.sources:
            raise ConfigError("data has no path.\n  Name the rows to score.")
        if config.data.eval or config.data.eval_split:
            notice("Warning: data.eval has no effect here. Every row of data.path is scored.")
        return cls(task, reference, UserCode.of(config))

    def read(self, tuned: Tuned) -> Self:
        """With its task and its rows."""
        config, task, reference = tuned.config, self.task, self.reference
        has_dpo, is_classifier = bool(config.dpo.model_fields_set), bool(tuned.labels)
        suited = [name for name in TASKS if tasks.task_class(name).is_classifier == is_classifier]
        if task and task not in suited:
            has = "is" if is_classifier else "is not"
            raise ModelError(f"The task is {task}, and this {has} a classifier.\n  Leave task out.")
        if not task:
            preferred = "dpo" if has_dpo or reference else tuned.notes.task
            if preferred != "grpo" or not self.code.metrics:  # Any prompts would do for it.
                suited = [name for name in suited if name != "grpo"]
            order = sorted(suited, key=lambda name: name != preferred)
            task = order[0] if is_classifier else fitting_task(config.data, order)
        config = (chosen := replace(self, task=task)).config(tuned)
        uses_reference = tasks.task_class(task).uses_reference(config)
        if task != "dpo" and (has_dpo or (reference and not uses_reference)):
            notice(f"Warning: dpo and reference have no effect here, since the task is {task}.")
        elif reference and not uses_reference:
            notice("Warning: reference has no effect with dpo.reference_free.")
        if task == "grpo" and not self.code.metrics:
            raise ConfigError("grpo has no loss to score.\n  Pass its rewards as metrics.")
        check_names(self.code.metrics, tasks.task_class(task))
        return replace(chosen, rows=_rows(config, tuned.notes, self.code).folder)

    def config(self, tuned: Tuned) -> TuningConfig:
        return tuned.notes.applied_to(tuned.config.model_copy(update={"task": self.task}))

    def scorer(self, tuned: Tuned) -> Scorer:
        model, rows = tuned.model.dated(tuned.notes.template_date), RowDataset(self.rows)
        task = tasks.create(self.config(tuned), model, RowDataset(), rows, tuned.labels, self.code)
        return Scorer(task, self.code.metrics)

    def score(self, inference: Inference) -> dict[str, Any]:
        if not self.rows:
            return self.read(inference).score(inference)
        scorer = self.scorer(inference)
        if not self.code.is_tried:
            inference.group.on_main(scorer.try_functions)
        task = scorer.task
        with explaining_memory_errors():
            if task.uses_reference(task.config):
                task.begin(
                    *_loaded(_reference(inference, self.reference, task.config.task), task), []
                )
            loaded = _loaded(inference, task)
            found = scorer.score(*loaded, task.evaluate(*loaded))
        if found.cut_answers:
            notice(f"{found.cut_answers:,} answer(s) reached the limit that metric_tokens sets.")
        return found.metrics | {"eval_rows": len(task.held_out)}


def _rows(config: TuningConfig, notes: Notes, code: UserCode) -> RowDataset:
    marker = notes.answer_marker if schema_of(config.task).takes_answer_marker else None
    sources = with_run_marker(config.data, marker).sources
    return load_sources(
        sources, config.task, keeps_records=code.reads_records or config.task == "grpo"
    )


def _reference(tuned: Inference, parent: Location | None, task: TaskName) -> Inference:
    settings, notes = tuned.config.model, tuned.notes
    kept = None
    if parent is None and notes.has_reference:
        kept = tuned.adapter and tuned.source and tuned.adapter.reference(tuned.source)
        if not kept:
            raise ConfigError(
                "The reference of this run had a parent adapter, which is not kept here.\n"
                "  Name that as reference, or pass reference='' for the bare model."
            )
    if tuned.adapter or not (tuned.source or notes.task == task):
        loaded = Adapter.load(find_adapter(parent, tuned.scratch)) if parent else kept or None
        return replace(tuned, adapter=loaded)
    # This is a whole model, so the reference is another.
    other = {"tokenizer": tuned.model.vocabulary.name, "adapter": None}
    if not (tuned.source and "name" in settings.model_fields_set):
        if not notes.base_model:
            raise ConfigError(
                f"{task.upper()}'s reference is the model that this one was tuned from.\n"
                "  Name it as the model."
            )
        other |= {"name": notes.base_model, "revision": notes.base_revision}
    config = tuned.config.model_copy(update={"model": settings.model_copy(update=other)})
    reference = Inference.open(config, parent)
    notes.check_base(settings, reference.model.base, reference.model.repository)
    return replace(reference, group=tuned.group)


def _loaded(inference: Inference, task: Task) -> tuple[Engine, Microbatcher]:
    engine, lengths = inference.load_engine(), task.sequence_lengths
    return engine, Microbatcher.choose(
        engine, inference.config, lengths, inference.group, paired=task.paired
    )
