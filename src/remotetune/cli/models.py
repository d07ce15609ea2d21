"""The commands for a tuned model: `sample`, `predict`, `evaluate`, `merge` and `push`."""

import argparse
import contextlib
import dataclasses
import io
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import remotetune
from remotetune.cli.printing import AddCommand, add_json_flag, print_json, print_table
from remotetune.cli.schema import task_names
from remotetune.display.text import as_text, one_line
from remotetune.errors import ConfigError

T = TypeVar("T")

# The sections of the settings that each command takes as flags, such as `--model.quantize`.
SECTIONS = {
    "sample": ("model",),
    "predict": ("model",),
    "evaluate": ("model", "data", "dpo"),
    "merge": ("model",),
}
_PIPED = "or one a line, on standard input"


def add_commands(add: AddCommand) -> None:
    def command(name: str, summary: str, run: Callable[[argparse.Namespace], None]) -> Any:
        flags = ", ".join(f"--{section}.KEY" for section in SECTIONS[name])
        parser = add(name, help=summary, epilog=f"It also takes {flags}, as `tune --help` lists.")
        parser.add_argument("--model", help="a hub name or a folder; by default the adapter's own")
        parser.add_argument("--adapter", help="a folder, hub name, URL or .tar.gz")
        if name != "merge":
            parser.add_argument("--engine", default="auto", choices=["auto", "jax", "torch"])
            parser.add_argument("--device", default="auto", help="a torch device")
        add_json_flag(parser)
        parser.set_defaults(run=run)
        return parser

    sample = command("sample", "answer prompts", _sample)
    sample.add_argument("texts", nargs="*", metavar="PROMPT", help=_PIPED)
    sample.add_argument("--system", help="the system prompt; by default the run's, and '' for none")
    sample.add_argument(
        "--chat-template-kwargs",
        "--chat_template_kwargs",
        type=json.loads,
        metavar="JSON",
        help="the template's arguments, over the run's",
    )
    sample.add_argument(
        "--returns", default="text", choices=["text", "raw"], help="raw keeps the reasoning too"
    )
    sample.add_argument(
        "--template",
        action=argparse.BooleanOptionalAction,
        help="with none, each prompt is continued as it is; by default as in the run",
    )
    sample.add_argument("--max-new-tokens", "--max_new_tokens", type=int, default=256)
    sample.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    sample.add_argument("--top-p", "--top_p", type=float, default=1.0)
    sample.add_argument("--top-k", "--top_k", type=int)
    sample.add_argument("--seed", type=int, default=0)

    predict = command("predict", "label texts with a classifier", _predict)
    predict.add_argument("texts", nargs="*", metavar="TEXT", help=_PIPED)

    evaluate = command("evaluate", "measure the loss on a data file", _evaluate)
    evaluate.add_argument("--data", help="a JSON, JSON Lines or CSV file or URL")
    evaluate.add_argument("--task", choices=task_names(), help="by default the adapter's")
    evaluate.add_argument(
        "--reference", help="for dpo, another adapter than the run's, or '' for none"
    )

    merge = command("merge", "add an adapter into its model", _merge)
    merge.add_argument("--output", required=True, help="the folder to write")
    merge.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    merge.add_argument("--overwrite", action="store_true", help="replace an earlier model there")

    push = add("push", help="upload an adapter or a model to the Hugging Face Hub")
    push.add_argument("folder", help="a run's output, an adapter or a model")
    push.add_argument("repository", help="as in user/name")
    push.add_argument("--public", action="store_true", help="a new repository is private otherwise")
    add_json_flag(push)
    push.set_defaults(run=_push)


def _sample(args: argparse.Namespace) -> None:
    names = [
        *("system", "template", "chat_template_kwargs", "returns"),
        *("max_new_tokens", "temperature", "top_p", "top_k", "seed"),
    ]
    options = {name: getattr(args, name) for name in names}
    model, texts = _sections(args)["model"], _texts(args)
    answers = _to_stderr(remotetune.recipes.sample, model, texts, **_load_options(args), **options)
    print_json(answers) if args.json else print("\n\n".join(map(as_text, answers)))


def _predict(args: argparse.Namespace) -> None:
    model, texts = _sections(args)["model"], _texts(args)
    predictions = _to_stderr(remotetune.recipes.predict, model, texts, **_load_options(args))
    if args.json:
        print_json([dataclasses.asdict(prediction) for prediction in predictions])
    else:
        for found, text in zip(predictions, texts, strict=True):
            print(one_line(found.label), f"{found.probability:.3f}", one_line(text), sep="\t")


def _evaluate(args: argparse.Namespace) -> None:
    options = {
        **_sections(args),
        **_load_options(args),
        "task": args.task,
        "reference": args.reference,
    }
    metrics = _to_stderr(remotetune.recipes.evaluate, **options)
    if args.json:
        print_json(metrics)
    else:
        print_table([(name, round(value, 4)) for name, value in metrics.items()])


def _merge(args: argparse.Namespace) -> None:
    model = _sections(args)["model"]
    if not (adapter := args.adapter or model.get("adapter")):
        raise ConfigError("There is no adapter to merge.\n  Name one with --adapter.")
    if "dtype" in model:
        raise ConfigError("A merge computes in float32.\n  Name the type to store in --dtype.")
    options = {"dtype": args.dtype, "overwrite": args.overwrite}
    folder = _to_stderr(remotetune.recipes.merge, model, adapter, args.output, **options)
    print_json({"output": folder}) if args.json else print(folder)


def _push(args: argparse.Namespace) -> None:
    url = _to_stderr(remotetune.recipes.push, args.folder, args.repository, private=not args.public)
    print_json({"url": url}) if args.json else print(url)


def _sections(args: argparse.Namespace) -> dict[str, Any]:
    from remotetune.recipes.config.loading import from_text

    given = from_text(args.settings)
    return {name: given.get(name) or {} for name in SECTIONS[args.command]}


def _load_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("adapter", "engine", "device")}


def _texts(args: argparse.Namespace) -> list[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not args.texts:
        sys.stdin.reconfigure(errors="surrogateescape")  # The settings say where it is not UTF-8.
    piped = [] if args.texts or sys.stdin.isatty() else sys.stdin
    if texts := args.texts or [line.rstrip("\r\n") for line in piped if line.strip()]:
        return texts
    raise ConfigError(
        "There is no text.\n  Give it as arguments, or a line each on standard input."
    )


def _to_stderr(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints is not the result.
        return function(*args, **kwargs)
