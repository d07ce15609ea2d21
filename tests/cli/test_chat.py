import io
import sys

import pexpect
import pytest

from remotetune import cli, jobs
from remotetune.display.text import as_text
from remotetune.recipes.api.chat import Chat
from remotetune.recipes.api.inference import Inference
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.engines.decoding import Decoding
from tests import oracles, tiny

TYPED = "Hi\nWhy\\\nnot?\n/undo\n\nHo\n/clear\n/base\nHi\n/exit\nNever\n"
FLAGS = ["--adapter", "peft", "--max-new-tokens", "6"]


@pytest.fixture
def folder(checkpoint):
    oracles.train_adapter(checkpoint("llama"), "peft", tiny.ORDERS[:2], trainable_token_indices=[1])
    return checkpoint("llama")


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def transcript(folder):
    """What plain PEFT answers to TYPED."""
    [first] = oracles.answers(folder, ["Hi"], 6, "peft")
    asked = [turns("Hi"), turns("Hi", first, "Why\nnot?"), turns("Hi", first, "Ho")]
    tuned, base = oracles.answers(folder, asked, 6, "peft"), oracles.answers(folder, asked, 6)
    assert len({*tuned, *base}) == 6
    pairs = (
        f"Tuned: {ours}\n\nBase: {theirs}\n\n" for ours, theirs in zip(tuned, base, strict=True)
    )
    return as_text(f"{''.join(pairs)}{first}\n\n")


def test_a_chat_keeps_its_conversation_and_shows_the_base(folder, engine, monkeypatch, capsys):
    expected = transcript(folder)
    monkeypatch.setattr("sys.stdin", io.StringIO(TYPED))
    assert cli.main(["chat", *FLAGS, "--base", "--engine", engine]) == 0
    assert capsys.readouterr().out == expected


def test_an_answer_comes_in_pieces_and_can_be_broken_off(folder, engine):
    inference = Inference.open(TuningConfig(model={}, engine=engine), "peft")
    chat, pieces = Chat(inference, Decoding(max_new_tokens=12)), []
    whole = chat.reply(turns("Hi"), lambda _, text: bool(pieces.append(text)), by_base=False)
    assert ["".join(pieces)] == [whole["content"]] == oracles.answers(folder, ["Hi"], 12, "peft")
    assert len(list(filter(None, pieces))) > 5
    cut = chat.reply(turns("Hi"), lambda *_: True, by_base=False)
    assert [cut["content"]] == oracles.answers(folder, ["Hi"], 1, "peft")


@pytest.mark.long
@pytest.mark.parametrize(
    "where",
    [
        ["--target", "local"],
        pytest.param(
            ["--target", "simulate", "--accelerator", "a100x2", "--mesh.fsdp", "2"],
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            ["--target", "simulate", "--accelerator", "v4-16", "--model.dtype", "float32"],
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_chat_on_a_target_is_one_job_that_ends_with_it(folder, where, monkeypatch, capsys):
    expected = transcript(folder)
    monkeypatch.setattr("sys.stdin", io.StringIO(TYPED))
    assert cli.main(["chat", *FLAGS, "--base", *where]) == 0
    assert capsys.readouterr().out == expected
    [job] = jobs()
    assert (job.function, job.status().finished) == ("chat", True)


@pytest.mark.thorough
@pytest.mark.parametrize("where", [[], ["--target", "local"]])
def test_ctrl_c_and_a_conversation_that_is_too_long_cost_no_chat(folder, where):
    [expected] = oracles.answers(folder, ["Hi"], 6, "peft")
    words = ["-m", "remotetune", "chat", "--adapter", "peft", *where]
    child = pexpect.spawn(sys.executable, words, encoding="utf-8", timeout=120)
    child.expect_exact("> ")
    child.sendline("~" * 3000)
    child.expect_exact("/clear starts a new conversation")
    for _ in range(2):  # The turn that is broken off is forgotten.
        child.expect_exact("> ")
        child.sendline("Hi")
        child.expect_exact(as_text(expected).strip()[:5])
        child.sendintr()
    child.expect_exact("\n> ")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def test_a_base_needs_an_adapter(checkpoint, capsys):
    assert cli.main(["chat", "--model", checkpoint("llama"), "--base"]) == 2
    assert "no base to compare with" in capsys.readouterr().err
