"""What a cluster at Google would refuse or evict. gcloud and the API's answers are stand-ins."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from remotetune import accelerators, errors, jobs, plan, remote, run_tuning, targets
from remotetune.execution.host.gke import kubernetes_api, pod_status
from remotetune.execution.targets.gke import auth, checks, pending_reasons, pools
from remotetune.recipes.output import sync
from remotetune.recipes.output.bucket import Bucket
from tests import tiny

URL = "gke://project/zone/big?namespace=default"
ACCOUNT = "kn-big-nodes@project.iam.gserviceaccount.com"
LLAMA_70B = tiny.LLAMA_8B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}


@pytest.fixture
def google(monkeypatch):
    """A cluster with one pool of H100s. `asked` lists what was asked of gcloud."""
    gpus = [{"acceleratorType": "nvidia-h100-80gb", "acceleratorCount": "8"}]
    cluster = SimpleNamespace(pool={"accelerators": gpus, "diskSizeGb": 100}, policies={}, asked=[])

    def gcloud(*words):
        cluster.asked.append(words)
        if "describe" in words:
            return json.dumps({"nodePools": [{"name": "gpus", "config": cluster.pool}]})
        if (bindings := cluster.policies.get(words[-2], {})) is None:
            raise errors.UnreachableError("Permission denied")
        listed = [{"role": role, "members": [member]} for role, member in bindings.items()]
        return json.dumps({"bindings": listed})

    account = {"metadata": {"annotations": {"iam.gke.io/gcp-service-account": ACCOUNT}}}
    monkeypatch.setattr(auth, "gcloud", gcloud)
    monkeypatch.setattr(auth, "api", lambda *_: SimpleNamespace(find=lambda path: account))
    monkeypatch.setattr(checks, "require_bucket", lambda cluster: None)
    pools._read.cache_clear()
    yield cluster
    pools._read.cache_clear()


def settings(shape, **others):
    """For a model with no weights, which is the last thing that `run_tuning` refuses."""
    tiny.tokenizer().save_pretrained("model")
    Path("model/config.json").write_text(json.dumps(shape))
    model = {"name": "model", "quantize": "nf4"}
    return {"model": model, "data": tiny.ORDERS, "target": URL, "accelerator": "h100x8"} | others


def test_a_model_that_the_pools_disks_cannot_hold_is_refused(google):
    large = settings(LLAMA_70B)
    assert any("about 141 GiB on its node" in note for note in plan(**large).notes)
    assert google.asked == []
    with pytest.raises(errors.TargetError, match=r"disks of 100 GB.*\n.*update gpus --disk-size"):
        run_tuning(**large)
    with pytest.raises(errors.ModelError, match="no weights"):
        run_tuning(**large, force=True)
    google.pool["ephemeralStorageLocalSsdConfig"] = {"localSsdCount": 16}
    pools._read.cache_clear()
    with pytest.raises(errors.ModelError, match="no weights"):
        run_tuning(**large)


def test_the_checkpoints_of_full_tuning_count_against_the_disk():
    small = settings(tiny.LLAMA_8B, model="model")
    assert not any("on its node" in note for note in plan(**small).notes)
    assert any("on its node" in note for note in plan(**small, lora={"rank": 0}).notes)


def test_an_output_bucket_that_pods_may_not_write_to_is_refused(google, monkeypatch):
    for name in ("names", "read", "check_writable"):  # The caller's own login may use it.
        monkeypatch.setattr(Bucket, name, lambda *_, name=name: [] if name == "names" else None)
    monkeypatch.setattr(sync, "begun", lambda folder: None)
    run = settings(tiny.LLAMA_8B, output="gs://mine/run")
    grant = f"gs://mine --member=serviceAccount:{ACCOUNT} --role=roles/storage.objectAdmin"
    assert any(note.endswith(grant) for note in plan(**run).notes)
    own = plan(**run | {"output": "gs://project-kn-big-jobs/run"})
    assert (any("Pods" in note for note in own.notes), google.asked) == (False, [])
    google.policies["gs://mine"] = {"roles/storage.objectViewer": f"serviceAccount:{ACCOUNT}"}
    with pytest.raises(errors.TargetError, match=f"has no right to write.*\n.*{grant}"):
        run_tuning(**run)


@pytest.mark.parametrize(
    ("policies", "outcome"),
    [
        ({"gs://rows": {"roles/storage.objectViewer": f"serviceAccount:{ACCOUNT}"}}, "starts"),
        ({"gs://rows": {"roles/storage.objectViewer": "allUsers"}}, "starts"),
        (
            {"gs://rows": None, "project": {"roles/storage.admin": f"serviceAccount:{ACCOUNT}"}},
            "starts",
        ),
        ({"gs://rows": None}, "warns"),
        ({"gs://rows": {"roles/storage.admin": "group:lab@example.com"}}, "warns"),
        ({"project": {"projects/project/roles/own": f"serviceAccount:{ACCOUNT}"}}, "warns"),
        ({"project": {"roles/logging.logWriter": f"serviceAccount:{ACCOUNT}"}}, "refuses"),
        ({"gs://rows": {"roles/storage.admin": "user:me@example.com"}}, "refuses"),
    ],
)
def test_only_policies_that_leave_no_doubt_refuse_a_bucket(google, capsys, policies, outcome):
    google.policies = policies
    with pytest.raises(errors.TargetError if outcome == "refuses" else errors.ModelError):
        run_tuning(**settings(tiny.LLAMA_8B, data="host:gs://rows/train.jsonl"))
    assert ("may have no right to read" in capsys.readouterr().err) == (outcome == "warns")


def test_a_prebuilt_image_needs_a_repository(google, monkeypatch):
    with pytest.raises(errors.TargetError, match="needs KINETIC_BASE_IMAGE_REPO"):
        remote(abs, target=f"{URL}&image=prebuilt")(1)
    assert (jobs(), google.asked) == ([], [])
    monkeypatch.setenv("KINETIC_BASE_IMAGE_REPO", "registry.invalid/mine")
    assert targets.named(f"{URL}&image=prebuilt").place(None, None).kind == "gpu"


@pytest.mark.usefixtures("google")
def test_the_advice_to_add_a_pool_names_the_cli_that_keeps_spot_pools():
    with pytest.raises(errors.TargetError, match=r"kinetic pool add.*\n.*b6242f3"):
        targets.named(URL).place(accelerators.lookup("l4"), None)


def pod(**status):
    manifest = {"metadata": {"name": "job-a", "uid": "a"}, "spec": {}, "status": status}
    return pod_status.Pod.of(manifest, "job", 1)


@pytest.mark.parametrize(
    ("declined", "unschedulable", "expected"),
    [
        ("1 max cluster cpu limit reached", "didn't match selector", "limit on cpu, which"),
        ("2 max cluster cpu, memory limit reached", "1 Insufficient nvidia.com/gpu", "--max-cpu"),
        (
            "1 max cluster cpu limit reached, 1 max node group size reached",
            "1 Insufficient google.com/tpu",
            "another job",
        ),
    ],
)
def test_the_clusters_own_limit_is_not_taken_for_another_job(declined, unschedulable, expected):
    event = {"reason": "NotTriggerScaleUp", "message": f"pod didn't trigger scale-up: {declined}"}
    waiting = pod(conditions=[{"type": "PodScheduled", "message": unschedulable}])
    assert expected in pending_reasons.reason(SimpleNamespace(events=lambda _: [event]), [waiting])


@pytest.mark.parametrize(
    ("said", "is_final"),
    [
        ("The node was low on resource: ephemeral-storage. Threshold quantity: 10120387530.", True),
        ("Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. ", True),
        ('Container kinetic-worker exceeded its local ephemeral storage limit "1Gi". ', True),
        ("Pod was rejected: The node had condition: [DiskPressure]. ", False),
    ],
)
def test_a_pod_that_has_filled_its_disk_is_not_tried_again(said, is_final):
    failure = pod_status.loss([pod(message=said)], [], 1)
    assert (failure.may_retry, "--disk-size" in failure.message) == (not is_final, is_final)
    # Once the pod has gone, only the event is left.
    assert bool(pod_status.loss([], [{"message": said}], 1)) == is_final


def test_a_409_means_that_an_object_exists_only_if_its_reason_says_so(monkeypatch):
    def create(*reasons):
        waiting, methods = list(reasons), []

        def request(method, url, **_):
            methods.append(method)
            reason = waiting.pop(0) if waiting else None
            reply = requests.Response()
            reply.status_code = 409 if reason else 200
            reply._content = json.dumps({"reason": reason, "message": "on resourcequotas"}).encode()
            return reply

        session = SimpleNamespace(request=request, verify=True)
        kubernetes_api.Api("the cluster", session, "", dict).create(
            "/jobs", {"metadata": {"name": "a"}}
        )
        return methods

    monkeypatch.setattr(kubernetes_api, "_PAUSES", (0, 0, 0))
    assert create("AlreadyExists") == ["POST", "GET"]
    assert create("Conflict", "Conflict") == ["POST"] * 3
    with pytest.raises(kubernetes_api.RefusedError, match="on resourcequotas"):
        create("Conflict", "Conflict", "Conflict")
