import json
import shutil
from pathlib import Path

import pytest

from remotetune import Data, attach, context, jobs, remote
from remotetune.cli import main
from tests import programs


@remote
def write(name, rows=None):
    (context().output_dir / name).write_text("made")


def prune(capsys, *flags):
    capsys.readouterr()
    assert main(["prune", "--json", *flags]) == 0
    [result] = json.loads(capsys.readouterr().out)
    return result


def test_only_what_is_old_enough_goes_and_a_dry_run_removes_nothing(capsys, home):
    programs.write({"rows": "x" * 1_000_000})
    remote(str)(Data("rows"))
    assert prune(capsys)["freed_bytes"] == 0
    planned = prune(capsys, "--older-than", "0", "--dry-run")
    assert (len(jobs()), planned["freed_bytes"] // 1_000_000) == (1, 1)
    assert prune(capsys, "--older-than", "0") == planned
    assert (jobs(), programs.files_holding("xxxx", home)) == ([], [])


def test_output_that_is_not_on_this_machine_is_named_and_kept(capsys, home):
    fetched, unfetched = write.submit("a"), write.submit("b")
    stray = remote(Path("model.txt").write_text).submit("weights")
    for job in jobs():
        job.result()
    fetched.download()
    result = prune(capsys, "--older-than", "0")
    unsaved = {
        unfetched.id: ["b"],
        stray.id: [f"{home}/jobs/{stray.id}/attempt-0/work-0/model.txt"],
    }
    assert (result["jobs"], result["kept"]) == ([fetched.id], unsaved)
    assert prune(capsys, "--force", stray.id)["discarded"] == {stray.id: unsaved[stray.id]}
    assert main(["prune", "--force", stray.id]) == 2
    assert (unfetched.download() / "b").read_text() == "made"


def test_a_value_that_nobody_has_fetched_is_kept(capsys):
    value, nothing = remote(abs).submit(-3), remote(print).submit()
    programs.eventually(lambda: all(job.status().finished for job in jobs()))
    result = prune(capsys, "--older-than", "0")
    assert (result["jobs"], result["kept"]) == ([nothing.id], {value.id: ["its value"]})
    assert attach(value.id).result() == 3
    assert prune(capsys, "--older-than", "0")["jobs"] == [value.id]


def test_forcing_a_job_covers_the_folders_of_its_ranks(capsys, home):
    job = write.submit("a")
    job.result()
    ranks = [f"{job.id}-1", f"{job.id}0-1"]
    programs.write({f"{rank}/attempt-0/model.txt": "weights" for rank in ranks}, home / "ranks")
    assert prune(capsys, "--force", job.id)["jobs"] == [job.id, ranks[0]]
    assert [path.name for path in (home / "ranks").iterdir()] == ranks[1:]


def test_a_file_written_beside_the_project_is_named_and_kept(capsys):
    job = remote(Path("../model.txt").write_text).submit("weights")
    job.result()
    [[path]] = prune(capsys, "--older-than", "0")["kept"].values()
    assert (Path(path).read_text(), path in next(job.logs())) == ("weights", True)


@pytest.mark.parametrize("suffix", ["-merged", "_final", "-007"])
def test_a_folder_named_after_the_output_is_named_and_kept(capsys, suffix):
    @remote
    def save():
        write.local("a")
        programs.write({"model.txt": "weights"}, Path(f"{context().output_dir}{suffix}"))

    job = save.submit()
    job.result()
    assert [path.name for path in job.download().iterdir()] == ["a"]
    [[path]] = prune(capsys, "--older-than", "0")["kept"].values()
    assert Path(path).read_text() == "weights"
    assert str(Path(path).parent) in next(job.logs())


def test_a_download_while_the_job_ran_does_not_cover_what_came_later(capsys, tmp_path):
    @remote
    def twice(rows):
        write.local("first")
        print("half way")
        programs.eventually((tmp_path / "gate").exists)
        (context().output_dir / "second").write_text(rows.read_text())

    programs.write({"rows": "still here"})
    job = twice.submit(Data("rows"))
    next(job.logs(follow=True))
    job.download()
    assert prune(capsys, "--older-than", "0", "--force")["jobs"] == []
    (tmp_path / "gate").touch()
    job.result()
    assert prune(capsys, "--older-than", "0")["kept"] == {job.id: ["second"]}


def test_a_job_of_format_1_is_pruned_like_any_other(capsys, home, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/home-1", home, dirs_exist_ok=True)
    monkeypatch.chdir(home)
    assert list(prune(capsys, "--older-than", "0")["kept"].values()) == [["its value", "note.txt"]]


def test_the_record_of_a_simulated_job_goes_after_its_folder(capsys, home):
    job = remote(abs, target="simulate").submit(1)
    job.result()
    shutil.rmtree(home / "jobs" / job.id)
    prune(capsys, "--older-than", "0")
    assert jobs() == []


def test_a_target_that_is_gone_hides_no_job_and_can_be_forgotten(capsys, home):
    remote(abs)(1)
    [record] = home.glob("records/*.json")
    gone = json.loads(record.read_text()) | {"id": "gone", "target": "removed://a"}
    programs.write({"records/gone.json": json.dumps(gone)}, home)
    assert main(["jobs", "--json"]) == 0
    assert sorted(job["status"] for job in json.loads(capsys.readouterr().out)) == [
        "succeeded",
        "unknown",
    ]
    assert main(["prune", "--older-than", "0"]) == 1
    assert main(["prune", "--older-than", "0", "--target", "removed://a", "--forget"]) == 0
    assert jobs() == []
