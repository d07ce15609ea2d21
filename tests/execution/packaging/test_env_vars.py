import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remotetune import attach, errors, jobs, remote
from remotetune.env_vars import user_env_vars
from remotetune.execution.jobs.secrets import Masker, looks_secret
from remotetune.execution.packaging.env_vars import machine_settings
from tests import programs


@pytest.mark.parametrize("where", ["local", "simulate"])
def test_the_worker_sees_what_is_captured_and_machine_settings_and_no_more(monkeypatch, where):
    programs.write({".env": "RUN_A=file\nRUN_B='from file'\nOTHER=file", "deep/keep": ""})
    monkeypatch.chdir("deep")
    read = remote(
        lambda: dict(os.environ), target=where, capture_env_vars=["RUN_*"], env={"LITERAL": "1"}
    )
    for name in ("RUN_A", "FORGOTTEN", "HF_HOME", "HF_HUB_TOKEN"):
        monkeypatch.setenv(name, "shell")
    seen = read()
    names = ("RUN_A", "RUN_B", "LITERAL", "HF_HOME", "OTHER", "FORGOTTEN", "HF_HUB_TOKEN")
    assert [seen.get(name) for name in names] == [
        "shell",
        "from file",
        "1",
        "shell",
        None,
        None,
        None,
    ]


def test_the_settings_of_a_tpu_and_of_the_network_between_devices_are_the_machines(monkeypatch):
    names = {"VBAR_CONTROL_SERVICE_URL", "CHIPS_PER_HOST_BOUNDS", "HOST_BOUNDS", "FI_PROVIDER"}
    names |= {"MEGASCALE_SLICE_ID", "GLOO_SOCKET_IFNAME", "TORCH_NCCL_BLOCKING_WAIT", "UCX_TLS"}
    for name in names:
        monkeypatch.setenv(name, "1")
    assert names <= machine_settings().keys()


def test_a_literal_variable_is_not_masked_for_its_name(capsys):
    remote(
        lambda: print(os.environ["METRIC_KEY"], os.getenv("RANK")), env={"METRIC_KEY": "eval_loss"}
    )()
    assert capsys.readouterr().out == "eval_loss None\n"


def test_a_missing_variable_is_a_warning():
    with pytest.warns(UserWarning, match="NOT_SET_HERE") as warned:
        assert remote(os.getenv, capture_env_vars=["NOT_SET_HERE"])("NOT_SET_HERE") is None
    assert warned[0].filename == __file__


def test_a_secret_in_a_call_or_its_value_arrives_without_being_stored(token, home, monkeypatch):
    header = f"Bearer {token}"
    with pytest.warns(UserWarning, match="holds the value of HF_TOKEN"):
        value = remote(lambda: (header, header.encode()), capture_env_vars=["HF_TOKEN"])()
    assert value == (header, header.encode())
    assert programs.files_holding(token, home) == []
    monkeypatch.delenv("HF_TOKEN")
    with pytest.warns(UserWarning, match="never stored"):
        assert attach(jobs()[0].id).result()[0] == "Bearer ***"


def test_a_secret_in_a_shipped_file_is_a_warning(token, capfd):
    script = "from remotetune import remote; remote(lambda: 1, capture_env_vars=['HF_TOKEN'])()"
    programs.write({"main.py": script, "notes.txt": token})
    os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "main.py"])
    assert "notes.txt holds the value of HF_TOKEN" in capfd.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dot_env_saved_on_windows_is_read(encoding):
    Path(".env").write_text("FIRST=é\r\nSECOND=2\r\n", encoding)
    assert remote(os.getenv, capture_env_vars=["FIRST"])("FIRST") == "é"


def test_a_dot_env_whose_encoding_is_a_guess_is_refused_where_that_matters():
    Path(".env").write_text("# Clé de l'équipe\nFIRST=1\n", "cp1252")
    assert user_env_vars()["FIRST"] == "1"
    Path(".env").write_text("FIRST=déjà-été\n", "cp1252")
    with pytest.raises(errors.ConfigError, match=r"not UTF-8, so the value of FIRST"):
        user_env_vars()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("WANDB_API_KEY", "abcd1234", True),
        ("DATABASE", "postgres://me:pw@db/x", True),
        ("ANYTHING", "hf_abcdefghij", True),
        ("WANDB_PROJECT", "translation", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("METRIC_KEY", "loss", False),
        ("WANDB_NAME", "llama3finetuneexperiment2024", False),
        ("MAX_TOKENS", "4096", False),
    ],
)
def test_what_looks_secret(name, value, expected):
    assert looks_secret(name, value) == expected


@given(st.lists(st.sampled_from(["abac", "ab", "a", "c", " "])), st.integers(1, 6))
def test_masking_does_not_depend_on_how_the_stream_is_cut(parts, size):
    text = "".join(parts)
    # One secret may be the start of another, end with its own start, or end with another's.
    for secrets in (["abac"], ["abac", "ab"], ["aba"], ["aba", "ac "]):
        masker = Masker(secrets)
        shown = [masker.feed(text[start : start + size]) for start in range(0, len(text), size)]
        whole, hidden_until = "", 0
        for index, letter in enumerate(text):
            ends = [index + len(secret) for secret in secrets if text.startswith(secret, index)]
            if index >= hidden_until:
                whole += "***" if ends else letter
            hidden_until = max([hidden_until, *ends])
        assert "".join(shown) + masker.feed("", final=True) == masker.mask(text) == whole


def test_secrets_that_overlap_are_masked_whole():
    masker = Masker(["first-half", "half-second"])
    assert masker.mask("first-half-second, first-halffirst-half") == "***, ******"


def test_the_worker_keeps_its_caches_in_the_callers_home(monkeypatch):
    monkeypatch.delenv("REMOTETUNE_HOME")
    programs.write({".env": "REMOTETUNE_HOME=relative"})
    assert remote(os.getenv)("REMOTETUNE_HOME") == str(Path("relative").resolve())
