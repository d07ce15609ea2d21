import os
import shutil

import pytest

from remotetune import context, errors, remote
from remotetune.env_vars import JOB_INBOX
from remotetune.execution.client.job import send
from remotetune.execution.host.system.inbox import receive
from remotetune.execution.jobs import messages, protocol


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    monkeypatch.setenv(JOB_INBOX, str(tmp_path))
    return messages.Inbox(tmp_path)


def test_a_request_that_is_repeated_after_a_dropped_connection_adds_nothing(inbox):
    one, two = messages.encode("one"), messages.encode("two")
    for line in (one, two, one):
        inbox.append(line)
    assert [receive(0) for _ in range(3)] == ["one", "two", None]


def test_a_write_that_broke_off_is_not_received_and_spoils_no_later_message(inbox, tmp_path):
    (tmp_path / protocol.INBOX).write_bytes(messages.encode("half")[:-5])
    assert receive(0) is None
    inbox.append(messages.encode("whole"))
    assert receive(0) == "whole"


def test_a_line_that_nfs_shows_with_a_hole_is_waited_for(inbox, tmp_path):
    line = messages.encode("whole")
    (tmp_path / protocol.INBOX).write_bytes(bytes(9) + line[9:])
    assert receive(0) is None
    (tmp_path / protocol.INBOX).write_bytes(line)
    assert receive(0) == "whole"


def test_a_warm_worker_receives_only_the_messages_of_its_present_job():
    listen = remote(lambda: (os.getpid(), receive(60)), keep_warm=5)
    results = []
    for name in ("one", "two"):
        job = listen.submit()
        send(job, name)
        send(job, "never read")
        results.append(job.result())
    pid = results[0][0]
    assert results == [(pid, "one"), (pid, "two")]


def test_another_rank_cannot_take_a_message():
    listen = remote(lambda: context().rank and receive(0), target="simulate", hosts=2)
    with pytest.raises(errors.RemoteTuneError, match="Only rank 0"):
        listen()


def test_a_message_to_a_removed_job_is_refused(home):
    job = remote(abs).submit(1)
    job.result()
    shutil.rmtree(home / "jobs" / job.id)
    with pytest.raises(errors.JobNotFoundError, match="has been removed"):
        send(job, "late")
