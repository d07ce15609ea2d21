"""Data and output in a bucket: on SeaweedFS's S3 server, and on the GCS emulator."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from remotetune import recipes
from tests import programs, tiny
from tests.clusters.rig.gke.layout import CONTROL
from tests.clusters.rig.services import Service

PROGRAM = """
    import gzip, json, os, sys
    from pathlib import Path

    import fsspec
    from remotetune import jobs, plan, run_tuning
    from remotetune.recipes.output.bucket import Bucket

    url, settings = sys.argv[1], json.loads(sys.argv[2])
    store, root = fsspec.url_to_fs(url)
    lines = Path("train.jsonl").read_bytes().splitlines(keepends=True)
    store.pipe_file(f"{root}/rows/train-2.jsonl", b"".join(lines[:5]))
    store.pipe_file(f"{root}/rows/train-10.jsonl.gz", gzip.compress(b"".join(lines[5:])))
    store.pipe_file(f"{root}/rows/test.jsonl", Path("eval.jsonl").read_bytes())
    settings["output"] = f"{url}/run"

    planned = plan(**settings, data={"path": f"{url}/rows", "eval_split": "test"})
    assert (planned.train_rows, planned.eval_rows) == (8, 2)
    assert not store.find(f"{root}/run", refresh=True)

    data = {"path": f"{url}/rows/train-*", "eval": f"host:{url}/rows/test.jsonl"}
    result = run_tuning(**settings, data=data)
    assert run_tuning(**settings, data=data).metrics == result.metrics and len(jobs()) == 1
    store.invalidate_cache()
    weights = "adapter/adapter_model.safetensors"
    assert store.cat_file(f"{root}/run/{weights}") == (result.output / weights).read_bytes()
    assert store.exists(f"{root}/run/checkpoints/step-000002/state.json")
    assert not store.exists(f"{root}/run/.lock")

    # Large enough to go up in parts.
    Path("large.safetensors").write_bytes(content := os.urandom(110 * 2**20))
    Bucket(url, Path()).push(["large.safetensors"])
    assert Bucket(url, Path()).read("large.safetensors") == content
    store.rm_file(f"{root}/large.safetensors")
    print(json.dumps(result.metrics))
"""


@pytest.fixture(scope="module")
def inside(hosts):
    """Runs a command where the servers are. From there no client can reach a real cloud."""
    return ["nsenter", f"--net=/run/netns/{hosts[CONTROL].namespace}"]


@pytest.fixture(scope="module")
def seaweed(inside, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweed")
    rights = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}
    identities = [
        {"name": name, "actions": actions, "credentials": [{"accessKey": name, "secretKey": "key"}]}
        for name, actions in rights.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    flags = "-ip=127.0.0.1 -s3 -s3.config=s3.json -dir=. -master.peers=none -volume.max=50"
    command = [*inside, Path(sys.prefix, "kube/bin/weed"), "server", *flags.split()]
    with contextlib.ExitStack() as cleanup:
        server = Service.start(cleanup, folder / "log", *command, cwd=folder)
        server.wait_for_line("Start Seaweed S3 API Server")
        yield "http://127.0.0.1:8333"


@pytest.fixture
def s3(seaweed, inside, monkeypatch):
    keys = {"ACCESS_KEY_ID": "writer", "SECRET_ACCESS_KEY": "key"}
    for name, value in {"ENDPOINT_URL": seaweed, "DEFAULT_REGION": "us-east-1", **keys}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    name = f"bucket-{os.urandom(4).hex()}"
    python(inside, "-c", f"import s3fs; s3fs.S3FileSystem().mkdir({name!r})")
    return f"s3://{name}"


@pytest.fixture
def gcs(monkeypatch):
    # Otherwise gcsfs asks for the bucket's layout over gRPC, which the emulator lacks.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    return f"gs://runs/{os.urandom(4).hex()}"


def python(inside, *arguments):
    return programs.python(*inside[1:], sys.executable, *arguments, interpreter=inside[0])


@pytest.mark.xdist_group("stores")
@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_a_run_reads_its_rows_from_a_bucket_and_writes_its_output_there(
    store, inside, checkpoint, request
):
    train = {"steps": 3, "batch_size": 2, "save_every": 2}
    settings = {"model": checkpoint("llama"), "train": train, "samples": []}
    data = {
        "path": tiny.write_rows("train.jsonl", tiny.ORDERS[:8]),
        "eval": tiny.write_rows("eval.jsonl", tiny.ORDERS[8:10]),
    }
    programs.write({"main.py": PROGRAM})
    captured = {"capture_env_vars": ["AWS_*", "GOOGLE_*", "STORAGE_*", "GCSFS_*", "NO_GCE_CHECK"]}
    url = request.getfixturevalue(store)
    metrics = json.loads(python(inside, "main.py", url, json.dumps(settings | captured)))
    expected = recipes.sft(**settings, data=data).metrics
    assert metrics["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)


@pytest.mark.xdist_group("stores")
def test_a_key_that_may_only_read_is_refused_by_the_plan(s3, inside, checkpoint, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    words = ["plan", "--model", checkpoint("llama"), "--output", f"{s3}/run"]
    with pytest.raises(AssertionError, match=f"OutputError: Cannot write to {s3}/run: Permission"):
        python(inside, "-m", "remotetune", *words)
