import functools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import psutil
import pytest

from remotetune import Data, context, errors, jobs, remote
from remotetune.execution.transport import interpreter
from tests import programs

pytestmark = pytest.mark.xdist_group("ssh")


@remote
def hold(meeting, name):
    (meeting / name).write_text(f"{os.getpid()} {os.getppid()}\n")
    programs.eventually((meeting / f"release-{name}").exists, seconds=300)
    return os.getenv("CUDA_VISIBLE_DEVICES")


def test_the_users_jump_host_and_host_key_check_apply():
    assert remote(lambda: os.uname().nodename, target="ssh://behind-jump")() == "box2"
    with pytest.raises(errors.UnreachableError, match=r"(?s)Host key verification failed.*Log in"):
        remote(abs, target="ssh://stranger")(1)
    with pytest.raises(errors.UnreachableError, match=r"(?s)Permission denied.*user name"):
        remote(abs, target="ssh://nobody@box1")(1)
    with pytest.raises(errors.UnreachableError, match=r"(?s)Connection refused.*port is right"):
        remote(abs, target="ssh://box1:2")(1)


def test_all_the_calls_of_a_process_share_one_connection(hosts):
    def logins():
        return (hosts["box2"].home.parents[1] / "sshd.log").read_text().count("Accepted publickey")

    before = logins()
    code = (
        "from remotetune import remote; f = remote(abs, target='ssh://box2'); f(1); f.map([2, 3])"
    )
    programs.python("-c", code)
    assert logins() == before + 1


def test_a_noisy_login_and_an_awkward_home_do_no_harm(hosts):
    rc = hosts["box2"].home / ".bashrc"
    rc.write_text("printf 'Welcome'; echo 'to the box' >&2; unset UV_CACHE_DIR UV_LINK_MODE")
    try:
        where = remote(
            lambda: f"{context().output_dir}\n{os.environ['REMOTETUNE_HOME']}",
            target="ssh://box2?home=~/it's $(a) %25j",
        )()
    finally:
        rc.unlink()
    assert where.startswith("/home/tester/it's $(a) %j/jobs/")
    assert where.endswith("\n/home/tester/it's $(a) %j")
    assert (hosts["box2"].home / "it's $(a) %j/uv-cache").is_dir()


@pytest.mark.parametrize(
    ("target", "accelerator", "message"),
    [
        ("ssh://box1", "h100", "box1 has no accelerator"),
        ("ssh://gpubox", "h100x4", "gpubox has NVIDIA H100 80GB HBM3, NVIDIA"),
        ("ssh://gpubox", "a100", "asks for a100"),
        ("ssh://gpubox,box1", "h100", "box1 has no accelerator"),
        ("ssh://gpubox,box1", "auto", "have to be alike"),
        ("ssh://box1", "tpu-v4-16", "asks for 2 hosts"),
    ],
)
def test_a_host_that_lacks_the_accelerator_is_refused(target, accelerator, message):
    with pytest.raises(errors.TargetError, match=message):
        remote(abs, target=target, accelerator=accelerator)(1)
    assert jobs() == []


def test_jobs_on_one_box_take_different_gpus_or_wait(meeting):
    on_a_gpu = hold.options(target="ssh://gpubox", accelerator="h100")
    first, second = on_a_gpu.submit(meeting, "a"), on_a_gpu.submit(meeting, "b")
    for name in "ab":
        programs.pids_in(meeting / name)
    third = on_a_gpu.submit(meeting, "c")
    programs.eventually(lambda: "free the accelerator" in (third.waiting_for() or ""))
    for name in "ac":
        (meeting / f"release-{name}").touch()
    assert third.result() == first.result()
    (meeting / "release-b").touch()
    assert {first.result(), second.result()} == {"GPU-aaaa", "GPU-bbbb"}


def test_a_warm_worker_gives_its_gpus_to_a_job_that_waits_for_them():
    pid = remote(os.getpid, target="ssh://gpubox", accelerator="h100x2")
    warm = pid.options(keep_warm=600)()
    pid.submit().result(timeout=60)
    assert not programs.is_running(warm)


def test_the_user_can_keep_a_job_off_a_gpu():
    look = remote(os.getenv, target="ssh://gpubox", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert look("CUDA_VISIBLE_DEVICES") == "GPU-bbbb"
    with pytest.raises(errors.JobError, match="CUDA_VISIBLE_DEVICES=1 leaves too few"):
        look.options(accelerator="h100x2")("CUDA_VISIBLE_DEVICES")


def test_the_log_goes_on_over_a_killed_connection_and_an_outage(hosts, meeting, capsys):
    @remote(target="ssh://box1")
    def count():
        number = 0
        while not (meeting / "enough").exists():
            print(number := number + 1)
            time.sleep(0.01)
        return number

    def set_link(state):
        subprocess.run(["ip", "link", "set", hosts["box1"].link, state], check=True)

    def mend():
        try:
            programs.eventually(lambda: "goes on. Reconnecting." in capsys.readouterr().err, 90)
        finally:
            set_link("up")
            (meeting / "enough").touch()

    job, seen = count.submit(), []
    with ThreadPoolExecutor() as pool:
        for line in job.logs(follow=True):
            seen.append(line)
            if line == "50":
                [ssh] = [c for c in psutil.Process().children() if "box1" in c.cmdline()]
                ssh.kill()
            if line == "300":
                set_link("down")
                mending = pool.submit(mend)
    mending.result()
    assert seen == [str(number) for number in range(1, job.result() + 1)]


def with_megabytes_sent(host, action):
    counter = Path("/sys/class/net", host.link, "statistics/tx_bytes")
    before = int(counter.read_text())
    return action(), round((int(counter.read_text()) - before) / 1e6)


def test_only_what_has_changed_crosses_the_network(hosts):
    def megabytes_sent():
        run = functools.partial(programs.python, "main.py", cwd="project")
        return with_megabytes_sent(hosts["box1"], run)[1]

    script = "import remotetune as r; r.remote(str, target='ssh://box1')(r.Data('../rows'))"
    programs.write({"project/main.py": script, "rows/first": ""})
    megabytes_sent()  # The host may have packages to fetch.
    Path("project/asset").write_bytes(os.urandom(3_000_000))
    Path("rows/first").write_bytes(os.urandom(5_000_000))
    assert (megabytes_sent(), megabytes_sent()) == (8, 0)
    Path("project/main.py").write_text(f"{script}  # edited")
    Path("rows/second").write_bytes(os.urandom(1_000_000))
    assert megabytes_sent() == 1


def test_output_that_is_passed_back_crosses_the_network_only_where_it_was_edited(hosts):
    def save():
        for name, size in (("weights", 5_000_000), ("edited", 2_000_000)):
            (context().output_dir / name).write_bytes(os.urandom(size))

    def hashes(folder):
        return {path.name: sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}

    (job := remote(save, target="ssh://box1").submit()).result()
    original = hashes(got := job.download("got"))
    content = (got / "edited").read_bytes()
    (got / "edited").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    passed_back = functools.partial(remote(hashes, target="ssh://box1"), Data(got))
    assert with_megabytes_sent(hosts["box1"], passed_back) == (hashes(got), 2)
    assert hashes(job.download("again")) == original


def test_jobs_that_race_share_one_build_of_the_projects_environment():
    script = """
        import os, sys
        from remotetune import remote

        @remote(target="ssh://box1")
        def look(_):
            import iniconfig, mine
            return mine.VALUE, sys.prefix, os.stat(f"{sys.prefix}/pyvenv.cfg").st_mtime_ns

        print(len(set(look.map(range(3), max_parallel=3))), *look(0)[:2])
    """
    library = '[project]\nname = "mine"\nversion = "1"\n'
    project = '[project]\nname = "a"\ndependencies = ["iniconfig", "remotetune", "mine"]\n'
    programs.write(
        {
            "app/main.py": script,
            "app/pyproject.toml": project + '[tool.uv.sources]\nmine = {path = "../my lib"}',
            "my lib/pyproject.toml": library,
            "my lib/mine.py": "VALUE = 1",
        }
    )
    builds, value, prefix = programs.python("main.py", cwd="app").split()
    assert (builds, value) == ("1", "1")
    Path("my lib/mine.py").write_text("VALUE = 2")
    _, value, new_prefix = programs.python("main.py", cwd="app").split()
    assert (value, new_prefix != prefix) == ("2", True)


def test_a_gang_keeps_no_port_open_and_ends_when_a_host_is_lost(hosts, meeting):
    @remote(target="ssh://box1,box2", retries=3)
    def both():
        hold.local(meeting, f"rank-{context().rank}")

    job = both.submit()
    (worker, _), (_, node) = (programs.pids_in(meeting / f"rank-{rank}") for rank in (0, 1))
    for name in ("box1", "box2"):
        listening = hosts[name].run("ss --no-header --listening --tcp --numeric").splitlines()
        assert [line.split()[3] for line in listening] == [f"{hosts[name].address}:22"]
    psutil.Process(node).kill()
    with pytest.raises(errors.WorkerLostError, match="contact with one of its hosts is lost"):
        job.result(timeout=60)
    assert not programs.is_running(worker)


def test_prune_keeps_output_that_was_not_downloaded_and_running_jobs(hosts, meeting):
    target, folder = "ssh://box1?home=~/pruned", hosts["box1"].home / "pruned"
    programs.write({"rows": "some"})
    write = remote(lambda rows: (context().output_dir / "a").write_text("x"), target=target)
    fetched, unfetched = write.submit(Data("rows")), write.submit(Data("rows"))
    running = hold.options(target=target).submit(meeting, "held")
    assert (fetched.result(), unfetched.result()) == (1, 1)
    fetched.download()
    programs.pids_in(meeting / "held")

    said = programs.command("prune", "--older-than", "0").stdout
    assert f"kept {unfetched.id}, whose output was not downloaded: a" in said
    assert [job.id for job in jobs()] == [unfetched.id, running.id]
    (meeting / "release-held").touch()
    running.result()
    said = programs.command("prune", "--older-than", "0", "--force").stdout
    assert f"removed {unfetched.id}, whose output was not downloaded: a" in said
    left = [
        path for part in ("jobs", "environments", "content") for path in folder.glob(f"{part}/**/*")
    ]
    assert (jobs(), [path for path in left if path.is_file() and path.stat().st_size]) == ([], [])


def test_doctor_passes_a_sound_gang_and_names_what_another_lacks():
    sound = programs.command("doctor", "--target", "ssh://box1,box2", "--json")
    checks = [check["check"] for check in json.loads(sound.stdout)["checks"]]
    assert (sound.returncode, {"box2: multi-host", "box2: packages"} <= set(checks)) == (0, True)
    flags = [
        "--accelerator",
        "h100",
        "--requirements",
        "six==0.0.1",
        "--capture-env-vars",
        "UNSET_HERE",
    ]
    lacking = programs.command("doctor", "ssh://box1", *flags)
    assert (lacking.returncode, lacking.stdout.count("FAILED")) == (1, 3)
    assert "no version of six==0.0.1" in lacking.stdout
    unwritable = programs.command("doctor", "ssh://box1?home=/usr/mine")
    assert (unwritable.returncode, "?home=FOLDER" in unwritable.stdout) == (1, True)


def test_a_host_without_the_callers_python_is_refused_with_both_versions(monkeypatch):

    monkeypatch.setattr(interpreter, "python_version", lambda: "3.99")
    call = remote(abs, target="ssh://box2?home=~/other")
    with pytest.raises(
        errors.InstallError, match=rf"Python 3\.99, box2 has 3\.{sys.version_info[1]}"
    ):
        call(1)
