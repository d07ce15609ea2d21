"""The command line: parse, call, print. Each command imports only what it needs."""

import argparse
import atexit
import errno
import gc
import io
import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

import remotetune
from remotetune.cli import (
    accelerators,
    chat,
    compare,
    completion,
    data,
    doctor,
    jobs,
    model_flags,
    models,
    plan,
    prune,
    run,
    sagemaker,
    schema,
    tune,
)
from remotetune.cli.printing import drop_output
from remotetune.cli.settings import take_settings
from remotetune.display.text import as_text
from remotetune.errors import FULL_DISK, InputError, RemoteTuneError

# The commands that take settings as flags, and which ones. None means all.
_SECTIONS = {"tune": None, "plan": None, "data": data.SECTIONS, **model_flags.SECTIONS}
# The commands whose libraries write logs of their own.
_WITH_VERBOSE = (*_SECTIONS, "push", "sagemaker")
_MODULES = (
    *(tune, plan, data, compare, chat, models),
    *(run, jobs, prune, doctor, accelerators, sagemaker),
)
_BAD_PATHS = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTDIR)


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, 1 for a failed run, 2 for bad input, or 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(
        prog="remotetune", description="Fine-tune language models with one call."
    )
    parser.add_argument("--version", action="version", version=remotetune.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for module in (*_MODULES, schema, completion):
        module.add_commands(commands.add_parser)
    for name in _WITH_VERBOSE:
        commands.choices[name].add_argument(
            "--verbose", action="store_true", help="show the libraries' own logs and warnings"
        )
    if completion.ENV_VAR in os.environ:
        completion.answer(parser, commands.choices, _SECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model writes more than a locale can show.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_: as_text(f"Warning: {message}\n")
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        command = words[0] if words else ""
        if argv is None and command in ("plan", "data"):
            # Searching the imported modules for cycles, now and at exit, takes a fifth of the time.
            gc.set_threshold(200_000)
            atexit.register(gc.freeze)
        if command in _SECTIONS and {"-h", "--help"} & set(itertools.takewhile("--".__ne__, words)):
            parser.parse_args([command, "--help"])  # Before the settings' slow imports.
        settings = take_settings(words, _SECTIONS[command]) if command in _SECTIONS else []
        args = parser.parse_args(words, argparse.Namespace(settings=settings))
        if getattr(args, "verbose", False):
            from remotetune.env_vars import VERBOSE

            os.environ[VERBOSE] = "true"
        status = int(args.run(args) or 0)
        print(end="", flush=True)  # At exit, a failure to write could no longer be explained.
        return status
    except RemoteTuneError as error:
        print(as_text(f"{type(error).__name__}: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _finish_output()
    except Exception as error:
        # A job's error has a note, and its traceback leads into the user's own code.
        is_ours = isinstance(error, OSError) and not hasattr(error, "__notes__")
        code = getattr(error, "errno", None) if is_ours else None
        if code in _BAD_PATHS:
            print(as_text(f"{error}\n  Check the path."), file=sys.stderr)
            return 2
        if code in FULL_DISK:
            _finish_output()
            print(as_text(f"{error}\n  Free some space, or write elsewhere."), file=sys.stderr)
        else:
            traceback.print_exc()
        return 1
    return 0


def _finish_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        drop_output()
