"""Server processes, and waiting for them to come up."""

import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# Far more than a start takes on an idle machine, since tests may be using every core.
START_SECONDS = 180


def run(*command):
    """Runs a system tool and returns its output. Its errors go to the terminal."""
    return subprocess.check_output(list(map(str, command)), env={"PATH": SYSTEM_PATH}, text=True)


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen
    log: Path

    @classmethod
    def start(cls, cleanup, log, *command, cwd=None):
        with log.open("a") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                env={"PATH": SYSTEM_PATH},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # Ctrl-C is for the tests, which need the servers while they clean up.
                start_new_session=True,
            )
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        return cls(process, log)

    def wait_until(self, ready):
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                tail = self.log.read_text(errors="replace").splitlines()[-30:]
                raise SystemExit("\n".join([f"A service did not come up. From {self.log}:", *tail]))
            time.sleep(0.05)

    def wait_for_line(self, text):
        self.wait_until(lambda: text in self.log.read_text(errors="replace"))
