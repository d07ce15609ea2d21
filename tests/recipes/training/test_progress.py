from remotetune.recipes.training.progress import WIDTH_VARIABLE, Progress


def shown(capsys):
    with Progress(3) as progress:
        for step in (1, 2, 3):
            progress.show({"step": step, "loss": 1 / step}, 1234)
    return capsys.readouterr().err


def test_without_a_terminal_there_are_plain_lines(capsys):
    lines = shown(capsys).split("\n")
    assert (lines[0], lines[-2]) == (
        "step 1/3: loss 1.0000, 1,234 tokens/s",
        "step 3/3: loss 0.3333, 1,234 tokens/s",
    )


def test_a_worker_draws_a_bar_for_its_callers_terminal(capsys, monkeypatch):
    monkeypatch.setenv(WIDTH_VARIABLE, "70")
    last = shown(capsys).split("\r")[-1].rstrip()
    assert last.startswith("step 3/3 |")
    assert len(last) == 69
