"""A model's loss on a data file."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from remotetune.errors import ConfigError, ModelError
from remotetune.recipes import tasks
from remotetune.recipes.api.inference import Inference, Location, Section
from remotetune.recipes.config.sections import TASKS, TaskName
from remotetune.recipes.config.tuning_config import EngineChoice, TuningConfig
from remotetune.recipes.data.dataset import RowDataset
from remotetune.recipes.data.loading import fitting_task, has_text_column
from remotetune.recipes.data.mix import load_sources
from remotetune.recipes.data.schemas.columns import schema_of
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.messages.oom import explaining_memory_errors
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.planning.inputs import find_adapter
from remotetune.recipes.tasks.base import Task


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
        reference: For dpo, the reference's adapter, or `""` for none. The default is the run's.

    Returns:
        A dictionary with `eval_loss` and `eval_rows`. dpo and classify add `eval_accuracy`.
    """
    config = TuningConfig(
        model=model, data=data, engine=engine, device=device, task=task or "sft", dpo=dpo or {}
    )
    if not config.data.sources:
        raise ConfigError("data has no path.\n  Name the rows to score.")
    if config.data.eval or config.data.eval_split:
        notice("Warning: data.eval has no effect here. Every row of data.path is scored.")
    inference = Inference.open(config, adapter)
    is_classifier = bool(inference.labels)
    suited = [name for name in TASKS if tasks.task_class(name).is_classifier == is_classifier]
    if task and task not in suited:
        has = "is" if is_classifier else "is not"
        raise ModelError(f"The task is {task}, and this {has} a classifier.\n  Leave task out.")
    if not task:
        preferred = "dpo" if dpo or reference else inference.notes.task
        order = sorted(suited, key=lambda name: name != preferred)
        task = order[0] if is_classifier else fitting_task(config.data, order)
    config = inference.notes.applied_to(config.model_copy(update={"task": task}))
    uses_reference = tasks.task_class(task).uses_reference(config)
    if task != "dpo" and (dpo or (reference and not uses_reference)):
        notice(f"Warning: dpo and reference have no effect here, since the task is {task}.")
    elif reference and not uses_reference:
        notice("Warning: reference has no effect with dpo.reference_free.")
    rows = _rows(config, inference.notes)
    dated = inference.model.dated(inference.notes.template_date)
    work = tasks.create(config, dated, RowDataset(), rows, inference.labels)
    with explaining_memory_errors():
        if uses_reference:
            _score(_reference(inference, reference, task), work, as_reference=True)
        return _score(inference, work) | {"eval_rows": len(work.held_out)}


def _rows(config: TuningConfig, notes: Notes) -> RowDataset:
    """The run's answer marker applies to a file that has a column of texts too."""
    is_open = schema_of(config.task).takes_answer_marker and config.data.answer_marker is None
    if is_open and notes.answer_marker is not None and has_text_column(config.data):
        config = config.changed({"data.answer_marker": notes.answer_marker})
    return load_sources(config.data.sources, config.task)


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
        return dataclasses.replace(tuned, adapter=loaded)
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
    return reference


def _score(inference: Inference, task: Task, *, as_reference: bool = False) -> dict[str, Any]:
    """The model is let go on return, so that there are never two."""
    engine = inference.load_engine()
    lengths = task.sequence_lengths
    batcher = Microbatcher.choose(engine, inference.config, lengths, paired=task.paired)
    return task.begin(engine, batcher, []) if as_reference else task.evaluate(engine, batcher)
