"""Waits for jobs on the caller's behalf: shows their output, and ends them if the wait ends."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from remotetune.execution.job import POLL_SECONDS, Job, cancel_all, log_reader
from remotetune.execution.logs import LogReader

T = TypeVar("T")


def wait(job: Job[T]) -> T:
    try:
        reader = log_reader(job)
        while not _show(job, reader):
            time.sleep(POLL_SECONDS)
    except BaseException:
        job.cancel()
        raise
    return job.result()


async def wait_async(start: Callable[[], Job[T]]) -> T:
    import asyncio

    starting = asyncio.ensure_future(asyncio.to_thread(start))
    try:
        # Shielded, so that a job which starts while the task is being cancelled is still ended.
        job = await asyncio.shield(starting)
        reader = log_reader(job)
        while not _show(job, reader):
            await asyncio.sleep(POLL_SECONDS)
    except BaseException:
        await asyncio.to_thread((await starting).cancel)
        raise
    return await asyncio.to_thread(_result_for_future, job)


def _result_for_future(job: Job[T]) -> T:
    try:
        return job.result()
    except StopIteration as error:  # A future cannot hold one, and its waiter would hang.
        raise RuntimeError("The function raised StopIteration.") from error


def wait_all(
    start: Callable[[Any], Job[T]], inputs: Iterable[Any], *, at_once: int, return_exceptions: bool
) -> list[Any]:
    pending = enumerate(inputs)
    running: dict[int, tuple[Job[T], LogReader]] = {}
    results: dict[int, object] = {}

    def failed(index: int, error: Exception) -> None:
        if not return_exceptions:
            error.add_note(f"This was input {index} of map().")
            raise error
        results[index] = error

    try:
        while (batch := list(itertools.islice(pending, at_once - len(running)))) or running:
            for index, item in batch:
                try:
                    job = start(item)
                    running[index] = (job, log_reader(job, f"[{index}] "))
                except Exception as error:
                    failed(index, error)
            for index in [index for index, pair in running.items() if _show(*pair)]:
                try:
                    results[index] = running.pop(index)[0].result()
                except Exception as error:
                    failed(index, error)
            time.sleep(POLL_SECONDS)
    finally:
        cancel_all([job for job, _ in running.values()])
    return [results[index] for index in range(len(results))]


def _show(job: Job[Any], reader: LogReader) -> bool:
    """Echo new output, and say whether that was the last."""
    finished = job.status().finished
    reader.echo(final=finished)
    return finished
