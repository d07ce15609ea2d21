"""Placement, settings and commands on GKE."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from remotetune import Data, attach, context, errors, jobs, remote
from tests import programs
from tests.clusters.rig.gke.layout import CLUSTER, IMAGE, LABEL, PROJECT, REPOSITORY, ZONE

pytestmark = pytest.mark.xdist_group("gke-nodes")

FOR_KINETIC = """
    import os
    import kinetic

    @kinetic.run(accelerator="tpu-v5litepod", capture_env_vars=["HF_TOKEN"])
    def train(steps):
        import jax
        import keras

        token, folder = os.environ["HF_TOKEN"], os.environ["KINETIC_OUTPUT_DIR"].rpartition("/")[0]
        return steps, jax.device_count(), keras.backend.backend(), len(token), folder

    print(train(3))
"""


def test_a_script_for_kinetic_gives_the_same_after_two_changes(gke, monkeypatch):
    moved = FOR_KINETIC.replace("import kinetic", "from remotetune import remote")
    programs.write({"moved/main.py": moved.replace("@kinetic.run", "@remote")})
    # Kinetic itself stores what it captures, so this is not one of the suite's secrets.
    variables = {
        "PROJECT": PROJECT,
        "ZONE": ZONE,
        "CLUSTER": CLUSTER,
        "BASE_IMAGE_REPO": REPOSITORY,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"KINETIC_{name}", value)
    monkeypatch.setenv("HF_TOKEN", "abcdefgh")
    # Both would have Google build an image unless told not to.
    monkeypatch.setenv("REMOTETUNE_TARGET", "gke://?image=prebuilt")
    original = FOR_KINETIC.replace('"])', '"], container_image="prebuilt")', 1)
    # `run_async`, since a blocking call asks the kubelet for the log.
    programs.write(
        {"original/main.py": original.replace("train(3)", "train.run_async(3).result()")}
    )
    expected = str((3, 4, "jax", 8, f"gs://{gke.bucket.name}/outputs"))
    assert programs.python("main.py", cwd="original").splitlines()[-1] == expected
    assert programs.python("main.py", cwd="moved") == expected
    assert jobs()[0].target == gke.url.replace(IMAGE, "prebuilt")


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"accelerator": "tpu-v5e-4"}, ["v5e-0"]),
        ({"accelerator": "tpu-v5e-4", "spot": True}, ["v5e-spot-0"]),
        ({"accelerator": "tpu:v5litepod:spot"}, ["v5e-spot-0"]),
        ({"accelerator": "tpu-v4-16"}, ["v4-0", "v4-1"]),
        ({"accelerator": "l4x4", "hosts": 2}, ["l4-0", "l4-0"]),
    ],
)
def test_the_scheduler_puts_a_job_on_the_nodes_of_its_accelerator(gke, options, nodes):
    job = remote(time.sleep, target=gke.url, **options).submit(600)

    def placed():
        found = sorted(filter(None, (pod["spec"].get("nodeName") for pod in gke.pods(job))))
        return len(found) == len(nodes) and found

    assert programs.eventually(placed) == nodes
    job.cancel()
    assert job.status() == "cancelled"
    gke.assert_nothing_is_left(job)


def test_a_slice_keeps_to_one_pool_and_leaves_its_tpu_variables_to_the_cluster(gke):
    job = remote(abs, target=gke.url, accelerator="tpu-v4-16").submit(1)
    [lws] = gke.objects(job, ["leaderworkersets"])
    assert list(lws["metadata"]["annotations"].values()) == [f"{LABEL}nodepool"]
    [container] = lws["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in container["env"]}
    assert variables.keys() == {"KERAS_BACKEND", "JAX_PLATFORMS", "JOB_ID", "GCS_BUCKET"}
    assert variables["JAX_PLATFORMS"] == "tpu,cpu"


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("", {"accelerator": "tpu-v6e-4"}, "nearest that it can: tpu-v6e-8"),
        (
            "",
            {"accelerator": "tpu-v5p-16"},
            "kinetic pool add --accelerator tpu-v5p-2x2x2 --project",
        ),
        ("", {"accelerator": "l4", "spot": True}, r"(?s)asks for l4 \(spot\).*gpu-l4 --spot"),
        ("&namespace=nowhere", {}, "no namespace 'nowhere' with a service account"),
        ("&bucket=missing", {}, "gs://missing does not exist"),
    ],
)
def test_what_the_cluster_lacks_is_refused_before_any_upload(gke, suffix, options, message):
    programs.write({"rows": (text := os.urandom(16).hex())})
    with pytest.raises(errors.TargetError, match=message):
        remote(print, target=gke.url + suffix, **options)(Data("rows"))
    assert (
        jobs(),
        programs.files_holding(text, Path(os.environ["CLUSTER_ROOT"], "gke/buckets")),
    ) == ([], [])


def test_a_namespace_and_a_bucket_are_kept_with_the_job(gke, monkeypatch):
    programs.write({".env": "KINETIC_NAMESPACE=team"})
    job = remote(
        lambda: (context().output_dir / "a").write_text("b"),
        target=f"{gke.url}&bucket=gs://team-bucket/",
    ).submit()
    assert gke.objects(job, namespace="team")
    os.remove(".env")
    assert attach(job.id).result() == 1
    assert (attach(job.id).download() / "a").read_text() == "b"
    assert list(
        gke.bucket.client.list_blobs("team-bucket", prefix=f"remotetune/jobs/{job.id}/files")
    )
    programs.eventually(lambda: not gke.objects(job, namespace="team"))


def test_what_a_job_writes_outside_its_output_does_not_go_with_the_pod(gke):
    job = remote(lambda: Path("model.bin").write_text("weights"), target=gke.url).submit()
    job.result()
    [kept] = job.download().rglob("model.bin")
    assert (kept.read_text(), "written-elsewhere" in "".join(job.logs())) == ("weights", True)


def test_data_is_sent_once_and_prune_keeps_what_was_not_downloaded(gke):
    target = f"{gke.url}&bucket=team-bucket"
    bucket = gke.bucket.client.bucket("team-bucket")
    programs.write({"rows": os.urandom(16).hex()})
    copy = remote(
        lambda rows: (context().output_dir / "copy").write_text(rows.read_text()), target=target
    )

    def uploads():
        return {
            blob.name: blob.generation for blob in bucket.list_blobs(prefix="remotetune/content/")
        }

    fetched, sent = copy.submit(Data("rows")), uploads()
    kept = copy.submit(Data("rows"))
    assert (uploads(), fetched.result(), kept.result()) == (sent, 32, 32)
    fetched.download()
    programs.eventually(lambda: not gke.objects(fetched))
    [pruned] = json.loads(
        programs.command("prune", "--target", target, "--older-than", 0, "--json").stdout
    )
    assert (pruned["jobs"], pruned["kept"], uploads()) == ([fetched.id], {kept.id: ["copy"]}, {})
    assert [blob.name for blob in bucket.list_blobs() if fetched.id in blob.name] == []
    assert [job.id for job in jobs()] == [kept.id]
    with pytest.raises(errors.JobNotFoundError, match="has been removed"):
        list(fetched.logs())


def test_kinetics_own_commands_find_and_cancel_a_job(gke):
    job = remote(print, target=gke.url, accelerator="h100").submit()
    where = f"project={PROJECT!r}, zone={ZONE!r}, cluster={CLUSTER!r}"
    found = f"{{handle.job_id: handle for handle in kinetic.list_jobs({where})}}"
    programs.python("-c", f"import kinetic; {found}[{job.id!r}].cancel()")
    with pytest.raises(errors.JobCancelledError, match="workload was deleted"):
        job.result(timeout=60)
    gke.assert_nothing_is_left(job)


def test_the_users_kubeconfig_is_neither_needed_nor_changed(gke, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "absent")
    code = f"from remotetune import remote; print(remote(abs, target={gke.url!r})(-2))"
    assert (programs.python("-c", code), Path("absent").exists()) == ("2", False)


def test_a_pod_may_touch_only_its_own_job(gke):
    other = remote(print, target=gke.url, accelerator="h100").submit()

    @remote(target=gke.url, accelerator="cpu")
    def ask(other_id):
        import requests

        account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
        server = "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format_map(
            os.environ
        )
        login = {
            "verify": account / "ca.crt",
            "headers": {"Authorization": f"Bearer {(account / 'token').read_text()}"},
        }
        paths = [
            f"/apis/batch/v1/namespaces/default/jobs/remotetune-{context().job_id}",
            f"/api/v1/namespaces/default/secrets/remotetune-{other_id}",
            f"/api/v1/namespaces/default/secrets/remotetune-{context().job_id}",
        ]
        return [requests.get(server + path, **login).status_code for path in paths]

    assert ask(other.id) == [200, 403, 403]


def doctor(*words, **variables):
    done = programs.command("doctor", *words, "--json", env=os.environ | variables)
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == (not all(check["ok"] for check in checks))
    return {check["check"]: (check["ok"], check["detail"]) for check in checks}


def test_doctor_checks_credentials_cluster_pools_bucket_and_permissions(gke):
    found = doctor(gke.url, "--accelerator", "tpu-v4-16")
    names = [
        "target",
        "credentials",
        "cluster",
        "node pools",
        "bucket",
        "permissions",
        "accelerator",
    ]
    assert [name for name, (ok, _) in found.items() if ok] == names
    assert "v5e-spot has tpu-v5e-4 (spot)" in found["node pools"][1]
    assert "TPU on 2 host(s)" in found["accelerator"][1]


def test_doctor_names_what_is_missing_and_how_to_mend_it(gke):
    found = doctor(
        f"{gke.url}&bucket=missing", CLUSTER_USER="visitor", GOOGLE_APPLICATION_CREDENTIALS="absent"
    )
    failed = {name: detail for name, (ok, detail) in found.items() if not ok}
    assert failed.keys() == {"credentials", "bucket", "permissions", "accelerator"}
    assert "gcloud auth application-default login" in failed["credentials"]
    assert "create secrets" in failed["permissions"]
    assert "list pods" not in failed["permissions"]
    ok, detail = doctor(gke.url.replace(f"/{CLUSTER}?", "/other?"))["cluster"]
    assert (ok, "`kinetic up` makes a cluster" in detail) == (False, True)


def test_a_submission_that_is_refused_leaves_nothing(gke):
    code = f"from remotetune import remote; remote(abs, target='{gke.url}&bucket=team-bucket')(1)"
    before = {blob.name for blob in gke.bucket.client.list_blobs("team-bucket")}
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"CLUSTER_USER": "visitor"},
        capture_output=True,
        text=True,
    )
    assert 'cannot create resource "jobs"' in done.stderr
    assert "remotetune doctor" in done.stderr
    after = {blob.name for blob in gke.bucket.client.list_blobs("team-bucket")}
    assert (jobs(), [name for name in after - before if "/content/" not in name]) == ([], [])
