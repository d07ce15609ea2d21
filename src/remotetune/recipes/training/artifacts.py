"""Writes what a run leaves beside its weights: samples, cards, report, summary and merge."""

import dataclasses
import json
import shutil
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from remotetune.errors import RemoteTuneError
from remotetune.full_disk import retry_if_disk_full
from remotetune.recipes.files import atomic
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models.lora import Adapter
from remotetune.recipes.models.merge import write_merged
from remotetune.recipes.models.notes import Notes
from remotetune.recipes.output import directory
from remotetune.recipes.output.checkpoint import TrainState
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.output.evaluation import Evaluation, ScoredRow, decline
from remotetune.recipes.output.metrics import eval_names
from remotetune.recipes.output.result import ADAPTER, MODEL, Sample, TuningResult
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.reporting import html_report
from remotetune.recipes.scoring.built_in import text_of
from remotetune.recipes.training.loop import Loop
from remotetune.recipes.training.model_card import model_card

T = TypeVar("T")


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
    summary, rows = _summary(run, loop, state), _scored_rows(loop, state)
    if state.evaluations.last.answers:
        lines = (json.dumps(dataclasses.asdict(row), ensure_ascii=False) + "\n" for row in rows)
        (folder.path / directory.ANSWERS).write_text("".join(lines), "utf-8")
    if task.is_classifier and rows:
        summary["confusion"] = _confusion(rows)
    result = TuningResult(folder.path, summary, state.history, answered)
    at_best = (
        dict.fromkeys(eval_names(summary))
        | summary["best_metrics"]
        | {"steps": summary["best_step"]}
    )
    for path, figures in {result.best: summary | at_best, result.adapter: summary}.items():
        (path / "README.md").write_text(model_card(run, notes, engine.dtype, figures), "utf-8")
    compared = rows if state.evaluations.first.scores else None
    groups = () if _is_private(loop) else task.groups
    page = html_report.as_page(result, folder.read(directory.CONFIG), compared, groups)
    result.report.write_text(page, "utf-8")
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
            write_merged(tuned, Adapter.load(adapter.name), run.config.merge_dtype, partial)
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


def _scored_rows(loop: Loop, state: TrainState) -> list[ScoredRow]:
    """Without answers, only those whose loss has risen, which is what the report shows."""
    first, last, rows = state.evaluations.first, state.evaluations.last, loop.task.held_out.rows

    def at(values: Sequence[T], number: int) -> T | None:
        return values[number] if len(values) == len(rows) else None

    def scores(found: Evaluation, number: int) -> dict[str, float | None]:
        return {name: at(values, number) for name, values in found.scores.items()}

    scored = []
    for number, row in enumerate(rows if last.scores else ()):
        before, after = scores(first, number), scores(last, number)
        if last.answers or decline(before, after):
            question = loop.task.question(row)
            answers = at(first.answers, number), at(last.answers, number)
            prompt, expected = question.prompt.shown, text_of(question.reference.value)
            if _is_private(loop):
                prompt, expected = "", row.label or ""
                answers = answers if loop.task.is_classifier else (None, None)
            scored.append(ScoredRow(row.place, prompt, expected, *answers, before, after))
    return scored


def _is_private(loop: Loop) -> bool:
    """`samples=[]` is how users keep their rows out of an output."""
    return loop.config.samples == () and not loop.config.metrics


def _confusion(rows: Sequence[ScoredRow]) -> dict[str, dict[str, int]]:
    """For each label that rows have, how many of those got each label."""
    counts: dict[str, dict[str, int]] = {}
    for (own, found), count in sorted(
        Counter((str(x.expected), str(x.after)) for x in rows).items()
    ):
        counts.setdefault(own, {})[found] = count
    return counts


def _judged(run: RunSpec, loop: Loop, state: TrainState) -> dict[str, Any]:
    own = (f"eval_{metric.name}" for metric in run.inputs.code.metrics)
    judged: dict[str, Any] = {}
    for name in ("eval_loss", *loop.task.eval_metrics, *own):
        judged |= {
            f"{name}_before": state.scores_before.get(name),
            name: state.history[-1].get(name),
        }
    kept = state.evaluations
    best = state.history[kept.best_step - 1] if kept.best_step else {}
    return judged | {
        "best_by": run.best_by,
        "best_step": kept.best_step,
        "best_metrics": {name: value for name, value in best.items() if name.startswith("eval_")},
        "stopped_early": state.step < loop.schedule.steps,
        "metric_errors": kept.errors,
        "cut_answers": kept.last.cut_answers,
    }


def _summary(run: RunSpec, loop: Loop, state: TrainState) -> dict[str, Any]:
    engine, task = loop.engine, loop.task
    memory = engine.memory()
    rewards = [line["reward"] for line in state.history if line.get("reward") is not None]
    return {
        "steps": state.step,
        "skipped_steps": state.step - len(state.losses),
        "train_loss": statistics.fmean(state.losses),
        **({"train_reward": statistics.fmean(rewards)} if rewards else {}),
        **_judged(run, loop, state),
        "tokens_per_second": state.tokens_per_second,
        "memory_before_bytes": state.memory_before_bytes,
        "memory_after_bytes": memory.used_bytes,
        "peak_memory_bytes": memory.peak_bytes,
        "weight_bytes": engine.weight_bytes(),
        "weight_bytes_per_device": engine.device_weight_bytes(),
        "trainable_parameters": engine.trainable_parameters(),
        **task.row_counts(run.inputs.skipped_rows),
        "weights": loop.evaluator.weights.name,
        "engine": run.engine,
        "device": engine.device.name,
        "mesh": engine.mesh._asdict(),
    }
