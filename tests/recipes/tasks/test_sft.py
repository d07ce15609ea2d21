import json
import math
import shutil
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import safetensors.numpy
import trl

from remotetune import errors, recipes
from remotetune.recipes.config.sections import LoraConfig
from remotetune.recipes.engines.base import Loss
from remotetune.recipes.engines.torch.engine import TorchEngine
from remotetune.recipes.files.hub import Repository
from remotetune.recipes.models.lora import Adapter
from tests import oracles, tiny
from tests.recipes.curves import column
from tests.recipes.engines import harness

TRAIN, HELD_OUT = tiny.ORDERS[:20], tiny.ORDERS[20:24]


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "gemma3_text",
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("gemma3", "qwen3")),
    ],
)
@pytest.mark.jax
def test_the_engines_agree_at_every_step_and_peft_reproduces_both(tune, checkpoint, name):
    train = {
        "steps": 20,
        "batch_size": 3,
        "learning_rate": 2e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
    }
    results = [tune(name, engine=engine, train=train, seed=3) for engine in ("torch", "jax")]
    np.testing.assert_allclose(*(column(result, "loss") for result in results), atol=1e-3, rtol=0)
    for result in results:
        assert column(result, "step") == list(range(1, 21))
        assert result.metrics["eval_loss"] < result.metrics["eval_loss_before"] - 0.3
        model = oracles.load(checkpoint(name), result.adapter)
        expected = oracles.loss(model, oracles.tokenizer_of(result.adapter), HELD_OUT).item()
        assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-3)


def test_the_curve_is_that_of_trl(tune, checkpoint, engine):
    """With weight decay, clipping and a schedule, from the same initial adapter."""
    folder = checkpoint("llama")
    lora_targets = harness.load("torch", folder).lora_targets
    Adapter.new(LoraConfig(), lora_targets, 0).save(
        Path("start"), base=Repository(folder, None), dropout=0, lora_targets=lora_targets
    )
    tokenizer = oracles.tokenizer_of(folder)
    rows = []
    for row in TRAIN:
        prompt = oracles.prompt_ids(tokenizer, row["prompt"])
        answer = [
            *tokenizer.encode(row["completion"], add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    shared = {"learning_rate": 5e-3, "weight_decay": 2.0, "max_grad_norm": 0.5}
    trainer = trl.SFTTrainer(
        peft.PeftModel.from_pretrained(
            oracles.load(folder), "start", is_trainable=True, torch_device="cpu"
        ),
        trl.SFTConfig(
            "trl",
            max_steps=8,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            lr_scheduler_type="cosine",
            train_sampling_strategy="sequential",
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to=[],
            **shared,
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.train()
    ours = tune(
        engine=engine,
        data={"shuffle": False},
        train={"steps": 8, "batch_size": 4, "warmup": 0, **shared},
    )
    for key in ("loss", "grad_norm", "learning_rate"):
        theirs = [line[key] for line in trainer.state.log_history[:8]]
        np.testing.assert_allclose(column(ours, key), theirs, atol=1e-4, rtol=0, err_msg=key)
    assert min(column(ours, "grad_norm")) > 0.5, "clipping has to act"


def test_the_end_token_is_learned_though_it_is_the_pad_token(tune, engine):
    rows = [{"prompt": row["prompt"], "completion": "Lima"} for row in TRAIN]
    result = tune(
        "llama-scaled",
        engine=engine,
        data={"path": tiny.write_rows("short.jsonl", rows), "eval": 0.1},
        train={"steps": 25, "batch_size": 2, "learning_rate": 1e-2},
        samples=None,
        sample_tokens=10,
    )
    assert [(sample.after, sample.expected) for sample in result.samples] == [("Lima", "Lima")] * 2
    assert all(len(sample.before) > 4 for sample in result.samples)


def test_a_step_that_is_not_finite_leaves_no_trace(tune, checkpoint, engine, monkeypatch):
    train = {
        "batch_size": 20,
        "learning_rate": 1e-2,
        "schedule": "constant",
        "warmup": 0,
        "micro_batch_tokens": 4096,
    }
    clean = tune(engine=engine, train={**train, "steps": 3})
    kind = type(harness.load(engine, checkpoint("llama")))
    real, weights = kind.forward_backward, iter([1, math.nan, 1, 1])
    monkeypatch.setattr(
        kind,
        "forward_backward",
        lambda self, microbatches, loss: real(
            self, microbatches, Loss(loss.formula, loss.loss_inputs * next(weights))
        ),
    )
    spoiled = tune(engine=engine, train={**train, "steps": 4})
    assert [line.get("skipped") for line in spoiled.history] == [None, True, None, None]
    assert spoiled.history[1]["grad_norm"] is None
    assert spoiled.metrics["skipped_steps"] == 1
    assert spoiled.metrics["eval_loss"] == pytest.approx(clean.metrics["eval_loss"], abs=1e-5)


def test_a_diverged_run_stops_and_says_what_to_change(tune):
    with pytest.raises(errors.TrainingError, match=r"(?s)10 steps in a row.*learning_rate"):
        tune(train={"steps": 50, "learning_rate": 1e30})
    with pytest.raises(errors.TrainingError, match="4 of 5 steps"):
        tune(train={"steps": 5, "learning_rate": 1e30})
    with pytest.raises(errors.TrainingError, match="eval rows"):
        tune(train={"steps": 1, "learning_rate": 1e30})


def test_running_out_of_device_memory_names_the_remedies(tune, monkeypatch):
    import torch

    def allocate(self, batch, weight):
        return torch.empty(2**50, device=self.network.device)

    monkeypatch.setattr(TorchEngine, "forward_backward", allocate)
    with pytest.raises(errors.TrainingError, match=r"(?s)out of memory.*micro_batch_tokens"):
        tune()


def test_only_the_named_modules_get_an_adapter(tune, checkpoint, engine):
    lora = {"rank": 2, "targets": ["v_proj", "layers.1.mlp.up_proj"]}
    result = tune(
        engine=engine, lora=lora, train={"steps": 3, "batch_size": 2, "learning_rate": 2e-2}
    )
    saved = safetensors.numpy.load_file(result.adapter / "adapter_model.safetensors")
    assert {key.split(".", 4)[4].removesuffix(".weight")[:-7] for key in saved} == {
        "0.self_attn.v_proj",
        "1.self_attn.v_proj",
        "1.mlp.up_proj",
    }
    model = oracles.load(checkpoint("llama"), result.adapter)
    expected = oracles.loss(model, oracles.tokenizer_of(result.adapter), HELD_OUT).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_an_unknown_module_is_refused_with_the_nearest(tune, engine):
    with pytest.raises(errors.ConfigError, match="Did you mean 'q_proj'"):
        tune(engine=engine, lora={"targets": ["q_prj"]})


@pytest.mark.jax
def test_a_run_continues_from_the_other_engines_adapter(tune, checkpoint):
    tiny.tokenizer(
        tiny.CHATML.replace("assistant\n", "model\n").replace(
            "m['role']", "m['role'].replace('assistant', 'model')"
        )
    ).save_pretrained("other")
    first = tune(
        engine="torch",
        model={"tokenizer": "other"},
        lora={"rank": 4},
        train={"steps": 3, "learning_rate": 1e-2},
    )
    second = tune(engine="jax", model={"adapter": first.adapter})
    assert second.metrics["eval_loss_before"] == pytest.approx(first.metrics["eval_loss"], abs=1e-5)
    model = {"name": checkpoint("llama"), "dtype": "float32"}
    measured = recipes.evaluate(model, "eval.jsonl", adapter=second.adapter)
    assert measured == {
        "eval_loss": pytest.approx(second.metrics["eval_loss"], abs=1e-5),
        "eval_rows": 4,
    }
    with pytest.raises(errors.ConfigError, match="has 4"):
        tune(model={"adapter": first.adapter}, lora={"rank": 8})
    with pytest.raises(errors.ModelError, match="does not fit"):
        tune("qwen3", model={"adapter": first.adapter})


def test_an_adapter_that_is_not_plain_lora_is_refused(tune, checkpoint):
    oracles.train_adapter(checkpoint("llama"), "dora", TRAIN[:1], use_dora=True)
    oracles.train_adapter(checkpoint("llama"), "norms", TRAIN[:1], modules_to_save=["norm"])
    for adapter, found in (("dora", "use_dora"), ("norms", "norm.weight")):
        with pytest.raises(errors.ModelError, match=found):
            tune(model={"adapter": adapter})


def test_rows_whose_answer_is_cut_off_are_counted_and_all_is_a_refusal(tune, capsys):
    rows = [
        *TRAIN[:3],
        {"prompt": "word " * 99, "completion": "a"},
        {"prompt": "a", "completion": "b " * 99},
    ]
    result = tune(data={"path": tiny.write_rows("long.jsonl", rows), "max_length": 90})
    assert [result.metrics[key] for key in ("train_rows", "dropped_rows", "truncated_rows")] == [
        4,
        1,
        1,
    ]
    assert all(map(math.isfinite, column(result, "loss")))
    assert "long.jsonl, line 4" in capsys.readouterr().err
    with pytest.raises(errors.DataError, match=r"(?s)all 20 training rows.*max_length"):
        tune(data={"max_length": 5})


def test_text_rows_learn_every_token(tune, checkpoint):
    import torch

    text = TRAIN[0]["prompt"]
    data = tiny.write_rows("text.jsonl", [{"text": text}])
    result = tune(data={"path": data, "eval": data}, samples=None, sample_tokens=2)
    ids = torch.tensor([[*oracles.tokenizer_of(checkpoint("llama")).encode(text), 2]])
    expected = oracles.load(checkpoint("llama"))(ids, labels=ids).loss.item()
    assert result.metrics["eval_loss_before"] == pytest.approx(expected, abs=1e-5)
    assert result.samples[0].prompt + result.samples[0].expected == text


def test_the_output_folder_holds_what_the_result_says(tune):
    result = tune(
        output="run", train={"epochs": 1.5, "batch_size": 6, "eval_every": 4}, env={"A": "b"}
    )
    assert result.output == Path("run").absolute()
    assert sorted(path.name for path in result.output.iterdir()) == [
        *("adapter", "best", "config.json", "metrics.jsonl"),
        *("report.html", "samples.json", "summary.json"),
    ]
    assert json.loads(Path("run/summary.json").read_text()) == result.metrics
    assert [line["step"] for line in result.history if "eval_loss" in line] == [4, 6]
    assert column(result, "elapsed") == sorted(column(result, "elapsed"))
    assert result.metrics["train_loss"] == pytest.approx(np.mean(column(result, "loss")))
    assert result.metrics["peak_memory_bytes"] > result.metrics["weight_bytes"] > 0
    config = json.loads(Path("run/config.json").read_text())
    assert (config["format_version"], config["engine"], config["lora"]["alpha"]) == (1, "torch", 32)
    assert config["versions"]["peft"] == peft.__version__
    assert "env" not in config
    assert f"{result.metrics['eval_loss']:.4f} after" in (result.adapter / "README.md").read_text()
    assert (
        peft.AutoPeftModelForCausalLM.from_pretrained(result.adapter).peft_config["default"].r == 16
    )


def test_a_finished_run_is_returned_and_never_overwritten(tune):
    first = tune(output="run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert tune(output="run", data={"packing": "none"}, lora={"alpha": 32}) == first
    with pytest.raises(errors.OutputError, match=r"train\.steps: 2 there, 3 now"):
        tune(output="run", train={"steps": 3, "batch_size": 2})
    with pytest.raises(errors.OutputError, match=r"data\.path: 'content "):
        tune(output="run", data={"path": "eval.jsonl"})
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_other_weights_in_the_same_folder_are_another_run(tune, checkpoint):
    model = {"name": shutil.copytree(checkpoint("llama"), "model")}
    first = tune(output="run", model=model)
    again = recipes.sft("run/config.json", output="again")
    assert column(again, "loss") == pytest.approx(column(first, "loss"))
    shutil.copytree(checkpoint("llama-scaled"), "model", dirs_exist_ok=True)
    with pytest.raises(errors.OutputError, match=r"model\.files"):
        tune(output="run", model=model)


def test_an_unfinished_run_is_set_aside_and_each_step_is_logged_once(tune):
    first = tune(output="run")
    Path("run/summary.json").unlink()
    assert column(tune(output="run"), "loss") == pytest.approx(column(first, "loss"))
    assert Path("run/interrupted-1/adapter/adapter_model.safetensors").exists()
