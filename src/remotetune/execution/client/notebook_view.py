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


def as_html(record: Record, get_state: Callable[[], JobState], log: LogReader) -> str:
    history, last = RunHistory(), collections.deque[str](maxlen=_LINES)
    try:
        state = get_state()
        status = ": ".join(filter(None, [state.status, state.message.partition("\n")[0]]))
        for entry in log.entries(final=True):
            history.add(entry) if isinstance(entry, Status) else last.append(entry[1])
        if state.finished and history.latest.phase:
            history.add(history.latest.ended())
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
    if history.latest.phase:
        parts.append(notebook.progress({"": history}))
    if last:
        parts.append(html.folded("The end of its output", html.element("pre", "\n".join(last))))
    return html.fragment(*parts)
