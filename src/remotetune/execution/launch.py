"""Turns a call into a running job."""

import inspect
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from remotetune.errors import ConfigError
from remotetune.execution import bundle, environment, pickling, protocol, records, targets
from remotetune.execution.data import Data
from remotetune.execution.job import Job
from remotetune.execution.options import Options
from remotetune.execution.warning import warn

T = TypeVar("T")


class Launcher(Generic[T]):
    """Starts calls of one function, all on the same snapshot of the project and variables."""

    def __init__(
        self, function: Callable[..., T], options: Options, *, with_project: bool = True
    ) -> None:
        self._function = function
        self._name = getattr(function, "__qualname__", type(function).__name__)
        if protocol.LOADING_VARIABLE in os.environ:
            raise ConfigError(
                f"A module calls {self._name}() when it is imported, so each worker would start "
                "another job.\n  Put the call under `if __name__ == '__main__':`, or in a function."
            )
        self._options = options
        self._target = targets.choose(options.target)
        self.placement = self._target.place(options.resolved_accelerator(), options.host_count())
        self._variables = environment.worker_variables(
            options, inherited=self.placement.inherited, imposed=self.placement.imposed
        )
        self._bundle = bundle.project_of(function) if with_project else bundle.without_project()
        bundle.warn_of_secrets(self._bundle, self._variables.secret)
        self._staged_bundle = self._target.stage(self._bundle.files) if with_project else None
        self._staged_data: dict[Data, str] = {}

    def start(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, deliver_to: Path | None = None
    ) -> Job[T]:
        roots = {**self._named_arguments(args, kwargs), self._name: self._function}
        secrets = self._variables.secret

        def write_call(file: IO[bytes]) -> None:
            call = (self._function, args, dict(kwargs))
            for name in pickling.dump(call, file, roots=roots, secrets=secrets, stage=self._stage):
                warn(
                    f"An argument or global of {self._name} holds the value of {name}. It is left "
                    f"out of what is stored; better read os.environ[{name!r}] in the function.",
                )

        spec = protocol.Spec(
            job_id=records.new_id(),
            python=protocol.python_version(),
            hosts=self._options.host_count(),
            gang=self.placement.gang,
            retries=self._options.retries,
            timeout=self._options.timeout,
            bundle=self._staged_bundle,
            project=str(self._bundle.root) if self._bundle.root else None,
            cwd=self._bundle.cwd,
            sys_path=self._bundle.sys_path,
        )
        record = records.Record(
            id=spec.job_id,
            function=self._name,
            target=self._target.name,
            accelerator=self._options.accelerator,
            hosts=spec.hosts,
            python=spec.python,
            created=time.time(),
            location=self._target.start(spec, write_call, self._variables),
            deliver_to=str(deliver_to) if deliver_to else None,
        )
        try:
            records.save(record)
            return Job(record, secrets)
        except BaseException:
            self._target.stop(record.location)  # Nobody could find it again.
            raise

    def _named_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Also raises the TypeError of a wrong call here, rather than after the queue."""
        try:
            signature = inspect.signature(self._function, follow_wrapped=False)
        except ValueError:  # Some built-in functions have none.
            return {"args": args, **kwargs}
        try:
            return dict(signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None

    def _stage(self, data: Data) -> str:
        if data.is_url:
            return data.source
        if data not in self._staged_data:
            self._staged_data[data] = f"{self._target.stage(data.files())}/{data.path().name}"
        return self._staged_data[data]
