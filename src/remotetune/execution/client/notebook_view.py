"""A job as a notebook shows it: its record, how far it has come, and the end of its output."""

import collections
import time
from collections.abc import Callable

from remotetune import errors
from remotetune.display import html, notebook
from remotetune.display.status import RunHistory, Status
from remotetune.execution.jobs.logs import LogReader
from remotetune.execution.jobs.protocol import JobState
from remotetune.execution.jobs.records import Record

_LINES = 20


def as_html(record: Record, ask: Callable[[], JobState], log: LogReader) -> str:
    course, last = RunHistory(), collections.deque[str](maxlen=_LINES)
    try:
        state = ask()
        status = ": ".join(filter(None, [state.status, state.message.partition("\n")[0]]))
        for entry in log.entries(final=True):
            course.add(entry) if isinstance(entry, Status) else last.append(entry[1])
        if state.finished and course.latest.phase:
            course.add(course.latest.ended())
    except (errors.InputError, OSError) as error:
        status = f"out of reach: {error}"
    rows = [
        ("Job", record.id),
        ("Status", status),
        ("Function", record.function),
        ("Target", record.target),
        ("Accelerator", record.accelerator + f", on {record.hosts} hosts" * (record.hosts > 1)),
        ("Submitted", time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))),
    ]
    parts = [html.table(rows)]
    if course.latest.phase:
        parts.append(notebook.progress({"": course}))
    if last:
        parts.append(html.folded("The end of its output", html.element("pre", "\n".join(last))))
    return html.fragment(*parts)
