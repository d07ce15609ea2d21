import subprocess

import psutil

from tests import programs


def test_a_process_is_not_taken_for_an_earlier_one_with_its_id():
    with subprocess.Popen(["sleep", "20"]) as sleeper:
        [earlier] = [each for each in psutil.process_iter() if each.pid == sleeper.pid]
        earlier._ident = (sleeper.pid, 0.0)  # As if it had started at boot.
        [found] = [each for each in programs.processes("cmdline") if each.pid == sleeper.pid]
        found.kill()
    assert sleeper.returncode == -9
