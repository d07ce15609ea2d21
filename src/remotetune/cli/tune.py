"""`remotetune tune`."""

import argparse
import contextlib
import dataclasses
import sys
from typing import Any

import remotetune
from remotetune.cli import printing, schema
from remotetune.cli.printing import AddCommand, add_json_flag, print_json, print_table
from remotetune.cli.settings import add_config_argument
from remotetune.display.text import as_text


def add_commands(add: AddCommand) -> None:
    parser = add(
        "tune",
        help="tune a model; with no arguments, the built-in example",
        usage=(
            "%(prog)s [CONFIG] [--model NAME] [--data FILE] [--SETTING VALUE ...] [--detach] "
            "[--json]"
        ),
        add_help=False,
    )
    add_config_argument(parser)
    parser.add_argument("-h", "--help", action=_Help, nargs=0, help="show this, with every setting")
    parser.add_argument("--detach", action="store_true", help="start the job and print its id")
    add_json_flag(parser)
    parser.set_defaults(run=_tune)


def _tune(args: argparse.Namespace) -> None:
    from remotetune.recipes.config.loading import from_text

    settings = from_text(args.settings)
    if args.detach:
        job = remotetune.run_tuning.submit(args.config, **settings)
        printing.print_detached(job.id, as_json=args.json)
        return
    with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints is not the result.
        result = remotetune.run_tuning(args.config, **settings)
    if args.json:
        paths = {"adapter": result.adapter, "best": result.best, "report": result.report}
        print_json(dataclasses.asdict(result) | paths)
    else:
        _print_result(result)


def _print_result(result: "remotetune.TuningResult") -> None:
    from remotetune.recipes.output.directory import MERGED
    from remotetune.recipes.output.metrics import outcome
    from remotetune.recipes.output.result import places
    from remotetune.recipes.output.verdict import verdict

    for sample in result.samples:
        print()
        texts = dataclasses.asdict(sample).items()
        print_table([(name.capitalize(), text) for name, text in texts if text is not None])
    rows: list[tuple[str, object]] = [*outcome(result.metrics), *places(result)]
    if (merged := result.output / MERGED).is_dir():
        rows.append(("Merged", merged))
    print()
    print_table(rows)
    for line in verdict(result.metrics, result.history):
        print(f"\n{as_text(line)}")


class _Help(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"{parser.format_help()}\nsettings:")
        print_table([(f"  {flag.name}", flag.help) for flag in schema.flags()])
        parser.exit()
