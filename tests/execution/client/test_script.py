"""`remotetune run`, beyond what the contract asks of every target."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from remotetune import jobs
from remotetune.cli import main
from remotetune.execution.packaging import project
from tests import programs

CHATTY = """
    import pathlib, time
    pathlib.Path("part").write_text("half")
    while True:
        print("step")
        time.sleep(0.05)
"""


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", 130), ("closed pipe", 1)])
def test_an_interrupted_run_says_so_and_brings_its_files_back(ending, status):
    programs.write({"train.py": CHATTY})
    with subprocess.Popen(
        [sys.executable, "-m", "remotetune", "run", "train.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as caller:
        assert caller.stdout.readline() == "step\n"
        caller.send_signal(signal.SIGINT) if ending == "ctrl-c" else caller.stdout.close()
        said = caller.stderr.read()
    [job] = jobs()
    assert (caller.returncode, f"job {job.id} is cancelled" in said) == (status, True)
    assert Path("outputs", job.id, "part").read_text() == "half"


def test_a_failure_shows_the_scripts_own_traceback_and_the_json():
    programs.write({"train.py": "def step():\n    open('rows')\nstep()"})
    done = programs.command("run", "--json", "train.py")
    frames = [line.split(", ")[-1] for line in done.stderr.splitlines() if "  File " in line]
    assert (done.returncode, frames) == (1, ["in <module>", "in step"])
    assert (json.loads(done.stdout)["status"], "--data PATH" in done.stderr) == ("failed", True)


def test_data_travels_in_its_place_although_it_is_ignored_or_large(monkeypatch, capsys):
    monkeypatch.setattr(project, "MAX_BYTES", 1000)
    script = "print(len(open('big').read()), open('data/inner/a').read())"
    programs.write(
        {"a.py": script, ".gitignore": "data", "data/inner/a": "rows", "big": "x" * 2000}
    )
    assert main(["run", "--data", "big", "--data", "data/", "a.py"]) == 0
    assert (capsys.readouterr().out, Path("outputs").exists()) == ("2000 rows\n", False)
    assert main(["run", "--data", "..", "a.py"]) == 2
    assert "outside the project" in capsys.readouterr().err


def test_nothing_is_lost_to_a_name_in_use_and_no_link_leads_out_of_the_output(tmp_path_factory):
    script = f"""
        import os, pathlib, remotetune
        (remotetune.context().output_dir / "a").write_text("first")
        pathlib.Path("a").write_text("second")
        os.symlink({str(elsewhere := tmp_path_factory.mktemp("elsewhere"))!r}, "datasets")
    """
    programs.write({"train.py": script, elsewhere / "huge": ""})
    assert main(["run", "train.py"]) == 0
    [folder] = Path("outputs").iterdir()
    files = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
    assert files == {"a": "first", "project-root/a": "second"}
