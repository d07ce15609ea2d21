"""What only a GPU can show. The other tests use a GPU too, where there is one."""

import pytest
import torch

from remotetune import accelerators, remote, run_tuning
from remotetune.execution.host.hardware import find_chips
from remotetune.recipes.engines.torch import flex
from tests import programs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def test_tensors_and_modules_come_back_on_a_caller_without_a_gpu(monkeypatch):
    job = remote(
        lambda: (torch.ones(2, device="cuda").bfloat16(), torch.nn.Linear(2, 2).cuda())
    ).submit()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = (
        "import sys, remotetune as r; t, m = r.attach(sys.argv[1]).result(); print(t.device, "
        "m(t.float()).requires_grad)"
    )
    assert programs.python("-c", code, job.id) == "cpu True"


def test_a_run_takes_the_named_gpu_and_bfloat16(checkpoint):
    chip = find_chips()[0]
    name = next(entry.name for entry in accelerators.catalogue() if entry.family in chip.families)
    result = run_tuning(model=checkpoint("llama"), accelerator=name, sample_tokens=4)
    assert result.metrics["device"] == chip.name
    assert result.metrics["eval_loss"] < result.metrics["eval_loss_before"]
    assert ('"bfloat16"' in (result.output / "config.json").read_text()) == (
        torch.cuda.get_device_capability() >= (8, 0)
    )
    assert remote(lambda: torch.cuda.is_available(), accelerator="cpu")() is False


def test_flex_attention_compiles_and_agrees_with_plain_attention():
    assert flex._kernel((9, 3, 64), 0.125, torch.float16, torch.device("cuda", 0))
