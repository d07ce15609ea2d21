"""Staging takes a file from the output of the host's jobs, where that holds the same."""

import os
import random
from pathlib import Path

import pytest

from remotetune import context, remote
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.storage import digests
from remotetune.execution.targets.hosted import HostedTarget

SIZE = 200_000
WEIGHTS = random.Random(0).randbytes(SIZE)


class CountingAgent(Agent):
    received = 0

    def receive(self, parts):
        self.received += sum(len(part.data) for part in parts)
        super().receive(parts)


class OverLocalJobs(HostedTarget):
    name, _head = "host", None

    def __init__(self, home):
        self._head = CountingAgent(home, {})


@pytest.fixture
def target(home):
    return OverLocalJobs(home)


@pytest.fixture
def job():
    """Its output is in got/."""
    job = remote(lambda: (context().output_dir / "weights").write_bytes(WEIGHTS)).submit()
    job.result()
    job.download("got")
    return job


def staged(target, path="got/weights"):
    return target._head.folder(target.stage({"file": Path(path)})) / "file"


def flip(path, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([WEIGHTS[offset] ^ 1]), offset)


def test_a_downloaded_file_is_not_sent_under_any_name_or_mode(target, job):
    Path("got/weights").rename("renamed").chmod(0o700)
    arrived = staged(target, "renamed")
    assert (arrived.read_bytes(), target._head.received) == (WEIGHTS, 0)
    assert arrived.stat().st_mode & 0o777 == 0o500


@pytest.mark.parametrize("offset", [0, SIZE - 1], ids=["sampled", "not sampled"])
@pytest.mark.parametrize("side", ["caller", "host"])
def test_a_file_that_was_edited_on_either_side_is_sent(target, job, home, side, offset):
    flip("got/weights" if side == "caller" else home / "jobs" / job.id / "output/weights", offset)
    assert staged(target).read_bytes() == Path("got/weights").read_bytes()
    assert target._head.received == SIZE
    assert list(target._head.blobs.glob("*.partial")) == []


def test_a_write_to_the_staged_file_leaves_the_output_as_it_was(target, job):
    (arrived := staged(target)).chmod(0o600)
    arrived.write_text("spoilt")
    assert (job.download("again") / "weights").read_bytes() == WEIGHTS


def test_prune_still_knows_the_output_as_downloaded_and_the_staged_file_outlasts_it(
    target, job, home
):
    arrived = staged(target)
    os.utime(home / "jobs" / job.id / "state.json", (1, 1))
    [pruned] = target.prune(3600, force=False, dry_run=False)
    assert (pruned.jobs, pruned.discarded, arrived.read_bytes()) == ([job.id], {}, WEIGHTS)


def test_another_file_of_the_same_size_has_no_output_read_whole(target, job, monkeypatch):
    Path("other").write_bytes(os.urandom(SIZE))
    monkeypatch.setattr(target._head, "copy_in", lambda sources: pytest.fail(str(sources)))
    read, checksum = [], digests.checksum
    monkeypatch.setattr(digests, "checksum", lambda path: read.append(path) or checksum(path))
    staged(target, "other")
    assert [path for path in read if job.id in str(path)] == []
