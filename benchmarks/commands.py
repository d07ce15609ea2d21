"""The milliseconds that a command takes to print its help, beside TRL's and Kinetic's.

python benchmarks/commands.py [--rounds N]
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tables import print_table, spread

COMMANDS = ("remotetune --help", "remotetune tune --help", "kinetic --help", "trl --help")


def milliseconds(command: str) -> float:
    program, *words = command.split()
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).parent / program, *words], capture_output=True, check=True)
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = [list(map(milliseconds, COMMANDS)) for _ in range(parser.parse_args().rounds)]
    times = list(zip(*rounds, strict=True))
    table = [
        [command, spread(own, 0), f"{statistics.median(own) / statistics.median(times[0]):.1f}"]
        for command, own in zip(COMMANDS, times, strict=True)
    ]
    print_table("Help", ("Command", "Milliseconds", "Of the first's"), table)


if __name__ == "__main__":
    main()
