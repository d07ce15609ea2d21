"""A GPU that really runs out of memory, under a limit that the plan does not know of."""

import gc
import json

import numpy as np
import pytest
import torch
import transformers

from remotetune import errors, recipes
from remotetune.recipes.engines.torch.modules import kernels
from tests import tiny
from tests.recipes.curves import assert_same_curve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

SHAPE = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 4096,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
}


@pytest.fixture
def run(monkeypatch):
    """Its activations outweigh all else. It compiles nothing: flex attention needs 16 bits."""
    monkeypatch.setattr(kernels, "_FEWEST_ROWS", 10**9)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    draw = np.random.default_rng(0)
    rows = [{"text": "".join(draw.choice(list("~^|`"), 500))} for _ in range(24)]

    def limited(limit=None, **train):
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(limit / total if limit else 1.0, 0)
        return recipes.sft(
            model={"name": "model", "dtype": "float32"},
            data={"path": rows, "eval": 0.3},
            train={"steps": 2, "learning_rate": 1e-4, "micro_batch_tokens": 4096, **train},
            engine="torch",
            device="cuda:0",
            samples=[],
        )

    yield limited
    torch.cuda.set_per_process_memory_fraction(1.0, 0)


def test_a_step_is_taken_again_with_less_and_gives_the_same_curve(run, capsys):
    free = run()
    stored = json.loads((free.output / "config.json").read_text())
    assert stored["train"]["gradient_checkpointing"] is False
    assert "ran out of memory" not in capsys.readouterr().err
    held, peak = (free.metrics[f"{x}_bytes"] for x in ("memory_after", "peak_memory"))

    for share, train, remedy in [
        (0.45, {"gradient_checkpointing": False}, "microbatches of up to"),
        (0.2, {}, "gradient checkpointing"),
    ]:
        short = run(held + share * (peak - held), **train)
        assert f"goes on with {remedy}" in capsys.readouterr().err
        assert_same_curve(short, free, 1e-3)
        # A failed try has left nothing behind.
        assert short.metrics["memory_after_bytes"] < held + 0.02 * (peak - held)

    with pytest.raises(errors.TrainingError, match="ran out of memory"):
        run(held + 0.08 * (peak - held), gradient_checkpointing=False)
