import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

import remotetune
from remotetune import jobs, recipes, run_tuning
from remotetune.display.text import as_text
from tests import kernel, oracles, programs, runs, tiny
from tests.execution.conftest import SCHEDULED
from tests.recipes.curves import assert_same_curve


@pytest.mark.xdist_group("tuning")
def test_a_laptop_with_the_core_alone_tunes_the_real_model_over_ssh():
    interpreter = programs.core_only_python()
    script = """
        import importlib.util, json, os
        from remotetune import remote, run_tuning

        assert not any(map(importlib.util.find_spec, ["torch", "jax", "transformers"]))
        assert not remote(os.path.exists, target="ssh://gpubox", accelerator="cpu")(os.getcwd())
        result = run_tuning(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            data={"path": "orders.jsonl", "eval": 0.25},
            train={"steps": 4, "batch_size": 4, "learning_rate": 2e-3},
            samples=[],
            output="run",
            target="ssh://gpubox",
            accelerator="cpu",
            capture_env_vars=["MY_TOKEN"],
            env={"OMP_NUM_THREADS": "1"},  # On busy cores, threads spin while they wait.
        )
        print(json.dumps(result.metrics))
    """
    programs.write({"app/main.py": script})
    tiny.write_rows("app/orders.jsonl", tiny.ORDERS[:16])
    # Not HF_TOKEN, since the hub would refuse a made-up one.
    environ = os.environ | {"MY_TOKEN": f"{programs.SECRET_PREFIX}1234"}
    printed = programs.python("main.py", interpreter=interpreter, cwd="app", env=environ)
    metrics = json.loads(printed.splitlines()[-1])
    assert metrics["eval_loss"] < metrics["eval_loss_before"]

    # The adapter is here, and gives the loss that the host reported.
    held_out = json.loads(Path("app/run/config.json").read_text())["held_out_rows"]
    rows = tiny.write_rows("eval.jsonl", [tiny.ORDERS[index] for index in held_out])
    here = recipes.evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", rows, adapter="app/run/adapter")
    assert here["eval_loss"] == pytest.approx(metrics["eval_loss"], abs=1e-4)


@pytest.mark.xdist_group("tuning")
def test_a_metric_from_a_notebooks_cell_scores_a_run_over_ssh(checkpoint):
    shutil.copytree(checkpoint("llama"), "model")
    rows = [row | {"bonus": number} for number, row in enumerate(tiny.ORDERS[:10])]
    data = {"path": rows[:8], "eval": rows[8:]}
    with kernel.started() as notebook:
        notebook.run("""
            import os, remotetune
            HERE = os.getcwd()

            async def length(completions, bonus, **columns):
                is_there = not os.path.exists(HERE)
                return [(len(text) + more) * is_there for text, more in zip(completions, bonus)]
        """)
        cell = notebook.run(f"""
            remotetune.run_tuning(
                model="model", data={data!r}, train={{"steps": 2, "learning_rate": 0.02}},
                metrics=[length, "chrf"], metric_tokens=6, samples=[], output="run",
                target="ssh://gpubox", accelerator="cpu", env={{"OMP_NUM_THREADS": "1"}},
            )
        """)
    answers = oracles.answers("model", [row["prompt"] for row in rows[8:]], 6, "run/best")
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["eval_length"] == (len("".join(answers)) + 8 + 9) / 2
    assert summary["metric_errors"] == {}
    assert "Eval length" in cell.drawings[-1]["text/html"]


def test_a_reward_from_a_notebooks_cell_that_fails_over_ssh_is_fixed_and_goes_on(checkpoint):
    shutil.copytree(checkpoint("llama"), "model")
    reward = """
        async def length(completions, trainer_state, **columns):
            assert trainer_state.global_step != {}, "Not this step"
            return list(map(len, completions))
    """
    call = f"""
        import remotetune
        try:
            remotetune.run_tuning(
                task="grpo", model="model", data={tiny.ORDERS[:4]!r}, rewards=[length],
                grpo={{"max_completion_length": 4}}, train={{"steps": 3, "batch_size": 2}},
                target="ssh://gpubox", accelerator="cpu", env={{"OMP_NUM_THREADS": "1"}},
                samples=[], output="run",
            )
        except remotetune.errors.RewardError:
            pass
    """
    with kernel.started() as notebook:
        for failing_step, is_finished in ((2, False), (1, True)):
            notebook.run(reward.format(failing_step))
            cell = notebook.run(call)
            assert Path("run/summary.json").exists() == is_finished
    assert "Reward" in cell.drawings[-1]["text/html"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "url",
    [
        pytest.param(url, id=name, marks=pytest.mark.xdist_group(name))
        for name, url in {"ssh": "ssh://gpubox", **SCHEDULED}.items()
    ],
)
def test_a_model_is_sampled_talked_to_merged_and_exported_on_each_target(checkpoint, url):
    target = url.format_map(os.environ)
    folder, where = checkpoint("llama"), {"target": target, "accelerator": "cpu"}
    oracles.train_adapter(folder, "peft", tiny.ORDERS[:2])
    [expected] = oracles.answers(folder, ["Hi"], 6, "peft")
    assert remotetune.sample({}, ["Hi"], adapter="peft", max_new_tokens=6, **where) == [expected]
    flags = ("--adapter", "peft", "--max-new-tokens", 6, "--target", target)
    done = programs.command("chat", *flags, "--accelerator", "cpu", input="Hi\n")
    assert done.stdout == f"{as_text(expected)}\n\n", done.stderr
    merged = remotetune.merge({}, "peft", "merged", **where)
    assert oracles.answers(merged, ["Hi"], 6) == [expected]
    there = remotetune.export({}, "peft", "there.gguf", **where)
    assert there.read_bytes() == recipes.export({}, "peft", "here.gguf").read_bytes()


@pytest.mark.xdist_group("ssh")
@pytest.mark.thorough
def test_a_run_sharded_over_two_ssh_hosts_outlives_a_sigterm_on_the_second(checkpoint, hosts):
    shutil.copytree(checkpoint("llama"), "model")
    train = {"steps": 40, "save_every": "1h"}
    settings = runs.settings("model", model={"quantize": "nf4"}, train=train, engine="torch")
    where = {"target": "ssh://gpubox,box1", "accelerator": "cpu", "retries": 1}
    job = run_tuning.submit(**settings, **where, mesh={"fsdp": 2}, output="run")
    here = recipes.sft(**settings)
    programs.eventually(lambda: any("step 1/40" in line for line in job.logs()), seconds=300)
    pids = subprocess.check_output(["ip", "netns", "pids", hosts["box1"].namespace]).split()
    for pid in map(int, pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            if re.search(rf"host.worker.*{job.id}", str(psutil.Process(pid).cmdline())):
                os.kill(pid, signal.SIGTERM)
    there = job.result()
    log = "\n".join(job.logs())
    assert "fsdp=2, tp=1, on 2 devices of 2 hosts" in log
    assert re.search(r"(?s)saved after step (\d+)\..*Resuming after step \1\.", log)
    assert_same_curve(there, here, 1e-4, keys=["loss"])


@pytest.mark.xdist_group("slurm")
@pytest.mark.thorough
def test_a_model_folder_travels_and_gives_the_run_made_here(checkpoint):
    shutil.copytree(checkpoint("llama"), "model")
    settings = {
        "model": {"name": "model", "tokenizer": "model", "quantize": "nf4"},
        "data": {"path": tiny.write_rows("train.jsonl", tiny.ORDERS[:10]), "eval": 0.2},
        "train": {"steps": 3, "batch_size": 2, "learning_rate": 1e-2},
        "samples": [],
        "engine": "jax",
    }
    there = run_tuning(**settings, output="run", target="slurm://login", accelerator="cpu")
    here = recipes.sft(**settings)
    assert there.metrics["eval_loss"] == pytest.approx(here.metrics["eval_loss"], abs=1e-5)
    stored = json.loads((there.adapter / "adapter_config.json").read_text())
    assert stored["base_model_name_or_path"] == str(Path("model").absolute())
    assert recipes.sft(**settings, output="run") == there


@pytest.mark.xdist_group("gke-nodes")
@pytest.mark.parametrize(
    ("accelerator", "hosts"),
    [pytest.param("tpu-v5litepod", 1, marks=pytest.mark.thorough), ("tpu-v4-16", 2)],
)
def test_gemma_is_tuned_with_nf4_on_a_slice_and_the_adapter_comes_back(
    checkpoint, gke, accelerator, hosts
):
    shutil.copytree(checkpoint("gemma3_text"), "model")
    settings = {
        "model": {"name": "model", "quantize": "nf4"},
        "data": {"path": tiny.write_rows("train.jsonl", tiny.ORDERS[:10]), "eval": 0.2},
        "train": {"steps": 3, "batch_size": 4, "learning_rate": 1e-2},
        "samples": [],
    }
    there = run_tuning(**settings, output="run", target=gke.url, accelerator=accelerator)
    [job] = jobs()
    assert there.metrics["engine"] == "jax"
    assert any("devices of 2 hosts" in line for line in job.logs()) == (hosts == 2)
    assert there.metrics["eval_loss"] < there.metrics["eval_loss_before"]

    # The adapter is the one that the same run makes here, on one host.
    here = recipes.sft(**settings, engine="jax")
    assert there.metrics["eval_loss"] == pytest.approx(here.metrics["eval_loss"], abs=1e-4)
    theirs, ours = (load_file(run.adapter / "adapter_model.safetensors") for run in (there, here))
    assert theirs.keys() == ours.keys()
    for name in ours:
        assert theirs[name] == pytest.approx(ours[name], abs=1e-3)
    gke.assert_nothing_is_left(job)
