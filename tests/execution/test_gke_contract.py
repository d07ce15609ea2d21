"""What GKE has to do beyond the contract. These need nothing that a real cluster lacks."""

import io
import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from remotetune import attach, errors, jobs, remote
from tests import programs

SERIAL = pytest.mark.xdist_group("gke")


@pytest.fixture(
    params=[
        pytest.param(1, id="job", marks=SERIAL),
        pytest.param(2, id="leaderworkerset", marks=SERIAL),
    ]
)
def options(request, gke):
    return {"target": gke.url, "accelerator": "cpu", "hosts": request.param}


@pytest.mark.parametrize(("value", "status"), [("1", "succeeded"), ("one", "failed")])
def test_a_job_removes_its_own_workload_and_keeps_its_log(gke, options, value, status):
    job = remote(lambda: print("begun") or int(value), **options).submit()
    assert gke.objects(job, ["secrets"])
    # Nothing of ours looks at the job meanwhile, as if the laptop were closed.
    programs.eventually(lambda: not gke.objects(job), seconds=900)
    assert attach(job.id).status() == status
    assert any(line.endswith("begun") for line in attach(job.id).logs())


def test_the_timeout_removes_the_workload(gke, options):
    job = remote(time.sleep, timeout=1, **options).submit(3600)
    programs.eventually(lambda: not gke.objects(job), seconds=900)
    with pytest.raises(errors.JobTimeoutError):
        job.result()


def test_ctrl_c_removes_the_workload_whose_log_was_live(gke, options):
    script = f"""
        import signal, time
        from remotetune import remote

        signal.signal(signal.SIGINT, signal.default_int_handler)
        remote(lambda: print("begun") or time.sleep(3600), **{options!r})()
    """
    programs.write({"call.py": script})
    with subprocess.Popen(
        [sys.executable, "call.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as caller:
        assert caller.stdout.readline().endswith(b"begun\n")
        [job] = jobs()
        assert job.status() == "running"
        caller.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in caller.communicate()[1]
    assert job.status() == "cancelled"
    gke.assert_nothing_is_left(job)


def test_no_captured_value_is_in_the_bucket_or_in_a_pods_spec(gke, options):
    token, plain = programs.SECRET_PREFIX + os.urandom(8).hex(), f"plain {os.urandom(8).hex()}"
    script = f"""
        import hashlib, os, time
        from remotetune import Data, remote

        @remote(capture_env_vars=["HF_TOKEN", "PLAIN"], **{options!r})
        def use(data):
            both = os.environ["HF_TOKEN"] + os.environ["PLAIN"]
            print(os.environ["HF_TOKEN"], len(both), flush=True)
            time.sleep(3600)

        use.submit(Data("data"))
    """
    files = {"app/main.py": script, "app/data/rows": "findable", "app/requirements.txt": ""}
    variables = f"HF_TOKEN={token}\nPLAIN='{plain}'\n"
    programs.write(files | {"app/.env": variables, "app/data/.env": variables})
    try:
        programs.python("main.py", cwd="app")
    finally:  # The search that follows the suite would find our own.
        for name in ("app/.env", "app/data/.env"):
            os.remove(name)
    [job] = jobs()
    assert next(job.logs(follow=True)).endswith(f"*** {len(token + plain)}")
    specs = json.dumps(gke.objects(job, ["pods", "jobs", "leaderworkersets"])).encode()
    job.cancel()

    stored = [blob.download_as_bytes() for blob in gke.blobs(job)]
    [archive] = [zipfile.ZipFile(io.BytesIO(raw)) for raw in stored if raw.startswith(b"PK")]
    everything = b"".join([specs, *stored, *map(archive.read, archive.namelist())])
    assert [
        text.encode() in everything for text in ("findable", "kinetic-worker", token, plain)
    ] == [True, True, False, False]
    gke.assert_nothing_is_left(job)


@pytest.mark.xdist_group("gke-nodes")
def test_jax_finds_every_chip_of_the_accelerator(gke, pytestconfig):
    from remotetune.accelerators import lookup

    name = "tpu-v6e-8" if pytestconfig.option.clusters else pytestconfig.option.gke_accelerator
    if not name:
        pytest.skip("no ACCELERATOR was named")

    @remote(target=gke.url, accelerator=name, requirements=["jax"])
    def count():
        import importlib.metadata

        import jax

        jax.distributed.initialize()
        ones = jax.numpy.ones(jax.local_device_count())
        total = jax.pmap(lambda x: jax.lax.psum(x, "chips"), "chips")(ones)
        return int(total[0]), {each.name for each in importlib.metadata.distributions()}

    chips, installed = count()
    assert chips == lookup(name).chips
    assert ("libtpu" in installed) == (lookup(name).kind == "tpu")
