"""`run_tuning`: check the run here, run the recipe on the target, bring the output back."""

import contextlib
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, overload

from remotetune.dispatch import Dispatch
from remotetune.errors import RemoteTuneError, SweepError
from remotetune.execution import waiting
from remotetune.execution.bundle import without_project
from remotetune.execution.job import Job
from remotetune.execution.launch import Launcher
from remotetune.execution.options import Options
from remotetune.recipes.notices import labelled, notice
from remotetune.recipes.settings import ConfigSource
from remotetune.recipes.sweep import Member, MemberSource, members_of
from remotetune.recipes.training.result import TuningResult


class _RunTuning:
    def __call__(self, config: ConfigSource = None, /, **settings: Any) -> TuningResult:
        """Tune a model on a target, and return the finished run with its files on this machine.

        `config` is a `TuningConfig` or a TOML, YAML or JSON file, and `settings` override it key
        by key. The options of `@remote` are settings too. With no data, this runs the built-in
        example.
        """
        run = Dispatch(config, settings)
        if run.finished:
            return run.finished
        job = run.job()
        try:
            return waiting.wait(job)
        except KeyboardInterrupt:
            notice(run.how_to_go_on(job))
            raise

    def submit(self, config: ConfigSource = None, /, **settings: Any) -> Job[TuningResult]:
        """Check the run and start it. The job's `result()` brings the output folder back."""
        run = Dispatch(config, settings)
        if run.finished:
            here = Options(target="local", accelerator="cpu")
            return Launcher(run.folder.result, here, project=without_project()).start((), {})
        return run.job()

    @overload
    def map(
        self,
        members: Iterable[MemberSource],
        config: ConfigSource = None,
        /,
        *,
        max_parallel: int | None = None,
        return_exceptions: Literal[False] = False,
        **settings: Any,
    ) -> list[TuningResult]: ...

    @overload
    def map(
        self,
        members: Iterable[MemberSource],
        config: ConfigSource = None,
        /,
        *,
        max_parallel: int | None = None,
        return_exceptions: bool,
        **settings: Any,
    ) -> list[TuningResult | Exception]: ...

    def map(
        self,
        members: Iterable[MemberSource],
        config: ConfigSource = None,
        /,
        *,
        max_parallel: int | None = None,
        return_exceptions: bool = False,
        **settings: Any,
    ) -> list[Any]:
        """A run for each member, each in a folder of its own under `output`, in input order.

        A member is a dictionary, a `TuningConfig` or a file, and overrides `config` and `settings`.
        One that fails stops no other. When all have ended, a `SweepError` lists those that failed,
        unless `return_exceptions` puts their exceptions in the list.
        """
        waiting.check_max_parallel(max_parallel)
        sweep = members_of(members, config, settings)
        results = _carry_out(sweep, config, max_parallel)
        if not return_exceptions:
            _check_succeeded(sweep, results)
        return results


run_tuning = _RunTuning()


def _carry_out(sweep: Sequence[Member], config: ConfigSource, at_once: int | None) -> list[Any]:
    results: dict[int, object] = {}
    waiting_runs: dict[int, Dispatch] = {}
    room = []
    # All are checked first, so that a mistake in the last does not show only after hours.
    for index, member in enumerate(sweep):
        try:
            with _speaking_for(member):
                run = Dispatch(config, member.settings)
                if not run.finished:
                    room.append(at_once or run.runs_at_once())
                    waiting_runs[index] = run
            results[index] = run.finished
        except Exception as error:
            results[index] = error

    def start(index: int) -> Job[TuningResult]:
        with _speaking_for(sweep[index]):
            return waiting_runs[index].job()

    try:
        ended = waiting.wait_all(
            start,
            waiting_runs,
            at_once=min(room, default=1),
            return_exceptions=True,
            names=[sweep[index].name for index in waiting_runs],
        )
    except KeyboardInterrupt:
        outputs = {os.path.dirname(member.settings["output"]) for member in sweep}
        where = f" with output={outputs.pop()!r}" if len(outputs) == 1 else ""
        notice(f"Finished runs are kept. The same call{where} goes on with the others.")
        raise
    return list((results | dict(zip(waiting_runs, ended, strict=True))).values())


@contextlib.contextmanager
def _speaking_for(member: Member) -> Iterator[None]:
    with labelled(f"[{member.name}] "):
        try:
            yield
        except RemoteTuneError as error:
            notice(f"Warning: this run cannot start. {error}")
            raise


def _check_succeeded(sweep: Sequence[Member], results: list[Any]) -> None:
    pairs = zip(sweep, results, strict=True)
    failed = [(member.name, result) for member, result in pairs if isinstance(result, Exception)]
    if not failed:
        return
    if len(failed) == len(sweep) and len({repr(error) for _, error in failed}) == 1:
        raise failed[0][1]  # The fault is in what they share.
    lines = [f"{name}: {type(error).__name__}: {error}" for name, error in failed]
    error = SweepError(
        f"{len(failed)} of the sweep's {len(sweep)} runs failed.\n"
        + textwrap.indent("\n".join(lines), "    ")
        + "\n  The others are finished, and in this error's `results`. The same call with the same "
        "output repeats only those that failed."
    )
    error.results = results
    raise error from failed[0][1]
