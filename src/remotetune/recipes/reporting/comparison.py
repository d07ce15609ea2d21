"""`compare`: runs side by side."""

import itertools
import os
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from markupsafe import Markup

from remotetune.display import charts, html, plots, text
from remotetune.display.scales import Curves
from remotetune.errors import ConfigError, OutputError
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.output.metrics import Metrics, curves, eval_names, formatted, title_of
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.reporting.load_runs import StoredRun, format_value, read_runs

Named = TuningResult | str | os.PathLike[str]

_FORMATS: dict[str, Callable[[Any], str]] = {
    "steps": "{:,}".format,
    "train_loss": "{:.4f}".format,
    "best_step": "{:,}".format,
    "tokens_per_second": "{:,.0f}".format,
    "peak_memory_bytes": text.size,
}
# Files that have one name in two runs may still differ.
_CONTENTS = {
    "data.path": "data.path",
    "data.eval": "data.eval",
    "model.adapter": "model.adapter",
    "model.name": "model.files",
    "model.chat_template": "model.chat_template",
}
_TITLE = "Runs compared"


@dataclass(frozen=True)
class ComparedRun:
    """One run of a `Comparison`.

    Attributes:
        name: A short name, from the end of its path.
        output: Its folder or bucket URL.
        settings: Its values of the settings in which the runs differ.
        metrics: As in `TuningResult`. Empty until the run has finished.
        history: As in `TuningResult`.
        eval_set: Runs with the same number, from 1, were evaluated on the same rows.
    """

    name: str
    output: str
    settings: dict[str, Any]
    metrics: dict[str, Any]
    history: list[Metrics] = field(repr=False)
    eval_set: int | None = None


@dataclass(frozen=True)
class Comparison:
    """Runs side by side, from `compare()`. It prints as a table and curves, also in a notebook."""

    __module__ = "remotetune"

    runs: list[ComparedRun]

    def __str__(self) -> str:
        keys = itertools.cycle(string.ascii_uppercase + string.ascii_lowercase)
        names = [f"{key} {run.name}" for key, run in zip(keys, self.runs, strict=False)]
        drawn = (plots.plot(title, self._curves(title, names)) for title in self._titles)
        header, rows = self._table(names)
        table = "\n".join([text.table([header, *rows]), *self._eval_sets(names)])
        return "\n\n".join(filter(None, [table, *drawn]))

    def _repr_html_(self) -> str:
        return html.fragment(*self._parts())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the comparison as one self-contained HTML page, and return its path.

        Raises:
            OutputError: The file exists and is not an earlier comparison, or cannot be written.
        """
        path = Path(os.path.expanduser(path))
        try:
            if path.exists() and f"<title>{_TITLE}</title>".encode() not in path.read_bytes():
                raise OutputError(f"{path} exists, and is no comparison.\n  Choose another name.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(html.page(_TITLE, *self._parts()), "utf-8")
        except OSError as error:
            why = error.strerror
            raise OutputError(f"Cannot write {path}: {why}.\n  Choose another name.") from None
        return path

    @property
    def _titles(self) -> list[str]:
        lines = [line for run in self.runs for line in (run.metrics, *run.history)]
        rewards = ["Reward"] * any("reward" in line for line in lines)
        return ["Loss", *rewards, *map(title_of, eval_names(*lines))]

    def _parts(self) -> list[Markup]:
        names = [run.name for run in self.runs]
        header, rows = self._table(names)
        titles = (*self._titles, "Learning rate")
        drawn = (charts.chart(title, self._curves(title, names)) for title in titles)
        sets = (html.element("p", line) for line in self._eval_sets(names))
        return [html.table(rows, header), *sets, charts.row(*drawn)]

    def _eval_sets(self, names: Sequence[str]) -> list[str]:
        sets: dict[int, list[str]] = {}
        for name, run in zip(names, self.runs, strict=True):
            if run.eval_set:
                sets.setdefault(run.eval_set, []).append(name)
        if len(sets) < 2:
            return []
        return [
            "The runs were evaluated on different rows. Eval figures compare only within a set:",
            *(f"  Set {number}: {', '.join(runs)}" for number, runs in sets.items()),
        ]

    def _table(self, names: Sequence[str]) -> tuple[list[str], list[list[str]]]:
        known = {k for run in self.runs for k, value in run.metrics.items() if value is not None}
        if all(
            run.metrics.get("best_step") in (None, run.metrics.get("steps")) for run in self.runs
        ):
            known.discard("best_step")
        steps, loss, *others = _FORMATS
        evaluated = eval_names(*(run.metrics for run in self.runs))
        keys = (steps, loss, "eval_loss_before", *evaluated, *others)
        shown = [key for key in keys if key in known] or ["steps"]
        rows = [
            [name, *map(format_value, run.settings.values()), *(_metric(run, key) for key in shown)]
            for name, run in zip(names, self.runs, strict=True)
        ]
        return ["run", *self.runs[0].settings, *(key.removesuffix("_bytes") for key in shown)], rows

    def _curves(self, title: str, names: Sequence[str]) -> Curves:
        each = (curves(run.history, run.metrics).get(title, {}) for run in self.runs)
        return dict(zip(names, each, strict=True))


def compare(*runs: Named | Iterable[Named | Exception]) -> Comparison:
    """The settings in which runs differ, with their metrics and curves.

    A run is a `TuningResult`, or its output folder or bucket URL. A sweep's folder, or the list
    that `run_tuning.map` gives, means all of its runs.
    """
    found = {run.location: run for location in _locations(runs) for run in read_runs(location)}
    if not found:
        raise ConfigError("There are no runs to compare.\n  Name their output folders.")
    stored = list(found.values())
    settings = _differences(stored)
    distinct = dict.fromkeys(filter(None, (run.eval_rows for run in stored)))
    sets: dict[str | None, int] = {rows: number for number, rows in enumerate(distinct, 1)}
    return Comparison(
        [
            ComparedRun(name, run.location, own, run.summary, run.history, sets.get(run.eval_rows))
            for name, run, own in zip(text.shortest_ends(found), stored, settings, strict=True)
        ]
    )


def _locations(runs: Iterable[object]) -> Iterator[str]:
    for run in runs:
        if isinstance(run, TuningResult):
            yield str(run.output)
        elif isinstance(run, str | os.PathLike):
            yield os.fspath(run)
        elif isinstance(run, Exception):
            notice(f"A run that failed with {type(run).__name__} is left out.")
        elif isinstance(run, Iterable) and not isinstance(run, bytes):
            yield from _locations(run)
        else:
            raise ConfigError(
                f"A {type(run).__name__} is not a run.\n"
                "  Pass a TuningResult or an output folder. A job's result() is one."
            )


def _differences(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    def differ(values: Iterable[object]) -> bool:
        return any(one != other for one, other in itertools.pairwise(values))

    found: list[dict[str, Any]] = [{} for _ in runs]
    for name in runs[0].settings:
        values = [run.settings[name] for run in runs]
        if not differ(values) and name in _CONTENTS:
            values = [run.identity.get(_CONTENTS[name]) for run in runs]
        if differ(values) and name not in ("output", "verbose"):
            for own, value in zip(found, values, strict=True):
                own[name] = value
    return found


def _metric(run: ComparedRun, key: str) -> str:
    if key == "steps" and not run.metrics:
        return f"{len(run.history):,}, unfinished"
    if (value := run.metrics.get(key)) is None:
        return ""
    return _FORMATS[key](value) if key in _FORMATS else formatted(key, value)
