"""What needs no cluster: the meaning of a gke:// URL, and of an accelerator's name there."""

import re

import pytest

from remotetune import accelerators, errors
from remotetune.execution import targets
from remotetune.execution.jobs.options import Options
from remotetune.execution.targets.gke.accelerators import shape_of
from remotetune.execution.targets.gke.kinetic_imports import kinetic
from tests import programs

# From GKE's documentation: each family's label.
TPU_LABELS = {
    "v3": "tpu-v3-slice",
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}
LACKING = r"tpu-v2-.*|tpu7x-.*|tpu-v5p-(8|\d{3,})|tpu-v6e-(1|4|32|64|128|256)|a10g|l40s|h200|b200"


@pytest.mark.parametrize(
    ("name", "label", "topology", "chips_per_host", "hosts"),
    [
        ("tpu-v5litepod", "tpu-v5-lite-podslice", "2x2", 4, 1),
        ("tpu-v5e-1", "tpu-v5-lite-podslice", "1x1", 1, 1),
        ("tpu-v5e-8", "tpu-v5-lite-podslice", "2x4", 8, 1),
        ("tpu-v5e-16", "tpu-v5-lite-podslice", "4x4", 4, 4),
        ("tpu-v3-8", "tpu-v3-device", "2x2", 4, 1),
        ("tpu-v3-32", "tpu-v3-slice", "4x4", 4, 4),
        ("tpu-v4-8", "tpu-v4-podslice", "2x2x1", 4, 1),
        ("tpu-v5p-16", "tpu-v5p-slice", "2x2x2", 4, 2),
        ("tpu-v5p-64", "tpu-v5p-slice", "2x4x4", 4, 8),
        ("tpu-v6e-8", "tpu-v6e-slice", "2x4", 4, 2),
        ("t4", "nvidia-tesla-t4", None, 1, 1),
        ("a100x16", "nvidia-tesla-a100", None, 16, 1),
        ("a100-80gbx2", "nvidia-a100-80gb", None, 2, 1),
        ("h100x8", "nvidia-h100-80gb", None, 8, 1),
    ],
)
def test_a_name_gives_gkes_labels(name, label, topology, chips_per_host, hosts):
    shape = shape_of(accelerators.lookup(name))
    fields = shape.pod_fields(spot=False)
    assert list(fields["node_selector"].values()) == list(filter(None, [label, topology]))
    resource = "google.com/tpu" if topology else "nvidia.com/gpu"
    assert (fields["resource_limits"], shape.hosts) == ({resource: str(chips_per_host)}, hosts)


@pytest.mark.parametrize("entry", accelerators.catalogue()[1:], ids=lambda entry: entry.name)
def test_each_name_of_the_catalogue_gets_its_chips_or_names_others_that_do(entry):
    if re.fullmatch(LACKING, entry.name):
        with pytest.raises(errors.TargetError, match="cannot provide") as caught:
            shape_of(entry)
        offered = str(caught.value).rpartition(": ")[2].split(", ")
        kinds = [shape_of(accelerators.lookup(name)).accelerator.kind for name in offered]
        assert kinds == [entry.kind] * 3
        return
    shape = shape_of(entry)
    fields = shape.pod_fields(spot=True)
    [each] = fields["resource_limits"].values()
    assert int(each) * shape.hosts == entry.chips
    assert shape.hosts == (2 if entry.name == "tpu-v6e-8" else entry.hosts)
    label, *rest = fields["node_selector"].values()
    assert rest == [*filter(None, [entry.topology]), "true"]
    if entry.kind == "gpu":
        assert entry.family in label
    elif entry.name != "tpu-v3-8":
        assert label == TPU_LABELS[entry.family]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("h200x4", "h100x4"),
        ("h100x3", "h100x4"),
        ("tpu-v5p-8", "tpu-v5p-16"),
        ("tpu-v2-8", "tpu-v5e-4"),
    ],
)
def test_a_refusal_leads_with_the_nearest(name, nearest):
    with pytest.raises(errors.TargetError, match=f"that it can: {nearest},"):
        shape_of(accelerators.lookup(name))


@pytest.mark.parametrize(
    "name",
    """gpu tpu cpu cpu:8 gpu:1 gpu:4 gpu-8 gpu:16 tpu:1 tpu:4 tpu:8 tpu:16 tpu:32 tpu:256 l4 gpu-l4
    gpu:a100x4 gpu:nvidia-tesla-t4 nvidia-h100-80gb v5litepod tpu:v5e-16 v5litepod-2x4 tpu-v6e-8
    v3 v4 v4-2x2x2 tpu-v5p-2x2x4 l4:spot tpu-v5e-4:spot""".split(),  # noqa: SIM905
)
def test_kinetics_names_mean_the_same_here_unless_they_count_chips_of_two_cores(name):
    parse, options = kinetic("core.accelerators").parse_accelerator, Options(accelerator=name)
    shape = shape_of(options.resolved_accelerator())
    assert parse(shape.kinetic_name, spot=options.wants_spot()) == parse(name)


def test_an_option_of_kinetics_says_what_takes_its_place():
    with pytest.raises(errors.ConfigError, match=r"gke://\?image="):
        Options().updated(container_image="prebuilt")


def test_kinetics_variables_and_profile_fill_in_the_target(monkeypatch, tmp_path):
    monkeypatch.setenv("KINETIC_PROFILES_FILE", str(tmp_path / "profiles.json"))
    programs.write({".env": "KINETIC_PROJECT=mine"})
    assert targets.choose(None).name == "gke://mine/us-central1-a/kinetic-cluster"
    profiles = kinetic("cli.profiles")
    profiles.upsert_profile(profiles.Profile("work", "theirs", "europe-west4-b", "big", "default"))
    monkeypatch.setenv("KINETIC_PROFILE", "work")
    assert (
        targets.choose("gke://?image=prebuilt").name
        == "gke://mine/europe-west4-b/big?image=prebuilt"
    )
    assert targets.choose("gke://a/b/c").name == "gke://a/b/c"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("gke://", "names no project"),
        ("gke://a/b/c/d", "not a valid target"),
        ("gke://a/b/c?patience=1h", "whole number of seconds"),
        ("gke://a/b/c?namespce=x", "Did you mean 'namespace'"),
        ("gke://a/b/--help", "cannot be the name of a cluster"),
        ("gke://a/b/c?bucket=gs://mine/folder", "cannot be the name of a bucket"),
    ],
)
def test_a_malformed_target_is_explained(url, message, monkeypatch, tmp_path):
    monkeypatch.setenv("KINETIC_PROFILES_FILE", str(tmp_path / "profiles.json"))
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT", raising=False)
    with pytest.raises(errors.TargetError, match=message):
        targets.named(url)


def test_kinetic_is_loaded_only_when_needed_and_leaves_logging_alone():
    code = """if True:
        import logging, sys
        from remotetune.execution import targets

        root = logging.getLogger()
        targets.named("gke://a/b/c")
        print("kinetic" in sys.modules, root.handlers, root.level)
        targets.named("gke://a")
        print("kinetic" in sys.modules, root.handlers, root.level)
    """
    assert programs.python("-c", code).splitlines() == ["False [] 30", "True [] 30"]
