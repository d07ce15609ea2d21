"""The flags that the commands for a tuned model share."""

import argparse
import json
from typing import Any

from remotetune.cli import placement
from remotetune.cli.printing import AddCommand

# The sections of the settings that each command takes as flags, such as `--model.quantize`.
SECTIONS = {
    "sample": ("model", "data", "mesh"),
    "chat": ("model", "mesh"),
    "predict": ("model", "mesh"),
    "evaluate": ("model", "data", "dpo", "mesh", "metrics", "metric_tokens"),
    "merge": ("model",),
    "export": ("model",),
}
_DECODING = (
    *("system", "template", "chat_template_kwargs", "stop"),
    *("max_new_tokens", "temperature", "top_p", "top_k", "seed"),
)


def add_command(add: AddCommand, name: str, summary: str) -> argparse.ArgumentParser:
    sections = [section for section in SECTIONS[name] if not section.startswith("metric")]
    flags = ", ".join(f"--{section}.KEY" for section in sections)
    epilog = (
        f"It also takes {flags}, as `tune --help` lists. With --target, --accelerator or another "
        "option of a job it runs as one, and otherwise in this process."
    )
    parser = add(name, help=summary, epilog=epilog)
    parser.add_argument("--model", help="a hub name or a folder; by default the adapter's own")
    parser.add_argument("--adapter", help="a folder, checkpoint, hub name, URL or .tar.gz")
    if "mesh" in sections:
        parser.add_argument("--engine", default="auto", choices=["auto", "jax", "torch"])
        parser.add_argument("--device", default="auto", help="a torch device")
    placement.add_flags(parser, for_a_job=True)
    parser.add_argument("--force", action="store_true", help="start a job that is expected to fail")
    return parser


def add_decoding(parser: argparse.ArgumentParser, *, max_new_tokens: int) -> None:
    parser.add_argument("--system", help="the system prompt; by default the run's, and '' for none")
    parser.add_argument(
        "--chat-template-kwargs",
        "--chat_template_kwargs",
        type=json.loads,
        metavar="JSON",
        help="the template's arguments, over the run's",
    )
    parser.add_argument(
        "--template",
        action=argparse.BooleanOptionalAction,
        help="with none, each prompt is continued as it is; by default as in the run",
    )
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end an answer before this")
    parser.add_argument("--max-new-tokens", "--max_new_tokens", type=int, default=max_new_tokens)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top-p", "--top_p", type=float, default=1.0)
    parser.add_argument("--top-k", "--top_k", type=int)
    parser.add_argument("--seed", type=int, default=0)


def decoding(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _DECODING}


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, and `model` in any case."""
    from remotetune.recipes.config.loading import from_text

    given: dict[str, Any] = {"model": {}} | from_text(args.settings)
    return {name: value or {} for name, value in given.items() if value or name == "model"}


def job_options(args: argparse.Namespace) -> dict[str, Any]:
    """Empty if the command is to run in this process."""
    from remotetune.execution.jobs.options import OptionValues

    named = vars(args).keys() & OptionValues.__annotations__.keys()
    if not (named or args.force or any(name.startswith("mesh") for name, _ in args.settings)):
        return {}
    options = placement.options(args)
    return {name: getattr(options, name) for name in named} | {"force": args.force}
