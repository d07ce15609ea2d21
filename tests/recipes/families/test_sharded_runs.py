"""dp and fsdp give the run of one device."""

import pytest

from tests import runs
from tests.recipes.distributed.test_sharded_runs import (
    CHECKPOINTING,
    EVERY_WEIGHT,
    SAMPLES,
    compare,
    share_on_a_device,
)
from tests.recipes.families import matrix

pytestmark = pytest.mark.long

HARDWARE = {"torch": {"hosts": 2, "accelerator": "cpu"}, "jax": {"accelerator": "l4x2"}}


def test_experts_and_shared_keys_are_sharded(checkpoint, engine):
    def settings(name, **more):
        return runs.settings(checkpoint(name), engine=engine, **SAMPLES, **more)

    train = CHECKPOINTING | {"steps": 3}
    cases = [
        (settings("qwen3_5_moe", model={"quantize": "nf4"}, train=train), {"dp": 2}, {"fsdp": 2}),
        (settings("gemma4", model={"add_tokens": ['"item"']}, train=train), {"fsdp": 2}),
    ]
    assert max(map(share_on_a_device, compare(cases, **HARDWARE[engine]))) < 0.55


@pytest.mark.thorough
@pytest.mark.parametrize("name", matrix.EVERY)
def test_every_family_on_dp_and_fsdp(checkpoint, engine, name):
    def settings(task="sft", train=(), **more):
        train = {"steps": 3, **dict(train)}
        return runs.settings(checkpoint(name), task, engine=engine, train=train, **more)

    cases = [
        (settings(**SAMPLES), {"fsdp": 2}, {"dp": 2}),
        (settings("dpo", CHECKPOINTING, model={"quantize": "nf4"}, **SAMPLES), {"fsdp": 2}),
        (settings(**EVERY_WEIGHT), {"fsdp": 2}),
    ]
    compare(cases, **HARDWARE[engine])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["ministral3", "mistral3"])
def test_ministral_takes_tp_and_pp_on_torch(checkpoint, name):
    settings = runs.settings(checkpoint(name), engine="torch", train={"steps": 3}, **SAMPLES)
    compare([(settings, {"tp": 2}), (settings, {"pp": 2})], **HARDWARE["torch"])
