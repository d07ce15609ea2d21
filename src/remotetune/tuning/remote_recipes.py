"""`sample`, `evaluate`, `predict`, `merge` and `export`, as jobs on a target."""

import contextlib
import dataclasses
import functools
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from remotetune import recipes
from remotetune.errors import ConfigError, InputError, suggestion
from remotetune.execution.client import follow
from remotetune.execution.client.job import Job
from remotetune.execution.host.system.context import context
from remotetune.execution.packaging.data import OwnData
from remotetune.recipes import tasks
from remotetune.recipes.api import evaluate as evaluating
from remotetune.recipes.api import export as exporting
from remotetune.recipes.api import merge as merging
from remotetune.recipes.api import predict as predicting
from remotetune.recipes.api.inference import Inference, Location, Section
from remotetune.recipes.api.sample import Prompts, SampleRequest, with_data
from remotetune.recipes.config.tuning_config import RemoteOptions, TuningConfig
from remotetune.recipes.engines.decoding import Decoding
from remotetune.recipes.files import atomic
from remotetune.recipes.files.hub import local_folder
from remotetune.recipes.messages.library_logs import quietly
from remotetune.recipes.messages.notices import collected, notice
from remotetune.recipes.models.merge import check_mergeable
from remotetune.recipes.output.answer_files import AnswerFile, Journal
from remotetune.recipes.planning.disk_estimate import converted_bytes
from remotetune.recipes.planning.inputs import find_adapter
from remotetune.tuning.model_job import ModelJob
from remotetune.tuning.preflight import host_paths

# What a job's product is called in its output folder.
_PRODUCT = "product"
_JOURNAL = "answers.journal"


@quietly
def sample(model: Section, prompts: Prompts | None = None, **arguments: Any) -> list[Any]:
    """Run `recipes.sample` on a target. `data` is read here, and `output` is written here.

    Args:
        model: As in `recipes.sample`.
        prompts: As in `recipes.sample`.
        **arguments: Its other arguments, the options of `@remote`, and `force` and `mesh`.

    Raises:
        DoesNotFitError: The model is too large for the accelerator.
    """
    given, settings = _divided(recipes.sample, arguments)
    decoding = Decoding(**{field.name: given[field.name] for field in dataclasses.fields(Decoding)})
    decoding, data = with_data(decoding, given["data"])
    config = TuningConfig(model=model, **settings, **decoding.settings)
    file = given["output"] and AnswerFile.checked(given["output"], overwrite=given["overwrite"])
    job, longest = ModelJob(config, given["adapter"]), 0
    request = SampleRequest.of(prompts, data, given["tools"], given["n"], decoding, job.tuned.notes)
    if tuned := job.readable:
        asked = decoding.prompts(request.rows, tuned, decoding.reader(tuned).encoder)
        longest = max((len(prompt.ids) for prompt in asked), default=0)
    # The other columns stay here.
    rows = [dataclasses.replace(row, record=None) for row in request.rows]
    journal = request.journal(job.tuned, file.path) if file else None
    earlier = journal.read() if journal else None
    work = functools.partial(_answer, dataclasses.replace(request, rows=rows), earlier)
    started = job.start_inference(work, "sample", longest + decoding.max_new_tokens, rows=len(rows))
    try:
        answers = follow.wait(started) or []
    finally:
        if journal:
            _fetch_answers(started, journal)
    if journal:
        file.write(request.records, answers)
        journal.remove()
    return answers


@quietly
def evaluate(model: Section, data: Section | Iterable[Any], **arguments: Any) -> dict[str, Any]:
    """Run `recipes.evaluate` on a target. Takes its arguments, and the options of `sample`."""
    given, settings = _divided(recipes.evaluate, arguments)
    own = evaluating.settings(
        data, *(given[x] for x in ("task", "dpo", "metrics", "metric_tokens"))
    )
    config = TuningConfig(model=model, **settings, **own)
    request = evaluating.EvalRequest.of(config, given["task"], given["reference"])
    job, tokens = ModelJob(config, given["adapter"]), 0
    if not (on_host := host_paths(config)):
        request = request.read(job.tuned)
        if job.readable:
            (scorer := request.scorer(job.readable)).try_functions()
            request = dataclasses.replace(
                request, code=dataclasses.replace(request.code, is_tried=True)
            )
            tokens = int(scorer.task.sequence_lengths.max()) * bool(request.code.metrics)
        _name_reference(job, request.config(job.tuned))
    sent: dict[str, Any] = {"rows": request.rows and OwnData(request.rows)}
    if request.reference:
        sent["reference"] = job.sent(find_adapter(request.reference, job.scratch))
    work = dataclasses.replace(request, **sent).score
    started = job.start_inference(work, "evaluate", tokens, request.code, on_host)
    return follow.wait(started) or {}


@quietly
def predict(model: Section, texts: Sequence[str], **arguments: Any) -> list[predicting.Prediction]:
    """Run `recipes.predict` on a target. Takes its arguments, and the options of `sample`."""
    given, settings = _divided(recipes.predict, arguments)
    config = TuningConfig(
        model=model, **settings, **predicting.settings(texts, given["max_length"])
    )
    predicting.check_has_labels((job := ModelJob(config, given["adapter"])).tuned)
    return follow.wait(job.start_inference(predicting.classify_texts, "predict")) or []


@quietly
def merge(model: Section, adapter: Location, output: Location, **arguments: Any) -> Path:
    """Run `recipes.merge` on a target, and bring the folder here.

    Takes its arguments, the options of `@remote`, and `force`.
    """
    given, settings = _divided(recipes.merge, arguments)
    merging.check_dtype(dtype := given["dtype"])
    job = ModelJob(TuningConfig(model=model, **settings), adapter)
    merging.adapter_of(job.tuned, adapter)
    check_mergeable(job.tuned.model)
    inputs = job.tuned.folders(adapter)
    with atomic.writing(output, overwrite=given["overwrite"], inputs=inputs) as (partial, final):
        _fetch(_convert(job, recipes.merge, {"dtype": dtype}), partial)
    return final


@quietly
def export(model: Section, adapter: Location | None, output: Location, **arguments: Any) -> Path:
    """Run `recipes.export` on a target, and bring the file or folder here.

    Takes its arguments, the options of `@remote`, and `force`.
    """
    given, settings = _divided(recipes.export, arguments)
    options = {name: given[name] for name in ("format", "dtype")}
    job = ModelJob(TuningConfig(model=model, **settings), adapter)
    exporting.check_exportable(job.tuned, **options)
    guards = {"overwrite": given["overwrite"], "inputs": job.tuned.folders(adapter)}
    with exporting.placing(output, given["format"], **guards) as (partial, final):
        _fetch(_convert(job, recipes.export, options), partial)
    return final


def _divided(
    recipe: Callable[..., Any], arguments: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The recipe's keyword arguments with their defaults, and the settings of its job."""
    parameters = inspect.signature(recipe).parameters.values()
    own = {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}
    placing = [
        *RemoteOptions.model_fields,
        "force",
        *["engine", "device", "mesh"] * ("engine" in own),
    ]
    known = list(dict.fromkeys([*own, *placing]))
    if unknown := next((name for name in arguments if name not in known), None):
        raise ConfigError(
            f"{recipe.__name__}() has no argument {unknown!r}.{suggestion(unknown, known)}\n"
            f"  It takes: {', '.join(known)}"
        )
    return own | dict(arguments), {name: arguments[name] for name in placing if name in arguments}


def _name_reference(job: ModelJob, config: TuningConfig) -> None:
    """A whole model's reference is its base, which is sent if it is a folder here."""
    base, is_whole = job.tuned.notes.base_model, job.tuned.source and not job.tuned.adapter
    is_needed = is_whole and tasks.task_class(config.task).uses_reference(config)
    if (
        is_needed
        and base
        and local_folder(base)
        and "name" not in job.config.model.model_fields_set
    ):
        job.config = job.config.changed({"model.name": base})


def _convert(job: ModelJob, recipe: Callable[..., Path], options: dict[str, Any]) -> Job[None]:
    work = functools.partial(_write_product, recipe, options)
    size = converted_bytes(job.tuned.model, options["dtype"]) * (
        options.get("format") != "gguf-lora"
    )
    # That extra has transformers, and no engine.
    return job.start(work, recipe.__name__, extras=["gguf"], written_bytes=size)


def _fetch(job: Job[None], place: Path) -> None:
    follow.wait(job)
    is_folder = place.is_dir()
    product = job.download((place if is_folder else place.parent) / f".{job.id}") / _PRODUCT
    for path in list(product.iterdir()) if is_folder else [product]:
        path.rename(place / path.name if is_folder else place)
    shutil.rmtree(product.parent)


def _write_product(
    recipe: Callable[..., Path], options: dict[str, Any], config: TuningConfig, adapter: str | None
) -> None:
    if context().rank == 0:
        with collected() as notes:
            recipe(
                config.model, adapter, context().output_dir / _PRODUCT, overwrite=True, **options
            )
        # What names the host's copy is said again of the caller's.
        for note in notes:
            if os.fspath(context().output_dir) not in note:
                notice(note)


def _answer(
    request: SampleRequest, earlier: list[list[int]] | None, inference: Inference
) -> list[Any]:
    """`earlier` is what the caller's journal has, if it keeps one. A retry has the job's own."""
    journal, is_main = Journal(context().output_dir / _JOURNAL), inference.group.is_main
    if is_main and earlier:
        journal.catch_up(earlier)
    answers = request.answer(inference, journal)
    if is_main and earlier is None:
        journal.remove()
    return answers


def _fetch_answers(job: Job[Any], journal: Journal) -> None:
    """However the job has ended. A failure here must not hide the job's own."""
    with contextlib.suppress(InputError, OSError), tempfile.TemporaryDirectory() as folder:
        journal.catch_up(Journal(job.download(folder) / _JOURNAL).read())
