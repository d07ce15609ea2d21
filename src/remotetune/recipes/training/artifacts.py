"""Writes what a finished run leaves: its weights, samples, card, report, summary and merge."""

import dataclasses
import shutil
import statistics
from typing import Any

from remotetune.errors import RemoteTuneError
from remotetune.full_disk import retry_if_disk_full
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.files import atomic
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import export, tensors
from remotetune.recipes.models.lora import REFERENCE_FILE, Adapter
from remotetune.recipes.models.merge import write_merged
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.output import directory
from remotetune.recipes.output.checkpoint import TrainState
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.output.result import ADAPTER, MODEL, Sample, TuningResult
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.reporting import html_report
from remotetune.recipes.training.loop import Loop
from remotetune.recipes.training.model_card import model_card


def save_weights(run: RunSpec, loop: Loop, notes: Notes, folder: OutputFolder) -> None:
    """Every rank gathers its shards, and the main rank writes."""
    engine, group = loop.engine, loop.microbatcher.process_group
    path = folder.path / _weights_folder(engine)
    if engine.initial:
        trained = engine.trainable_state()
    elif group.size == 1:
        retry_if_disk_full(lambda: engine.save_model(path), notice)
    else:  # The others could not know that they have to gather theirs again.
        engine.save_model(path)

    def write() -> None:
        if engine.initial:
            adapter, dropout = engine.initial.with_values(trained), run.config.lora.dropout
            adapter.save(
                path, base=run.model.base, dropout=dropout, lora_targets=engine.lora_targets
            )
            if notes.has_reference:
                tensors.write(engine.initial.tensors(), path / REFERENCE_FILE)
        else:
            export.copy_companions(run.model, path, classifies=bool(run.labels))
            export.copy_speculative(run.model, path)
        run.model.tokenizer.save_pretrained(path)
        notes.write(path)

    if group.is_main:
        retry_if_disk_full(write, notice)


def describe(
    run: RunSpec,
    loop: Loop,
    notes: Notes,
    state: TrainState,
    answers: list[str],
    folder: OutputFolder,
) -> None:
    """Ends with the summary, which marks the run as finished."""
    engine, task = loop.engine, loop.task
    folder.write_metrics(state.history)
    answered = [
        Sample(prompt.shown, state.answers_before.get(prompt.shown, ""), answer, prompt.expected)
        for prompt, answer in zip(task.prompts, answers, strict=True)
    ]
    folder.write(directory.SAMPLES, [dataclasses.asdict(sample) for sample in answered])
    summary = _summary(run, loop, state)
    card = folder.path / _weights_folder(engine) / "README.md"
    card.write_text(model_card(run, notes, engine.dtype, summary), "utf-8")
    result = TuningResult(folder.path, summary, state.history, answered)
    result.report.write_text(html_report.as_page(result, folder.read(directory.CONFIG)), "utf-8")
    folder.write(directory.SUMMARY, summary)


def merge(run: RunSpec, folder: OutputFolder) -> None:
    """From the files of a finished run, so that a failure here costs no training."""
    merged = folder.path / directory.MERGED
    if run.config.merge and not run.config.lora.rank:
        notice(f"There is nothing to merge, since {MODEL}/ is a whole model.")
    if not folder.lacks_merge(run.config):
        return
    adapter = Repository(str(folder.path / ADAPTER), None)
    model = run.at_revision(folder.read(directory.CONFIG)["model"]["revision"]).model
    for stale in folder.path.glob(f".{directory.MERGED}.*"):  # From an attempt that was killed.
        shutil.rmtree(stale, ignore_errors=True)

    def write() -> None:
        whole = folder.path / f".{directory.MERGED}.whole" if merged.exists() else merged
        with atomic.writing(whole, overwrite=False) as (partial, _):
            tuned = dataclasses.replace(model, vocabulary=adapter)
            write_merged(tuned, Adapter.load(adapter.name), "float32", partial)
        if whole != merged:  # What is there stays, since it may be the user's.
            for path in whole.iterdir():
                if not (merged / path.name).exists():
                    path.rename(merged / path.name)
            shutil.rmtree(whole)

    try:
        retry_if_disk_full(write, notice)
    except RemoteTuneError as error:
        raise type(error)(
            f"The run is finished and its adapter is kept, but the merge failed. {error}"
        ) from None


def _weights_folder(engine: Engine) -> str:
    return ADAPTER if engine.initial else MODEL


def _summary(run: RunSpec, loop: Loop, state: TrainState) -> dict[str, Any]:
    engine, task = loop.engine, loop.task
    memory = engine.memory()
    return {
        "steps": state.step,
        "skipped_steps": state.step - len(state.losses),
        "train_loss": statistics.fmean(state.losses),
        "eval_loss_before": state.scores_before.get("eval_loss"),
        "eval_loss": None,
        **dict.fromkeys(task.eval_metrics),
        **{key: value for key, value in state.history[-1].items() if key.startswith("eval_")},
        "tokens_per_second": state.tokens_per_second,
        "memory_before_bytes": state.memory_before_bytes,
        "memory_after_bytes": memory.used_bytes,
        "peak_memory_bytes": memory.peak_bytes,
        "weight_bytes": engine.weight_bytes(),
        "weight_bytes_per_device": engine.device_weight_bytes(),
        "trainable_parameters": engine.trainable_parameters(),
        **task.row_counts(run.inputs.skipped_rows),
        "weights": _weights_folder(engine),
        "engine": run.engine,
        "device": engine.device.name,
        "mesh": engine.mesh._asdict(),
    }
