"""`remotetune doctor`."""

import argparse
import dataclasses

from remotetune.cli import placement
from remotetune.cli.printing import AddCommand, add_json_flag, print_json


def add_commands(add: AddCommand) -> None:
    parser = add("doctor", help="check a target, and say how to fix what is missing")
    parser.add_argument("named", nargs="?", metavar="TARGET", help="the same as --target")
    placement.add_flags(parser, for_a_job=False)
    add_json_flag(parser)
    parser.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    from remotetune.execution.client.doctor import Finding, examine

    vars(args).setdefault("target", args.named)
    findings: list[Finding] = []
    for finding in examine(placement.options(args)):
        alike = [each.check for each in findings if each.detail == finding.detail and not each.ok]
        findings.append(finding)
        if not args.json:
            detail = f"see {alike[0]}" if alike else finding.detail.replace("\n", "\n      ")
            print(f"{'ok    ' if finding.ok else 'FAILED'}  {finding.check}: {detail}", flush=True)
    ok = all(finding.ok for finding in findings)
    if args.json:
        print_json({"ok": ok, "checks": [dataclasses.asdict(finding) for finding in findings]})
    return 0 if ok else 1
