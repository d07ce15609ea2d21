import json
import shutil
from pathlib import Path

import pytest

from remotetune import attach, jobs
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.jobs.protocol import Spec
from tests import programs

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "home-1"


def test_a_job_of_format_1_opens(home, monkeypatch):
    shutil.copytree(FORMAT_1, home, dirs_exist_ok=True)
    monkeypatch.chdir(home)  # The fixture's record gives a relative location.
    [job] = jobs()
    assert (job.status(), job.result(), list(job.logs())) == ("succeeded", {"loss": 0.5}, ["hello"])
    assert (attach(job.id).download("got") / "note.txt").read_text() == "kept"


def test_a_damaged_or_later_record_does_not_hide_the_others(home):
    shutil.copytree(FORMAT_1, home, dirs_exist_ok=True)
    programs.write(
        {"records/torn.json": "{", "records/later.json": json.dumps({"format_version": 2})}, home
    )
    with pytest.warns(UserWarning, match="damaged|Upgrade") as warned:
        assert len(jobs()) == 1
    assert len(warned) == 2


def test_a_remote_job_of_format_1_opens_on_both_sides(home):
    shutil.copytree(FORMAT_1.with_name("ssh-1") / "caller", home, dirs_exist_ok=True)
    [job] = jobs()
    assert (job.target, job.status()) == ("ssh://gpubox", "succeeded")
    host = shutil.copytree(FORMAT_1.with_name("ssh-1") / "host", home / "host")
    folder, agent = host / "jobs" / job.id, Agent(host, {})
    spec = Spec.load(folder / "spec.json")
    assert ("six" in spec.packages.lines, spec.claim.family) == (True, "h100")
    assert (agent.state(folder).status, list(agent.outputs(folder))) == ("succeeded", ["note.txt"])
