"""`remotetune accelerators`."""

import argparse
import dataclasses
from typing import Any

from remotetune import accelerators
from remotetune.cli.printing import AddCommand, add_json_flag, print_json, print_table


def add_commands(add: AddCommand) -> None:
    parser = add("accelerators", help="list the accelerators, or describe one")
    parser.add_argument("name", nargs="?", metavar="NAME")
    add_json_flag(parser)
    parser.set_defaults(run=_show)


def _show(args: argparse.Namespace) -> None:
    entries = [accelerators.lookup(args.name)] if args.name else accelerators.catalogue()
    if args.json:
        objects = [dataclasses.asdict(entry) for entry in entries]
        print_json(objects[0] if args.name else objects)
        return
    rows: list[Any] = [("NAME", "CHIPS", "DEVICES", "HOSTS", "GiB PER CHIP", "TOPOLOGY")]
    for entry in entries:
        memory = entry.memory_bytes // accelerators.GIB if entry.memory_bytes else ""
        devices = entry.chips * entry.devices_per_chip
        rows.append((entry.name, entry.chips, devices, entry.hosts, memory, entry.topology or ""))
    print_table(rows)
