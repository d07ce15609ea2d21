"""`run_tuning`: check the run here, run the recipe on the target, bring the output back."""

import contextlib
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from remotetune.errors import RemoteTuneError, SweepError
from remotetune.execution.client import follow
from remotetune.execution.client.job import Job
from remotetune.recipes.config.loading import ConfigSource
from remotetune.recipes.messages.notices import labelled, notice
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.training.earlier_output import call_of
from remotetune.tuning.delivery import release
from remotetune.tuning.dispatch import Dispatch
from remotetune.tuning.sweep import Member, MemberSource, members_of, sweep_folder


class _RunTuning:
    def __call__(self, config: ConfigSource = None, /, **settings: Any) -> TuningResult:
        """Tune a model on a target, and return the finished run with its files on this machine.

        With no data, this runs the built-in example. The same call resumes an unfinished run.
        With the same `output`, it returns a finished run without training again.

        Args:
            config: A `TuningConfig`, or a TOML, YAML or JSON file of settings.
            **settings: Override `config` key by key, as in `train={"steps": 50}`. The options
                of `@remote` are settings too.

        Raises:
            InputError: A setting, the data, the model, the output or the target has to change.
            DoesNotFitError: The run is expected to need more memory than its devices have.
            TrainingError: Training diverged, or a device ran out of memory.
            JobError: The job was lost, timed out or was cancelled.
        """
        with contextlib.closing(Dispatch(config, settings)) as run:
            return run.wait()

    def submit(self, config: ConfigSource = None, /, **settings: Any) -> Job[TuningResult]:
        """Check the run, start it and return its job. Takes what `run_tuning` takes.

        The job outlives this process. Its `result()` brings the output folder back.
        """
        with contextlib.closing(Dispatch(config, settings)) as run:
            return run.job(detached=True)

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
        """Run a sweep: one run for each member. Returns their results in input order.

        Each run has a folder of its own under `output`. One that fails stops no other.

        Args:
            members: Dictionaries, `TuningConfig`s or files. Each overrides the shared settings.
            config: Shared settings, as in `run_tuning`.
            max_parallel: The most runs at once. The default depends on the target.
            return_exceptions: Put a failed run's exception in the list, and do not raise.
            **settings: Shared settings that override `config`.

        Raises:
            SweepError: Some runs failed. If all failed in the same way, that error is raised.
        """
        follow.check_max_parallel(max_parallel)
        sweep, unnamed = members_of(members, config, settings)
        results = _run_sweep(sweep, unnamed, config, max_parallel)
        if not return_exceptions:
            _check_succeeded(sweep, results)
        return results


run_tuning = _RunTuning()


def _run_sweep(
    sweep: Sequence[Member], unnamed: Path | None, config: ConfigSource, max_parallel: int | None
) -> list[Any]:
    """`unnamed` is the new folder of a sweep that names no output."""
    results: dict[int, object] = dict.fromkeys(range(len(sweep)))
    runs: dict[int, Dispatch] = {}
    jobs: dict[int, Job[TuningResult]] = {}
    limits = []

    @contextlib.contextmanager
    def checking(index: int) -> Iterator[None]:
        try:
            with _labelled(sweep[index]):
                yield
        except Exception as error:
            results[index] = error

    def start(index: int) -> Job[TuningResult]:
        with _labelled(sweep[index]):
            jobs[index] = runs[index].job()
        return jobs[index]

    # All are checked first, so that a mistake in the last does not show only after hours.
    for index, member in enumerate(sweep):
        with checking(index):
            runs[index] = Dispatch(config, member.settings)
    with contextlib.ExitStack() as stack:
        if unnamed:
            inside = [run for run in runs.values() if run.folder.path.parent == unnamed]
            calls = {
                member.name: call_of(runs[index].run) if index in runs else None
                for index, member in enumerate(sweep)
            }
            parent = stack.enter_context(sweep_folder(unnamed, calls, results.values()))
            for run in inside:
                run.folder = run.folder.at(parent / run.folder.path.name)
        for index, run in runs.items():
            with checking(index):
                results[index] = run.finished()
                limits += [] if results[index] else [max_parallel or run.max_parallel()]
        left = [index for index, result in results.items() if result is None]
        try:
            ended = follow.wait_all(
                start,
                left,
                max_parallel=min(limits, default=1),
                return_exceptions=True,
                names=[sweep[index].name for index in left],
            )
        except KeyboardInterrupt:
            notice("Finished runs are kept. The same call goes on with the others.")
            raise
        finally:
            for index, job in jobs.items():
                release(job, runs[index].folder)
        results.update(zip(left, ended, strict=True))
    return list(results.values())


@contextlib.contextmanager
def _labelled(member: Member) -> Iterator[None]:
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
        + "\n  The others are finished, and in this error's `results`. The same call repeats only "
        "those that failed."
    )
    error.results = results
    raise error from failed[0][1]
