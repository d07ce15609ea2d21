"""A run's statuses on their way through a job's log, and its curves on their way to a plot."""

import io

from hypothesis import given
from hypothesis import strategies as st

from remotetune.display import scales
from remotetune.display.status import RunHistory, Status, marked
from remotetune.execution.jobs.logs import LogReader, Piece

FIRST = Status("training", 1, 2, 0.5, losses=[[1, 0.5]], line="step 1/2")
# As logs that are already stored hold it.
STORED = (
    '\x1eremotetune-1 {"phase": "training", "step": 1, "steps": 2, "loss": 0.5, "eval_loss": null, '
    '"tokens_per_second": null, "seconds_left": null, "losses": [[1, 0.5]], "eval_losses": [], '
    '"line": "step 1/2"}\n'
)


@given(st.integers(1, 40))
def test_statuses_and_output_come_apart_however_a_pipe_cuts_them(size):
    torn = marked(FIRST)[:30]
    written = f"own \x1e line\n{STORED}{torn}{marked('A notice.')}last"
    log, found = b"", []
    reader = LogReader(lambda: io.BytesIO(log), hosts=1)
    for start in range(0, len(written), size):
        log += Piece(0, "stderr", written[start : start + size]).encode()
        found += reader.entries(final=start + size >= len(written))
    lines = [("stderr", line) for line in ("own \x1e line", "step 1/2", "A notice.", "last")]
    assert found == [lines[0], FIRST, *lines[1:]]


def test_a_run_that_starts_again_loses_the_points_after_its_checkpoint():
    history = RunHistory().add(Status("training", 3, 4, losses=[(1, 3.0), (2, 2.0), (3, 1.0)]))
    history.add(Status("loading")).add(Status("training", 2, 4, losses=[(1, 3.0), (2, 2.0)]))
    assert history.losses == {1: 3.0, 2: 2.0}


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_a_scale_holds_any_values_with_a_few_ticks(values):
    scale = scales.Scale.around(values)
    slack = 1e-8 * (scale.high - scale.low)
    assert scale.low - slack <= min(values) <= max(values) <= scale.high + slack
    assert scale.low < scale.high and 2 <= len(scale.ticks) <= 8


def test_a_long_curve_is_downsampled_without_losing_a_spike():
    points = scales.downsampled(dict.fromkeys(range(100_000), 1.0) | {54_321: 9.0}, 600)
    assert len(points) <= 602 and (54_321, 9.0) in points
