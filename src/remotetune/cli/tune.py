"""`remotetune tune`."""

import argparse
import contextlib
import dataclasses
import sys
from typing import Any, Literal, get_args, get_origin

import remotetune
from remotetune.cli.printing import (
    AddCommand,
    add_json_flag,
    one_line,
    print_detached,
    print_json,
    print_table,
)
from remotetune.cli.settings import add_config_argument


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


def _tune(arguments: argparse.Namespace) -> None:
    from remotetune.recipes.settings import from_text

    settings = from_text(arguments.settings)
    if arguments.detach:
        job = remotetune.run_tuning.submit(arguments.config, **settings)
        print_detached(job.id, as_json=arguments.json)
        return
    with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints is not the result.
        result = remotetune.run_tuning(arguments.config, **settings)
    if arguments.json:
        print_json({**dataclasses.asdict(result), "adapter": result.adapter})
    else:
        _print_result(result)


def _print_result(result: "remotetune.TuningResult") -> None:
    from remotetune.recipes.notices import size
    from remotetune.recipes.training.output import MERGED

    for sample in result.samples:
        print()
        texts = {
            name: text for name, text in dataclasses.asdict(sample).items() if text is not None
        }
        print_table([(name.capitalize(), one_line(text)) for name, text in texts.items()])
    metrics = result.metrics
    taken = metrics["steps"] - metrics["skipped_steps"]
    rows: list[tuple[str, object]] = [
        ("Train loss", f"{metrics['train_loss']:.4f}, the mean of {taken:,} steps")
    ]
    if None not in (metrics["eval_loss_before"], metrics["eval_loss"]):
        rows.append(
            (
                "Eval loss",
                f"{metrics['eval_loss_before']:.4f} before, {metrics['eval_loss']:.4f} after",
            )
        )
    if metrics.get("eval_accuracy") is not None:
        rows.append(("Eval accuracy", f"{metrics['eval_accuracy']:.1%}"))
    rows += [
        (
            "Speed",
            f"{metrics['tokens_per_second']:,.0f} tokens/s with {metrics['engine']} on "
            f"{metrics['device']}",
        ),
        ("Peak memory", size(metrics["peak_memory_bytes"])),
        (result.adapter.name.capitalize(), result.adapter),
    ]
    if (merged := result.output / MERGED).is_dir():
        rows.append(("Merged", merged))
    print()
    print_table(rows)


class _Help(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from remotetune.recipes.config import setting_fields

        print(f"{parser.format_help()}\nsettings:")
        rows = []
        for name, field in setting_fields().items():
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            default = (
                field.default[0]
                if isinstance(field.default, tuple) and field.default
                else field.default
            )
            notes = [field.description, *(["|".join(choices)] if len(choices) > 1 else [])]
            suffix = "" if default in (None, (), {}) else f" [{default}]"
            rows.append((f"  --{name}", "; ".join(map(str, notes)) + suffix))
        print_table(rows)
        parser.exit()
