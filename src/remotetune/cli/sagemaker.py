"""`remotetune sagemaker`."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from remotetune.cli.printing import AddCommand, add_json_flag, print_json


def add_commands(add: AddCommand) -> None:
    parser = add("sagemaker", help="tune as the entry point of a SageMaker training container")
    parser.add_argument("action", nargs="?", choices=["train"], help="SageMaker passes this")
    parser.add_argument(
        "--root",
        type=Path,
        default=os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"),
        help="the folder with input/, model/ and output/ [%(default)s]",
    )
    add_json_flag(parser)
    parser.set_defaults(run=_train)


def _train(args: argparse.Namespace) -> None:
    from remotetune.env_vars import rank_and_world_size
    from remotetune.sagemaker.job import train

    with contextlib.redirect_stdout(sys.stderr):
        metrics = train(args.root).metrics
    if rank_and_world_size()[0]:
        return
    if args.json:
        print_json(metrics)
    else:  # For the regular expressions of a job's metric definitions.
        print("\n".join(f"{name}={value};" for name, value in metrics.items()))
