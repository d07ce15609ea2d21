import json
import subprocess
import sys
from pathlib import Path

import pytest

from remotetune import attach, context, remote
from remotetune.cli import main
from remotetune.cli.settings import take_settings
from remotetune.recipes.config.loading import from_text, resolve
from tests import programs, servers


@pytest.mark.long
def test_the_built_in_example_teaches_the_real_model_json_which_its_export_writes_too():
    """A shorter form of `make demo`."""
    flags = (
        "--train.steps 6 --train.batch_size 4 --train.learning_rate 2e-3 --data.eval 0.01 "
        "--sample_tokens 40"
    )
    done = subprocess.run(
        [sys.executable, "-m", "remotetune", "tune", "--json", *flags.split()],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["metrics"]["eval_loss"] < 0.2 * result["metrics"]["eval_loss_before"]
    assert len(result["samples"]) == 3
    for sample in result["samples"]:
        assert not sample["before"].startswith("{")
        assert json.loads(sample["after"])["city"] == json.loads(sample["expected"])["city"]
    assert (
        len(json.loads(Path(result["output"], "config.json").read_text())["model"]["revision"])
        == 40
    )
    assert main(["export", "--adapter", result["best"], "--output", "q8_0.gguf"]) == 0
    with servers.llama_cpp(Path("q8_0.gguf")) as server:
        served = [server.answer(sample["prompt"], max_tokens=40) for sample in result["samples"]]
    assert served == [sample["after"] for sample in result["samples"]]


@pytest.mark.long
def test_a_detached_run_is_followed_and_downloaded(checkpoint, capsys):
    settings = 'output = "run"\nsamples = ["Hi"]\n[train]\nsteps = 9'
    programs.write({"run.toml": f'model = "{checkpoint("llama")}"\n{settings}'})
    command = ["tune", "run.toml", "--train.steps", "2", "--sample_tokens=2"]
    assert main([*command, "--detach"]) == 0
    job_id = capsys.readouterr().out.strip()
    assert main(["logs", "-f", job_id]) == main(["download", job_id]) == main(command) == 0
    printed = capsys.readouterr().out
    assert all(
        text in printed
        for text in ("step 2/2", "Prompt  Hi", "Eval loss", "Peak memory", "run/adapter")
    )


def test_flags_become_settings():
    words = [
        *(
            "tune",
            "--model",
            "m",
            "--model.quantize=nf4",
            "--train.gradient-checkpointing",
            "a.toml",
        ),
        *(
            "--data.shuffle",
            "false",
            "--data",
            "d",
            "--data.eval",
            "0.2",
            "--data.columns.prompt",
            "mr",
        ),
        *("--data.system", "[be brief]", "--samples", "a, b", "--samples", "c", "--json"),
        *("--lora.targets", "q_proj,v_proj", "--env.MODE", "1"),
    ]
    config = resolve(None, from_text(take_settings(words)))
    assert words == ["tune", "a.toml", "--json"]
    assert (config.model.name, config.model.quantize, config.train.gradient_checkpointing) == (
        "m",
        "nf4",
        True,
    )
    assert (config.data.shuffle, config.data.eval, config.data.columns) == (
        False,
        0.2,
        {"prompt": "mr"},
    )
    assert (config.data.system, config.samples) == ("[be brief]", ("a, b", "c"))
    assert (config.lora.targets, config.env) == (("q_proj", "v_proj"), {"MODE": "1"})
    assert resolve(None, from_text([("samples", "[]")])).samples == ()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune --train.stepz 3", "Did you mean 'train.steps'"),
        ("tune --train.steps", "needs a value"),
        ("tune missing.toml", "Cannot read"),
        ("logs nothing", "no job"),
        ("compare ~nobody-here", "holds no run"),
        ("tune ~nobody-here/run.toml", "Cannot read"),
        (f"compare {'long' * 80}", "name too long"),
        ("tune --model=", "model.name is empty"),
        (f"sample --model {__file__} Hi", "is a file"),
        ("sample --temperature nan Hi", "temperature >= 0"),
        ("sample --system caf\udce9 Hi", "should be UTF-8"),
        ("predict caf\udce9", "should be UTF-8"),
        ("accelerators h10", "Did you mean 'h100'"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(command, message, capsys):
    assert main(command.split()) == 2
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err, "Traceback" in printed.err) == ("", True, False)


def test_a_full_disk_under_the_output_is_named_with_no_traceback():
    command = [sys.executable, "-m", "remotetune", "accelerators"]
    with open("/dev/full", "w") as full:
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert ended.returncode == 1
    assert ended.stderr.splitlines() == [
        "[Errno 28] No space left on device",
        "  Free some space, or write elsewhere.",
    ]


def test_a_failed_run_exits_with_1(checkpoint, capsys):
    assert main(["tune", "--model", checkpoint("llama"), "--timeout", "0.01"]) == 1
    assert "JobTimeoutError" in capsys.readouterr().err


def test_jobs_are_listed_and_cancelled(capsys):
    job = remote(lambda: context().stopping.wait()).submit()
    assert main(["cancel", job.id]) == main(["jobs", "--json"]) == 0
    status, _, listing = capsys.readouterr().out.partition("\n")
    assert (status, json.loads(listing)[0]["id"], attach(job.id).status()) == (
        "cancelled",
        job.id,
        "cancelled",
    )


def test_one_accelerator_as_json(capsys):
    assert main(["accelerators", "tpu-v4-16", "--json"]) == 0
    assert {"chips": 8, "hosts": 2, "memory_bytes": 32 * 2**30}.items() <= json.loads(
        capsys.readouterr().out
    ).items()


def test_help_lists_the_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["tune", "--help"])
    assert "none|nf4|int8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "missing.py"], "no script missing.py"),
        (["run", "broken.py"], "cannot be run as Python"),
        (["run", "--env", "NAME", "broken.py"], "NAME=VALUE"),
        (["run", "--retries", "-1", "broken.py"], "retries must be"),
        (["prune", "--older-than", "-1"], "0 or more days"),
        (["doctor", "nowhere"], "no target 'nowhere'"),
    ],
)
def test_bad_input_to_the_job_commands_exits_with_2(words, message, capsys):
    programs.write({"broken.py": "def ("})
    assert (main(words), message in capsys.readouterr().err) == (2, True)


def test_a_detached_script_takes_its_options_and_may_start_a_spawned_pool(capsys):
    script = """
        import multiprocessing, os
        def double(x): return 2 * x
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [int(os.environ["N"])]), os.environ["WORLD_SIZE"])
    """
    programs.write({"ignored.py": script, ".gitignore": "ignored.py"})
    flags = ["--detach", "--target", "simulate", "--hosts", "2", "--env", "N=4"]
    assert main(["run", *flags, "ignored.py"]) == 0
    job = attach(capsys.readouterr().out.strip())
    assert sorted(job.logs(follow=True)) == ["[rank 0] [8] 2", "[rank 1] [8] 2"]


def test_doctor_says_what_this_machine_lacks(capsys):
    assert main(["doctor"]) == 0
    assert main(["doctor", "--accelerator", "b200x16"]) == 1
    assert "FAILED  accelerator: The job asks for b200x16" in capsys.readouterr().out
