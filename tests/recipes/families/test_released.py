"""Two nf4 runs of commit 19aa389, on a multimodal Qwen3.5 with experts.

That release loaded the language model alone, under other names. It neither adapted nor quantized
experts, and did both to the shared expert's gate.
"""

import json
from pathlib import Path

import pytest

from remotetune import recipes
from remotetune.recipes.models.lora import Adapter
from tests import oracles, tiny
from tests.test_released import restore


@pytest.fixture
def eval_loss(tmp_path):
    restore("hybrid-runs-1", tmp_path)
    return json.loads(Path("finished/summary.json").read_text())["eval_loss"]


def test_the_adapter_gives_its_runs_loss(eval_loss, engine):
    scores = recipes.evaluate({}, "eval.jsonl", adapter="finished", engine=engine)
    assert scores["eval_loss"] == pytest.approx(eval_loss, abs=1e-4)


def test_the_unfinished_run_ends_as_the_finished_one_did(eval_loss, engine, capsys):
    result = recipes.sft("settings.json", output="unfinished", engine=engine)
    assert "Resuming after step 2" in capsys.readouterr().err
    assert result.metrics["eval_loss"] == pytest.approx(eval_loss, abs=1e-4)
    scores = recipes.evaluate({}, "eval.jsonl", adapter=result.adapter, engine=engine)
    assert scores["eval_loss"] == pytest.approx(eval_loss, abs=1e-4)


def test_a_run_goes_on_from_the_adapter_under_the_names_that_peft_finds(eval_loss):
    model = {"adapter": "finished", "quantize": "none"}
    result = recipes.sft("settings.json", model=model, output="more")
    assert len(Adapter.load(str(result.adapter)).weights) == len(
        Adapter.load("finished/adapter").weights
    )
    adapted, tokenizer = oracles.load("model", result.adapter), oracles.tokenizer_of("model")
    expected = oracles.loss(adapted, tokenizer, tiny.ORDERS[8:10]).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-4)
