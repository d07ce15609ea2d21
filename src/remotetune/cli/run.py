"""`remotetune run`."""

import argparse
import contextlib
import sys

from remotetune.cli import placement
from remotetune.cli.printing import AddCommand, add_json_flag, print_detached, print_json


def add_commands(add: AddCommand) -> None:
    parser = add(
        "run",
        help="run an unchanged Python script on a target",
        description="Options go before SCRIPT. All that follows it is the script's own.",
        allow_abbrev=False,
    )
    placement.add_flags(parser, for_a_job=True)
    parser.add_argument("--detach", action="store_true", help="start the job and print its id")
    add_json_flag(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    parser.set_defaults(run=_run, refuse=parser.error)


def _run(arguments: argparse.Namespace) -> None:
    from remotetune.execution import script, waiting

    words = arguments.words[arguments.words[:1] == ["--"] :]
    if not words:
        arguments.refuse("the script is missing")
    job = script.submit(words[0], words[1:], placement.options(arguments))
    if arguments.detach:
        print_detached(job.id, as_json=arguments.json)
        return
    output = None
    try:
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            waiting.wait(job)
    finally:  # What a failed script wrote is worth having too.
        if not isinstance(sys.exception(), KeyboardInterrupt) and job._has_output():
            output = job.download()
            print(f"remotetune: the files that it wrote are in {output}.", file=sys.stderr)
    if arguments.json:
        print_json({"id": job.id, "status": job.status(), "output": output})
