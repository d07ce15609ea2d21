"""`remotetune run`."""

import argparse
import contextlib
import sys
import traceback

import remotetune
from remotetune.cli import placement, printing
from remotetune.cli.printing import AddCommand, add_json_flag, print_json
from remotetune.errors import RemoteTuneError, UnreachableError


def add_commands(add: AddCommand) -> None:
    parser = add(
        "run",
        help="run an unchanged Python script on a target",
        description="Options go before SCRIPT. All that follows it is the script's own.",
        allow_abbrev=False,
    )
    placement.add_flags(parser, for_a_job=True)
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder of the project to send although it is large or ignored",
    )
    parser.add_argument("--detach", action="store_true", help="start the job and print its id")
    add_json_flag(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    parser.set_defaults(run=_run, usage_error=parser.error)


def _run(args: argparse.Namespace) -> int:
    from remotetune.execution.client import follow, script

    words = args.words[args.words[:1] == ["--"] :]
    if not words:
        args.usage_error("the script is missing")
    job = script.submit(words[0], words[1:], placement.options(args), args.data)
    _say(f"job {job.id} runs on {job.target}.")
    if args.detach:
        printing.print_detached(job.id, as_json=args.json)
        return 0
    try:
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
            follow.wait(job)
    except RemoteTuneError:
        raise
    except Exception as error:
        if job.status() == "cancelled":  # By us, since its output could not be shown.
            printing.drop_output()
            _say(f"standard output cannot be written: {error}")
        else:
            _print_own_frames(error)
        return 1
    finally:
        with contextlib.suppress(UnreachableError) if sys.exception() else contextlib.nullcontext():
            _fetch_output(job, as_json=args.json)
    return 0


def _fetch_output(job: "remotetune.Job[None]", *, as_json: bool) -> None:
    """What a failed or interrupted script wrote is worth having too."""
    status, output = job.status(), None
    if status == "cancelled":
        _say(f"job {job.id} is cancelled.")
    if job._output_names():
        output = job.download()
        _say(f"the files that it wrote are in {output}.")
    if as_json:
        print_json({"id": job.id, "status": status, "output": output})


def _print_own_frames(error: Exception) -> None:
    """As Python would have, had it run the script itself."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_name != "run_script":
        frames = frames.tb_next
    while frames and frames.tb_frame.f_code.co_name != "<module>":
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames or error.__traceback__)


def _say(message: str) -> None:
    print(f"remotetune: {message}", file=sys.stderr)
