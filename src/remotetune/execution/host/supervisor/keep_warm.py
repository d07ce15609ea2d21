"""A supervisor after its job: it waits for the next with warm workers, or lets its nodes go."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from remotetune.execution.host.node.main import GRACE_SECONDS
from remotetune.execution.host.supervisor.allocators.base import AllocatedNode, NodeAllocator
from remotetune.execution.host.supervisor.attempt import retire
from remotetune.execution.host.supervisor.job_log import JobLog
from remotetune.execution.host.system import process_tree
from remotetune.execution.host.system.warm_pool import WarmSocket
from remotetune.execution.jobs import protocol
from remotetune.execution.jobs.logs import notice
from remotetune.execution.jobs.protocol import EnvVars, JobState, JobStatus, Spec
from remotetune.execution.storage import locks
from remotetune.execution.transport import rpc

# How often waiting workers are looked at.
_IDLE_POLL_SECONDS = 0.5


def shut_down(allocator: NodeAllocator, warm: list[AllocatedNode]) -> None:
    if warm:
        retire([each.node for each in warm])
        allocator.release()
    allocator.close()
    process_tree.end(GRACE_SECONDS)  # What a killed node has left.


def next_job(
    folder: Path,
    state: JobState,
    allocator: NodeAllocator,
    warm: list[AllocatedNode],
    is_told_to_stop: Callable[[], bool],
) -> tuple[Path, EnvVars] | None:
    """Store the job's final state, and wait for the next job. If none comes, end the workers."""

    def is_warm() -> bool:
        with contextlib.suppress(rpc.Dropped):
            return not is_told_to_stop() and all(each.node.is_warm() for each in warm)
        return False

    spec = Spec.load(folder / protocol.SPEC)
    deadline = time.monotonic() + spec.keep_warm
    try:
        # Before the final state, so that a caller who has seen that finds the offer.
        warm_socket = WarmSocket(folder.parents[1], spec.warm_key, allocator.launcher())
    except OSError as error:
        with contextlib.closing(JobLog(folder)) as log:
            log.write(notice(f"the worker is not kept warm: {error}"))
        shut_down(allocator, warm)
        state.save_when_room(folder / protocol.STATE)
        return None
    with contextlib.closing(warm_socket):
        state.save_when_room(folder / protocol.STATE)
        while (left := deadline - time.monotonic()) > 0:
            request = warm_socket.accept(min(left, _IDLE_POLL_SECONDS))
            # With the home gone, no job could find the offer, nor ask for the chips.
            if not is_warm() or not folder.parent.exists():
                break
            if request:
                following, env_vars = request
                if not (following and _take(following, env_vars, allocator)):
                    break
                warm_socket.confirm()
                return following, env_vars
        warm_socket.shut()
        shut_down(allocator, warm)
    return None


def _take(folder: Path, env_vars: EnvVars, allocator: NodeAllocator) -> bool:
    try:
        if not allocator.admit(folder, Spec.load(folder / protocol.SPEC), env_vars):
            return False
        with locks.holding(folder / protocol.SUPERVISOR_LOG, wait=False) as errors:
            if (folder / protocol.STATE).exists():
                return False
            # The lock lasts as long as these descriptors, and the last job's ends here.
            for stream in (sys.stdout, sys.stderr):
                os.dup2(errors.fileno(), stream.fileno())
        JobState(JobStatus.QUEUED, message=protocol.WARMING).save(folder / protocol.STATE)
    except OSError:  # Its caller has taken it back, or has reconnected and started it anew.
        return False
    return True
