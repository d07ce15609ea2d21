"""What the targets share that keep their jobs in folders on a host, reached through an agent."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from remotetune.accelerators import Accelerator
from remotetune.errors import TargetError
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.host.agent.prune import Force, Pruned
from remotetune.execution.host.system.hardware import Chip
from remotetune.execution.jobs import protocol, secret_split
from remotetune.execution.jobs.protocol import EnvVars, JobState, Spec
from remotetune.execution.storage import digests, tmpfile
from remotetune.execution.storage.file_service import Entry
from remotetune.execution.targets.base import Placement
from remotetune.execution.transport import transfer

TRY_SIMULATE = "  To try it on this machine's CPU, pass target='simulate'."
# A scheduler queues what does not fit, so this only bounds what `map` has to follow.
QUEUED_AT_ONCE = 16
# A smaller file is sent in less time than it takes to look for it on the host.
_REUSE_BYTES = 64 * 2**10
# Each that proves to differ has cost the host a copy.
_REUSE_TRIES = 3


class HostedTarget:
    name: str
    is_local = False
    poll_seconds = 0.1

    @property
    def _head(self) -> Agent:
        """The agent of the host that holds the jobs' folders."""
        raise NotImplementedError

    def check_keep_warm(self, retries: int) -> None:
        pass

    def stage(self, files: digests.Files) -> str:
        with self._writing():
            return transfer.stage(files, self._head, reuse=self._reuse)

    def create(self, spec: Spec, call: IO[bytes]) -> str:
        with self._writing():
            location = self._head.create(spec)
            try:
                path = f"{location}/{protocol.CALL}"
                if not (self.is_local and tmpfile.name(call, path)):
                    transfer.put(call, self._head, path)
            except BaseException:
                with contextlib.suppress(TargetError, OSError):
                    self.discard(location)
                raise
        return location

    def launch(self, location: str, spec: Spec, placement: Placement, env_vars: EnvVars) -> None:
        with self._writing():
            if not (spec.keep_warm and self._hand_over(location, env_vars)):
                self._launch(location, spec, placement, env_vars)

    def discard(self, location: str) -> None:
        self._head.discard(location)

    def state(self, location: str) -> JobState:
        return self._head.state(location)

    def exists(self, location: str) -> bool:
        return self._head.exists(location)

    def stop(self, location: str) -> None:
        self._head.stop(location)

    def send(self, location: str, line: bytes) -> None:
        with self._writing():
            self._head.send(location, line)

    def open(self, path: str) -> IO[bytes]:
        return transfer.reader(self._head, path)

    def read_whole(self, paths: list[str]) -> list[bytes]:
        return self._head.read_whole(paths)

    def checksums(self, sizes: dict[str, int]) -> dict[str, str]:
        return self._head.checksums(sizes) if sizes else {}

    def outputs(self, location: str) -> Mapping[str, Entry]:
        return self._head.outputs(location)

    def mark_downloaded(self, location: str, files: Mapping[str, Entry]) -> None:
        with contextlib.suppress(OSError):  # Without the mark, `prune` only keeps more.
            self._head.mark_downloaded(location, files)

    def mark_fetched(self, location: str) -> None:
        with contextlib.suppress(OSError, TargetError):
            self._head.mark_fetched(location)

    def hosts(self) -> Mapping[str, Agent]:
        return {self.name: self._head}

    def prune(self, seconds: float, *, force: Force, dry_run: bool) -> Iterator[Pruned]:
        for host, agent in self.hosts().items():
            pruned = agent.prune(seconds, force=force, dry_run=dry_run)
            pruned.host = host
            yield pruned

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        return iter(())

    def _reuse(self, missing: Mapping[str, Path]) -> list[str]:
        """Have the host copy those that are in the output of its jobs."""
        sizes = {blob: path.stat().st_size for blob, path in missing.items()}
        large = {size for size in sizes.values() if size >= _REUSE_BYTES}
        if self.is_local or not large:
            return []
        found: dict[int, dict[str, list[str]]] = {}
        for each in self._head.candidates(large):
            found.setdefault(each.size, {}).setdefault(each.sample, []).append(each.path)
        sources = {
            blob: paths[:_REUSE_TRIES]
            for blob, size in sizes.items()
            if size in found and (paths := found[size].get(digests.sample(missing[blob])))
        }
        return self._head.copy_in(sources) if sources else []

    def _hand_over(self, location: str, env_vars: EnvVars) -> bool:
        return self._head.hand_over(location, env_vars)

    def _launch(self, location: str, spec: Spec, placement: Placement, env_vars: EnvVars) -> None:
        self._head.launch(location, env_vars)

    def _entrypoint(
        self, location: str, env_vars: EnvVars, module: str, *arguments: str
    ) -> tuple[list[str], dict[str, str]]:
        """The command for a scheduler to run, and its environment, which is safe to store."""
        pad, encrypted = secret_split.split(env_vars)
        command = self._head.entrypoint(location, pad, module, *arguments)
        return command, {secret_split.VARIABLE: encrypted}

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            elsewhere = "REMOTETUNE_HOME" if self.is_local else "?home=FOLDER in the target"
            raise TargetError(
                f"The job's files cannot be put on {self.name}: {error}\n"
                f"  If its disk is full, run `remotetune prune` or name another with {elsewhere}."
            ) from None


def matching_chips(chips: list[Chip], accelerator: Accelerator, host: str) -> list[Chip]:
    """Those of a host's chips that are of this kind, if they are enough."""
    matching = [chip for chip in chips if accelerator.family in chip.families]
    if len(matching) < accelerator.chips_per_host:
        raise lacking(accelerator, host, ", ".join(chip.name for chip in chips))
    return matching


def lacking(accelerator: Accelerator, where: str, has: str, *more: str) -> TargetError:
    found = f"The job asks for {accelerator.name}, and {where} has {has or 'no accelerator'}."
    use = "  To use what is there, pass accelerator='auto' or accelerator='cpu'."
    return TargetError("\n".join([found, *more, use, TRY_SIMULATE]))
