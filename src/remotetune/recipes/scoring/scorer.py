"""Scores a model's answers to the eval rows with the metrics of a run."""

import copy
import functools
import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from remotetune.errors import ConfigError
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.evaluation import Evaluation
from remotetune.recipes.output.metrics import finite
from remotetune.recipes.scoring.built_in import Scores, text_of
from remotetune.recipes.scoring.functions import NamedFunction, call_all, described
from remotetune.recipes.tasks.base import Completion, Question, Task

_ROWS_TRIED = 2
_SIGNATURE = "(prompts, completions, references, **columns)"


@dataclass(frozen=True)
class Scorer:
    task: Task
    metrics: Sequence[NamedFunction]
    # The warnings that have been given.
    _told: set[str] = field(default_factory=set)

    @cached_property
    def questions(self) -> list[Question]:
        return list(map(self.task.question, self.task.held_out.rows))

    def try_metrics(self) -> None:
        """On the first eval rows, with their own answers as the model's."""
        rows = self.task.held_out.rows[:_ROWS_TRIED]
        if self.metrics and any(not (x.messages or x.starts or x.label) for x in rows):
            raise ConfigError(
                "metrics score answers, and these rows are plain text with no prompt.\n"
                "  Set data.answer_marker to what precedes the answer, or leave metrics out."
            )
        own = [metric for metric in self.metrics if not metric.is_built_in]
        if not own:
            return
        questions = list(map(self.task.question, rows))
        arguments = self._arguments(questions, [one.reference for one in questions])
        for name, result in _called(own, arguments).items():
            if isinstance(result, str):
                raise ConfigError(
                    f"The metric {name} was tried on {questions[0].row.place}, and {result}\n"
                    f"  It can take: {', '.join(arguments)}. Each is a list with an item for each "
                    f"row.\n  Give it the parameters {_SIGNATURE}, and return a number or None "
                    "for each."
                )

    def score(self, engine: Engine, batcher: Microbatcher, found: Evaluation) -> Evaluation:
        """The task's own evaluation, with the metrics added. One that fails has None."""
        totals, errors = dict(found.metrics), {}
        scores = {name: list(map(_finite, values)) for name, values in found.scores.items()}
        if not (self.metrics and self.task.held_out):
            return Evaluation(finite(totals), scores, found.answers)
        completions = self.task.completions(engine, batcher, self.questions, found)
        answered = {number: one for number, one in enumerate(completions) if one}
        arguments = self._arguments([self.questions[n] for n in answered], list(answered.values()))
        results = batcher.process_group.on_main(lambda: _called(self.metrics, arguments))
        for name, result in results.items():
            by_row = {} if isinstance(result, str) else dict(zip(answered, result, strict=True))
            scores[name] = [by_row.get(number) for number in range(len(completions))]
            given = [value for value in by_row.values() if value is not None]
            totals[f"eval_{name}"] = statistics.fmean(given) if given else math.nan
            if not given:
                errors[name] = result if isinstance(result, str) else "gave no row a score."
                self._warn(f"the metric {name} has no value, since it {errors[name]}")
        answers = [text_of(one.value) if one else None for one in completions]
        cut = sum(one.is_cut for one in answered.values())
        return Evaluation(finite(totals), scores, answers, errors, cut)

    def _arguments(
        self, questions: Sequence[Question], completions: Sequence[Completion]
    ) -> dict[str, Any]:
        records = [json.loads(question.row.record or "{}") for question in questions]
        ours = {
            "prompts": [question.value for question in questions],
            "completions": [completion.value for completion in completions],
            "completion_ids": [completion.ids for completion in completions],
            "references": [question.reference.value for question in questions],
        }
        names = (name for name in self._columns if name and name not in ours)
        return ours | {name: [record.get(name) for record in records] for name in names}

    @cached_property
    def _columns(self) -> list[str]:
        """Those that any eval row has."""
        records = (json.loads(row.record or "{}") for row in self.task.held_out.rows)
        return list(dict.fromkeys(name for record in records for name in record))

    def _warn(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            notice(f"Warning: {message}")


def check_names(metrics: Iterable[NamedFunction], task: type[Task]) -> None:
    for name in (metric.name for metric in metrics):
        if f"eval_{name}" in ("eval_loss", "eval_rows", *task.eval_metrics) or name.endswith(
            "_before"
        ):
            raise ConfigError(
                f"A metric is named {name}, and eval_{name} has another meaning in this run.\n"
                "  Rename the function."
            )


def _called(
    metrics: Sequence[NamedFunction], arguments: Mapping[str, Any]
) -> dict[str, Scores | str]:
    """Each one's scores, or else what it did wrong. Each gets a copy, which it may change."""
    calls = [functools.partial(x.function, **copy.deepcopy(x.taken(arguments))) for x in metrics]
    results = zip(metrics, call_all(calls), strict=True)
    return {metric.name: _checked(result, len(arguments["prompts"])) for metric, result in results}


def _checked(result: Any, rows: int) -> Scores | str:
    if isinstance(result, Exception):
        return f"raised {described(result)}"
    if isinstance(result, str | Mapping) or not isinstance(result, Iterable):
        return f"returned one {type(result).__name__}, and not a list."
    try:
        scores = [value if value is None else float(value) for value in result]
    except Exception as error:  # It may be a generator, which runs only now.
        return f"returned something that is no list of numbers: {described(error)}"
    if len(scores) != rows:
        return f"returned {len(scores)} value(s) for {rows} row(s)."
    if wrong := [value for value in scores if value != _finite(value)]:
        return f"returned {wrong[0]}, where None leaves a row out."
    return scores


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
