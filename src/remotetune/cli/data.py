"""`remotetune data`."""

import argparse
import json
import os
import sys
from typing import TYPE_CHECKING, Any

from remotetune.cli.printing import AddCommand, print_table
from remotetune.cli.schema import task_names
from remotetune.display.text import as_text, one_line
from remotetune.errors import ConfigError

if TYPE_CHECKING:
    from remotetune.recipes.api.data_preview import Preview

SECTIONS = ("data", "model", *task_names(with_section=True), "task", "seed")

_ROWS_SHOWN = 3
_CELL_SHOWN = 300


def add_commands(add: AddCommand) -> None:
    parser = add(
        "data",
        help="show how rows are read, and with --model which tokens are learned",
        epilog="It also takes --seed, and the data, model and dpo settings of `tune --help`.",
    )
    parser.add_argument(
        "path", nargs="?", metavar="PATH", help="a file, folder, pattern, URL or hub dataset"
    )
    # These two are only for the help, since the settings are taken out before parsing.
    parser.add_argument("--model", help="a hub name or a folder, for its tokenizer")
    parser.add_argument(
        "--task", help="sft, dpo, classify, grpo or kto; by default what the columns suit"
    )
    parser.add_argument("--rows", type=int, metavar="N", help="how many to show [3; all as JSON]")
    parser.add_argument("--color", default="auto", choices=["auto", "always", "never"])
    parser.add_argument("--json", action="store_true", help="print each row as a line of JSON")
    parser.set_defaults(run=_data)


def _data(args: argparse.Namespace) -> None:
    from remotetune.recipes.api.data_preview import Preview
    from remotetune.recipes.config.loading import from_text
    from remotetune.recipes.messages.library_logs import quietly

    if (args.rows or 0) < 0:
        raise ConfigError(f"--rows must be 0 or more, not {args.rows}.")
    settings = from_text(args.settings)
    if args.path is not None:
        settings["data"] = {**settings.get("data", {}), "path": args.path}
    elif not settings.get("data", {}).keys() & {"path", "mix"}:
        raise ConfigError("There is no data to show.\n  Give a PATH, or --data.mix.")
    preview = quietly(Preview.of)(settings)
    if args.json:
        _print_lines(preview, args.rows)
        return
    has_color = (sys.stdout.isatty() and not os.getenv("NO_COLOR")) or os.getenv("FORCE_COLOR")
    in_color = {"auto": bool(has_color), "always": True, "never": False}[args.color]
    _show_rows(preview, _ROWS_SHOWN if args.rows is None else args.rows, in_color)
    print_table(_summary(preview))


def _print_lines(preview: "Preview", count: int | None) -> None:
    from remotetune.recipes.data.statistics import canonical

    examples = preview.examples
    for index, row in enumerate((examples.rows if examples else preview.rows)[:count]):
        line = canonical(row)
        if examples:
            sequences = examples[index].sequences
            line["tokens"] = [one.ids.tolist() for one in sequences]
            spans = (span for one in sequences for span in preview.spans(one))
            line["learned"] = [text for text, is_learned in spans if is_learned]
        print(json.dumps(line))


def _show_rows(preview: "Preview", count: int, in_color: bool) -> None:
    from remotetune.recipes.data.statistics import canonical

    examples = preview.examples
    opening, closing = ("\x1b[1;32m", "\x1b[0m") if in_color else ("[[", "]]")
    if examples and count:
        print(f"What is learned is {opening}like this{closing}.\n")
    for index, row in enumerate((examples.rows if examples else preview.rows)[:count]):
        print(one_line(row.place))
        if not examples:
            print_table([(f"  {name}", _cell(value)) for name, value in _cells(canonical(row))])
        for sequence in examples[index].sequences if examples else ():
            spans = ((as_text(text), learned) for text, learned in preview.spans(sequence))
            print("".join(opening + text + closing if learned else text for text, learned in spans))
        print()


def _cells(row: dict[str, Any]) -> list[tuple[str, object]]:
    cells: list[tuple[str, object]] = []
    for name, value in row.items():
        if name in ("messages", "prompt", "chosen", "rejected") and isinstance(value, list):
            is_side = name in ("chosen", "rejected")
            cells += [
                (name if is_side else turn["role"], turn["content"] or turn.get("tool_calls"))
                for turn in value
            ]
        else:
            cells.append((name, value))
    return cells


def _cell(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:_CELL_SHOWN] + "..." * (len(text) > _CELL_SHOWN)


def _summary(preview: "Preview") -> list[tuple[str, str]]:
    from remotetune.recipes.data.statistics import Statistics

    rows, facts, held_out = preview.rows, preview.rows.facts, preview.eval_rows
    stats = Statistics.of(rows)
    columns = (c if c == role else f"{c} as {role}" for role, c in facts.columns.items())
    summary = [
        ("Rows", f"{len(rows):,} for {preview.config.task}, {facts.skipped:,} skipped"),
        ("Columns", ", ".join(columns)),
        *[("Not used", ", ".join(facts.unused_columns))] * bool(facts.unused_columns),
        ("Characters", _distribution(stats.characters)),
    ]
    if examples := preview.examples:
        summary.append(("Tokens", _distribution(examples.lengths)))
        summary.append(("Learned", _distribution(examples.labels)))
    repeats = stats.duplicates()
    first = " ({} repeats {})".format(*(rows[n].place for n in repeats[0])) if len(repeats) else ""
    summary.append(("Duplicates", f"{len(repeats):,}{first}"))
    if held_out:
        seen = Statistics.of(held_out).asked_in(stats.of_rows(preview.train_rows.numbers))
        first = f" (the first is {held_out[seen[0]].place})" if len(seen) else ""
        share = f"{len(seen):,} of {len(held_out):,} eval rows"
        summary.append(("Overlap", f"{share} have the prompt of a training row{first}"))
    return summary


def _distribution(counts: Any) -> str:
    import numpy as np

    least, median, high, most = np.percentile(counts, [0, 50, 95, 100], method="nearest")
    return f"{least:,} to {most:,} a row; median {median:,}, 95% within {high:,}"
