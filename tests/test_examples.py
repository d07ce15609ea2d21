"""Runs the scripts in recipes/, on a tiny model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import boto3
import fsspec
import mlflow
import numpy as np
import pytest

from remotetune import jobs, recipes
from tests import oracles, programs, tiny

pytestmark = pytest.mark.long

RECIPES = Path(__file__).parents[1] / "recipes"
CHATS = [
    {
        "messages": [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]
    }
    for row in tiny.ORDERS[:20]
]


def test_tune_and_ask(checkpoint, monkeypatch):
    monkeypatch.setenv("REMOTETUNE_TRAIN__STEPS", "4")
    first_line = programs.python(RECIPES / "tune_and_ask.py", checkpoint("llama")).splitlines()[0]
    before, after = map(float, first_line.removeprefix("Eval loss:").split("->"))
    assert after < before


def test_sweep(checkpoint):
    printed = programs.python(
        RECIPES / "sweep.py", tiny.write_rows("a.jsonl", tiny.ORDERS[:20]), checkpoint("llama")
    )
    slow, fast = (
        float(line.split()[-1]) for line in printed.splitlines() if line.startswith("Learning")
    )
    assert fast < slow


def test_rehearse_a_slice():
    assert programs.python(RECIPES / "rehearse_a_slice.py").endswith("The slice has 8 chips.")


@pytest.fixture
def simulate(monkeypatch):
    monkeypatch.setenv("REMOTETUNE_TARGET", "simulate")

    def run(script, *arguments, **variables):
        done = subprocess.run(
            [sys.executable, RECIPES / script, *map(str, arguments)],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def falls(printed, what):
    before, after = map(float, re.search(rf"{what}: ([\d.]+) -> ([\d.]+)", printed).groups())
    return after < before


def test_gemma_qlora_tpu(simulate, checkpoint):
    done = simulate("gemma_qlora_tpu.py", "--model", checkpoint("gemma3_text"), "--steps", 4)
    assert "The mesh is dp=1, fsdp=2, tp=2" in done.stderr
    assert falls(done.stdout, "Eval loss")
    assert done.stdout.count("after: ") == 2
    assert float(re.search(r"Memory per chip: ([\d.]+)", done.stdout)[1]) > 0
    assert list(Path("outputs").glob("*/wandb/offline-run-*/*.wandb"))


def test_sft_cluster_job(simulate, checkpoint, bucket, mlflow_server):
    folder, store = checkpoint("llama"), fsspec.filesystem("s3")
    rows = [
        {"text": tiny.tokenizer().apply_chat_template(r["messages"], tokenize=False)} for r in CHATS
    ]
    store.put_file(tiny.write_rows("rows.jsonl", rows), f"{bucket}/rows.jsonl")
    variables = {
        "MODEL": folder,
        "DATA_URL": f"{bucket}/rows.jsonl",
        "OUTPUT_URL": f"{bucket}/run",
        "REGISTER_AS": "from-a-cluster",
        "MLFLOW_TRACKING_URI": mlflow_server,
        "REMOTETUNE_TRAIN__STEPS": "3",
        "REMOTETUNE_MODEL__DTYPE": "float32",
    }
    assert "Trained for 3 steps" in simulate("sft_cluster_job.py", **variables).stdout
    store.invalidate_cache()
    store.get(f"{bucket}/run", "fetched", recursive=True)
    stored, summary = (
        json.loads(Path("fetched", n).read_text()) for n in ("config.json", "summary.json")
    )
    held_out = [tiny.ORDERS[index] for index in stored["held_out_rows"]]
    loss = oracles.loss(
        oracles.load("fetched/merged"), oracles.tokenizer_of("fetched/merged"), held_out
    )
    assert summary["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert mlflow.MlflowClient(mlflow_server).search_model_versions("name = 'from-a-cluster'")
    assert "Nothing is trained again" in simulate("sft_cluster_job.py", **variables).stderr


def test_sharded_jax_lora(simulate, checkpoint):
    data = tiny.write_rows("chats.jsonl", CHATS[:17])
    done = simulate("sharded_jax_lora.py", data, "--model", checkpoint("qwen3"), "--steps", 3)
    assert "The mesh is dp=2, fsdp=2, tp=2" in done.stderr
    assert "bfloat16 weights" in done.stderr
    assert falls(done.stdout, "Loss")
    assert Path("outputs/sharded-lora/checkpoints/step-000003/state.json").exists()


def test_grpo_word_problems(simulate, checkpoint):
    flags = "--model", checkpoint("llama"), "--steps", 1, "--tokens", 4
    done = simulate("grpo_word_problems.py", *flags, REMOTETUNE_DATA__EVAL="0.004")
    assert "on 4 devices" in done.stderr
    assert re.search(r"Eval reward: [\d.]+ -> ", done.stdout)
    assert "Step 1: A stall has" in Path(done.stdout.split()[-1]).read_text()


def test_own_loop(simulate, checkpoint):
    printed = simulate("own_loop.py", "--model", checkpoint("llama"), "--steps", 3).stdout
    assert "step 3: " in printed
    assert len(recipes.sample({}, "Hi", adapter=printed.split()[-1], max_new_tokens=1)) == 1


def test_dpo_sagemaker(simulate, checkpoint, bucket):
    assert falls(simulate("dpo_sagemaker.py", "--model", checkpoint("llama")).stdout, "Loss")
    assert (jobs()[0].download("got") / "output/model.tar.gz").is_file()

    flags = ("--image", "image", "--role", "arn:aws:iam::123456789012:role/tuning")
    done = simulate(
        "dpo_sagemaker.py", *flags, "--data", f"{bucket}/in", "--output", f"{bucket}/out"
    )
    job = boto3.client("sagemaker").describe_training_job(TrainingJobName=done.stdout.split()[-1])
    assert job["HyperParameters"]["dpo_loss_type"] == '"sigmoid"'


@pytest.mark.parametrize(
    ("config", "name", "saved"),
    [("classifier", "distilbert", "adapter"), ("full_tuning", "llama", "model")],
)
def test_from_yaml(simulate, checkpoint, monkeypatch, config, name, saved):
    monkeypatch.setenv("REMOTETUNE_MODEL", checkpoint(name))
    path = RECIPES / f"{config}.yaml"
    done = simulate("from_yaml.py", path)
    assert "on 2 devices of 2 hosts" in done.stderr
    assert done.stdout.endswith(f"/{saved}\n")
    epochs = np.array(re.findall(r"rate (\S+), loss ([\d.]+)", done.stdout), float)
    np.testing.assert_allclose(epochs[1:, 0] / epochs[:-1, 0], 0.85, atol=0.01)
    alone = (recipes.classify if config == "classifier" else recipes.sft)(path)
    expected = [line["eval_loss"] for line in alone.history if "eval_loss" in line]
    np.testing.assert_allclose(epochs[:, 1], expected, atol=1e-3)
