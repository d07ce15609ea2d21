"""What a run shows on a terminal, as a terminal emulator draws it, and in a pipe."""

import logging
import os
import re
import sys
import warnings

import pexpect
import pyte
import pytest

from remotetune import errors, recipes
from remotetune.display import text
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.library_logs import quiet
from tests import programs, runs, tiny

BAR = r"training \|[█-▏]* *\| (\d)/6  loss \d\.\d{4}  [\d,]+ tokens/s  \d:\d\d left"


def screens(*words, columns=100):
    """The screen's lines after each piece that Python writes."""
    screen = pyte.Screen(columns, 60)
    stream, seen = pyte.ByteStream(screen), []
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    with pexpect.spawn(sys.executable, [*words], dimensions=(60, columns), env=environment) as run:
        run.expect(pexpect.EOF, timeout=300)
    for piece in re.split(rb"(?=\r)", run.before):
        stream.feed(piece)
        seen.append("\n".join(map(str.rstrip, screen.display)).rstrip().split("\n"))
    assert run.exitstatus == 0, "\n".join(seen[-1])
    return seen


@pytest.mark.long
def test_a_job_draws_one_bar_and_its_data_cannot_drive_the_terminal(checkpoint):
    tiny.write_rows("rows.jsonl", tiny.ORDERS[:12])
    flags = "--data rows.jsonl --train.steps 6 --train.batch_size 2 --sample_tokens 2"
    seen = screens(
        *f"-m remotetune tune --model {checkpoint('llama')} {flags}".split(),
        *("--samples", "wipe \x1b[2J this"),
    )
    lines = {line for screen in seen for line in screen}
    assert {"tokenizing", "loading", "sampling"} < lines
    assert any(re.match(BAR, line) for line in lines), lines
    assert max(sum(" |" in line and "/6" in line for line in screen) for screen in seen) == 1
    last = seen[-1]
    assert last[0].startswith("The plan: 6 steps"), last
    assert r"Prompt  wipe \x1b[2J this" in last
    assert sum(line.startswith("finished |") and "6/6" in line for line in last) == 1
    assert not any(line.startswith(("training", "loading", "step ")) for line in last)


def test_jobs_keep_a_row_each_below_their_output_on_a_narrow_terminal():
    program = """
        import time
        from pathlib import Path
        from remotetune import remote
        from remotetune.display.choice import new_display
        from remotetune.display.status import Status

        @remote
        def work(name):
            new_display().show(Status("training", 1, 2, 0.5, 0.25, 1e6, 4000))
            Path(FOLDER, name).touch()
            while not Path(FOLDER, "a").exists() or not Path(FOLDER, "b").exists():
                time.sleep(0.01)
            time.sleep(0.5)
            print("said", name)
            if name == "a":
                new_display().show(Status("finished", 2, 2, 0.25))

        FOLDER = Path.cwd()
        work.map("ab", max_parallel=2)
    """
    programs.write({"two.py": program})
    seen = screens("two.py", columns=48)
    assert any(sum("training |" in line for line in screen) == 2 for screen in seen)
    assert sorted(re.sub(r"\|.*\|", "|", line) for line in seen[-1]) == [
        "[0] finished | 2/2  loss 0.2500",
        "[0] said a",
        "[1] said b",
        "[1] stopped | 1/2  loss 0.5000",
    ]


def test_a_long_name_leaves_room_for_the_step_and_the_loss():
    program = """
from remotetune.display.choice import new_display
from remotetune.display.status import Status
new_display().show(Status("finished", 40, 40, 0.5), "[rank=8," + "x" * 70 + "-0a1b2c] ")
"""
    [row] = screens("-c", program, columns=80)[-1]
    assert re.fullmatch(r"\[rank=8,x+\.\.x+-0a1b2c\] finished \|█+\| 40/40  loss 0.5000", row)


@pytest.mark.parametrize("verbose", [False, True])
def test_a_pipe_gets_plain_lines_and_libraries_speak_only_when_asked(
    checkpoint, capfd, caplog, monkeypatch, verbose
):
    backward = Microbatcher.backward

    def noisy(*arguments):
        logging.getLogger("library").warning("logged")
        warnings.warn("warned", stacklevel=1)
        return backward(*arguments)

    settings = runs.settings(checkpoint("llama"), train={"steps": 2, "batch_size": 2})
    monkeypatch.setattr(Microbatcher, "backward", noisy)
    monkeypatch.setattr(warnings, "showwarning", lambda said, *_: print(said, file=sys.stderr))
    capfd.readouterr()
    recipes.sft(**settings, verbose=verbose)
    out, err = capfd.readouterr()
    assert (out, "warned" in err, "logged" in caplog.text) == ("", verbose, verbose)
    assert re.search(r"^step 1/2: loss [\d.]+, [\d,]+ tokens/s, \d:\d\d left$", err, re.M), err
    assert re.search(r"^step 2/2: loss .*, eval loss [\d.]+$", err, re.M), err
    assert verbose or not re.search("[\r\x1b\x1e]", err)
    logging.getLogger("library").warning("afterwards")
    assert "afterwards" in caplog.text


def test_our_own_warnings_show_while_the_libraries_are_quiet():
    with warnings.catch_warnings(record=True) as shown, quiet():
        warnings.warn("theirs", stacklevel=1)
        warnings.warn("ours", errors.RemoteTuneWarning, stacklevel=1)
    assert [str(one.message) for one in shown] == ["ours"]


def test_a_filter_that_a_library_adds_during_a_recipe_is_kept():
    before = list(warnings.filters)
    with quiet():
        warnings.simplefilter("ignore", BytesWarning)
    assert warnings.filters == [("ignore", None, BytesWarning, None, 0), *before]


def test_control_characters_are_spelled_out():
    assert text.one_line("a\x1b[2J\nb\u202e") == r"a\x1b[2J\nb\u202e"
    assert text.as_text("a\r\x9b\n\tb") == "a\\r\\x9b\n\tb"
