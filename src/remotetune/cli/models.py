"""The commands for a tuned model: `sample`, `predict`, `evaluate`, `merge`, `export` and `push`."""

import argparse
import contextlib
import dataclasses
import io
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import remotetune
from remotetune.cli import model_flags
from remotetune.cli.printing import AddCommand, add_json_flag, print_json, print_table
from remotetune.cli.schema import task_names
from remotetune.display.text import as_text, one_line
from remotetune.errors import ConfigError

T = TypeVar("T")

_PIPED = "or one a line, on standard input"
_DATA = "a file, folder, pattern, URL or Hub dataset"


def add_commands(add: AddCommand) -> None:
    def command(name: str, summary: str, run: Callable[[argparse.Namespace], None]) -> Any:
        add_json_flag(parser := model_flags.add_command(add, name, summary))
        parser.set_defaults(run=run)
        return parser

    sample = command("sample", "answer prompts", _sample)
    sample.add_argument("texts", nargs="*", metavar="PROMPT", help=_PIPED)
    sample.add_argument("--data", help=f"in place of prompts, {_DATA}")
    sample.add_argument("--output", metavar="FILE", help="a .jsonl, .json, .csv or .tsv to write")
    sample.add_argument("--overwrite", action="store_true", help="replace that file")
    sample.add_argument("--tools", type=_json_file, metavar="FILE", help="a JSON list of schemas")
    sample.add_argument(
        "--returns",
        default="text",
        choices=["text", "raw", "message"],
        help="raw keeps the reasoning too, and message has it and any tool calls apart",
    )
    sample.add_argument("-n", "--n", type=int, default=1, help="answers to each prompt")
    model_flags.add_decoding(sample, max_new_tokens=256)

    predict = command("predict", "label texts with a classifier", _predict)
    predict.add_argument("texts", nargs="*", metavar="TEXT", help=_PIPED)

    evaluate = command("evaluate", "measure the loss and other metrics on a data file", _evaluate)
    evaluate.add_argument("--data", help=_DATA)
    evaluate.add_argument("--metrics", metavar="NAMES", help="built-in names, or file.py:name")
    evaluate.add_argument("--metric-tokens", metavar="N", help="the longest answer that they score")
    evaluate.add_argument("--task", choices=task_names(), help="by default the adapter's")
    evaluate.add_argument(
        "--reference", help="for dpo and kto, another adapter than the run's, or '' for none"
    )

    merge = command("merge", "add an adapter into its model", _merge)
    merge.add_argument("--output", required=True, help="the folder to write")
    merge.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    merge.add_argument("--overwrite", action="store_true", help="replace an earlier model there")

    export = command("export", "write a GGUF file, or a folder for Ollama", _export)
    export.add_argument("--output", required=True, help="the file to write, or Ollama's folder")
    export.add_argument("--format", default="gguf", choices=["gguf", "gguf-lora", "ollama"])
    export.add_argument(
        "--dtype", default="q8_0", help="f32, f16, bf16, q8_0, or one of llama-quantize's types"
    )
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export there")

    push = add("push", help="upload an adapter or a model to the Hugging Face Hub")
    push.add_argument("folder", help="a run's output, an adapter or a model")
    push.add_argument("repository", help="as in user/name")
    push.add_argument("--public", action="store_true", help="a new repository is private otherwise")
    add_json_flag(push)
    push.set_defaults(run=_push)


def _sample(args: argparse.Namespace) -> None:
    names = ("output", "overwrite", "tools", "returns", "n")
    options = {name: getattr(args, name) for name in names} | model_flags.decoding(args)
    has_data = "data" in model_flags.settings(args)
    answers = _run(args, prompts=args.texts or None if has_data else _texts(args), **options)
    if args.output:
        _print_path(args, Path(args.output))
    elif args.json or args.returns == "message":
        print_json(answers)
    else:
        print("\n\n".join(map(as_text, answers)))


def _predict(args: argparse.Namespace) -> None:
    predictions = _run(args, texts=(texts := _texts(args)))
    if args.json:
        print_json([dataclasses.asdict(prediction) for prediction in predictions])
    else:
        for found, text in zip(predictions, texts, strict=True):
            print(one_line(found.label), f"{found.probability:.3f}", one_line(text), sep="\t")


def _evaluate(args: argparse.Namespace) -> None:
    metrics = _run(args, data={}, task=args.task, reference=args.reference)
    if args.json:
        print_json(metrics)
    else:
        print_table(
            [(name, "no value" if x is None else round(x, 4)) for name, x in metrics.items()]
        )


def _merge(args: argparse.Namespace) -> None:
    if not (adapter := args.adapter or model_flags.settings(args)["model"].get("adapter")):
        raise ConfigError("There is no adapter to merge.\n  Name one with --adapter.")
    _convert(args, adapter=adapter)


def _export(args: argparse.Namespace) -> None:
    if not (args.adapter or model_flags.settings(args)["model"].keys() & {"name", "adapter"}):
        raise ConfigError("There is nothing to export.\n  Name it with --adapter or --model.")
    _convert(args, format=args.format)


def _convert(args: argparse.Namespace, **options: Any) -> None:
    if "dtype" in model_flags.settings(args)["model"]:
        raise ConfigError("A merge computes in float32.\n  Name the type to store in --dtype.")
    options |= {"output": args.output, "dtype": args.dtype, "overwrite": args.overwrite}
    _print_path(args, _run(args, **options))


def _push(args: argparse.Namespace) -> None:
    url = _to_stderr(remotetune.recipes.push, args.folder, args.repository, private=not args.public)
    print_json({"url": url}) if args.json else print(url)


def _run(args: argparse.Namespace, **arguments: Any) -> Any:
    """The function that has the command's name: as a job, or else the recipe."""
    options = model_flags.job_options(args)
    function = getattr(remotetune if options else remotetune.recipes, args.command)
    loading = {name: x for name, x in vars(args).items() if name in ("adapter", "engine", "device")}
    return _to_stderr(function, **loading | arguments | model_flags.settings(args) | options)


def _print_path(args: argparse.Namespace, path: Path) -> None:
    print_json({"output": path}) if args.json else print(path)


def _json_file(name: str) -> object:
    try:
        return json.loads(Path(name).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {name} as JSON: {error}") from None


def _texts(args: argparse.Namespace) -> list[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not args.texts:
        sys.stdin.reconfigure(errors="surrogateescape")  # The settings say where it is not UTF-8.
    piped = [] if args.texts or sys.stdin.isatty() else sys.stdin
    if texts := args.texts or [line.strip("\N{BOM}\r\n") for line in piped if line.strip()]:
        return texts
    raise ConfigError(
        "There is no text.\n  Give it as arguments, or a line each on standard input."
    )


def _to_stderr(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints is not the result.
        return function(*args, **kwargs)
