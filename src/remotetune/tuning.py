"""`run_tuning`: check the run here, run the recipe on the target, bring the output back."""

import contextlib
import dataclasses
import io
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from remotetune.errors import ConfigError, JobNotFoundError, UnreachableError
from remotetune.execution import targets, waiting
from remotetune.execution.bundle import without_project
from remotetune.execution.data import Data
from remotetune.execution.host.context import context
from remotetune.execution.job import Job, attach
from remotetune.execution.launch import Launcher, builds_environment, place
from remotetune.execution.options import Options
from remotetune.execution.protocol import JobStatus
from remotetune.recipes import engines
from remotetune.recipes.config import Placement, TuningConfig
from remotetune.recipes.hub import local_folder
from remotetune.recipes.notices import notice
from remotetune.recipes.run import Run, Sources
from remotetune.recipes.settings import ConfigSource, resolve
from remotetune.recipes.sft import run_sft
from remotetune.recipes.training.output import FORMAT_VERSION, SUMMARY, OutputFolder, output_path
from remotetune.recipes.training.progress import WIDTH_VARIABLE
from remotetune.recipes.training.result import TuningResult

# Names the job that will deliver to an output folder.
_JOB_FILE = ".job.json"


class _RunTuning:
    def __call__(self, config: ConfigSource = None, /, **settings: Any) -> TuningResult:
        """Tune a model on a target, and return the finished run with its files on this machine.

        `config` is a `TuningConfig` or a TOML, YAML or JSON file, and `settings` override it key
        by key. The options of `@remote` are settings too. With no data, this runs the built-in
        example.
        """
        launch = _Launch(config, settings)
        return launch.finished or waiting.wait(launch.job(show_bar=sys.stderr.isatty()))

    def submit(self, config: ConfigSource = None, /, **settings: Any) -> Job[TuningResult]:
        """Check the run and start it. The job's `result()` brings the output folder back."""
        launch = _Launch(config, settings)
        if launch.finished:
            here = Options(target="local", accelerator="cpu")
            return Launcher(launch.folder.result, here, project=without_project()).start((), {})
        return launch.job(show_bar=False)


run_tuning = _RunTuning()


class _Launch:
    def __init__(self, source: ConfigSource, settings: Mapping[str, Any]) -> None:
        config = resolve(source, settings)
        self._options = Options(**{name: getattr(config, name) for name in Placement.model_fields})
        self._target = targets.choose(self._options.target)
        self._config = config
        accelerator = self._options.resolved_accelerator()
        self.folder = OutputFolder(output_path(config))
        self._run = self._check(on_tpu=accelerator.kind == "tpu" if accelerator else None)
        self.finished = self.folder.check(self._run.identity)

    def _check(self, *, on_tpu: bool | None) -> Run:
        here = not builds_environment(self._target, self._options)
        on_tpu = on_tpu if here else bool(on_tpu)
        return Run.check(self._config, Sources.of(self._config), on_tpu=on_tpu, installed=here)

    def job(self, *, show_bar: bool) -> Job[TuningResult]:
        """The job that is already at work for this output, or else a new one."""
        with self.folder.claimed():
            if job := self._earlier_job():
                return job
            job = self._start(show_bar)
            if self._run.config.output:  # No later call can mean a folder that we named.
                claim = {
                    "format_version": FORMAT_VERSION,
                    "id": job.id,
                    "identity": self._run.identity,
                }
                self.folder.write(_JOB_FILE, claim)
            return job

    def _earlier_job(self) -> Job[TuningResult] | None:
        try:
            claim = self.folder.read(_JOB_FILE)
            job: Job[TuningResult] = attach(claim["id"])
        except (FileNotFoundError, JobNotFoundError):
            return None
        try:
            if job.status() in (JobStatus.FAILED, JobStatus.CANCELLED):
                return None
        except UnreachableError as error:
            raise UnreachableError(
                f"Job {job.id} may still be at work for {self.folder.path}. {error}\n"
                f"  If that host is gone, remove {self.folder.path / _JOB_FILE} and call again."
            ) from None
        self.folder.check_identity(claim["identity"], self._run.identity)
        notice(f"Job {job.id} is already this run, so no other is started.")
        return job

    def _start(self, show_bar: bool) -> Job[TuningResult]:
        run, options = self._run, self._options
        # Only the target knows what `auto` is, and which hosts a list of them means.
        placement = place(self._target, options)
        if placement.kind == "tpu" and run.engine != "jax":
            run = self._check(on_tpu=True)
        if placement.hosts > 1 and run.engine != "jax":
            raise ConfigError(
                f"The run asks for {placement.hosts} hosts, and the torch engine tunes on one.\n"
                "  Pass engine='jax', or name one host."
            )
        if show_bar and placement.hosts == 1:  # The log of several shows only whole lines.
            width = str(shutil.get_terminal_size().columns)
            options = options.updated(env={WIDTH_VARIABLE: width, **options.env})
        launcher = Launcher(
            tune, options, project=without_project(), extras=[run.engine], placement=placement
        )
        model = run.config.model.model_copy(update={"name": run.model.base.name})
        # Literal variables reach the worker by the target's channel, and not in the stored call.
        settled = {"engine": run.engine, "output": str(self.folder.path), "model": model, "env": {}}
        adapter = run.sources.adapter
        arguments = {
            "config": run.config.model_copy(update=settled),
            "data": Data(run.sources.data),
            "held_out": run.sources.eval and Data(run.sources.eval),
            "adapter": Data(adapter) if adapter and local_folder(adapter) else adapter,
            "model": self._folder(model.name),
            "tokenizer": self._folder(model.tokenizer),
        }
        self.folder.set_aside_unfinished()
        # Only the first host's value comes back.
        return cast(Job[TuningResult], launcher.start((), arguments, deliver_to=self.folder.path))

    def _folder(self, name: str | None) -> Data | Path | None:
        """A folder of weights is read in place where it can be. A hub's name needs nothing."""
        if not (folder := name and local_folder(name)):
            return None
        return Path(folder) if self._target.is_local else Data(folder)


def tune(
    config: TuningConfig,
    data: Path,
    held_out: Path | None,
    adapter: Path | str | None,
    model: Path | None,
    tokenizer: Path | None,
) -> TuningResult | None:
    """The job of `run_tuning`. Its result names the folder that the caller delivers to."""
    assert config.output
    sources = Sources(data, held_out, str(adapter) if adapter else None, model, tokenizer)
    team = engines.join(context().rank, context().world_size)
    run, folder = Run.check(config, sources), OutputFolder(context().output_dir)
    # An attempt may have been lost after it had finished, which only the first host can see.
    is_finished = team.sum(team.rank == 0 and (folder.path / SUMMARY).exists())
    if team.rank:
        if not is_finished:
            with (
                tempfile.TemporaryDirectory() as scratch,
                contextlib.redirect_stderr(io.StringIO()),
            ):
                run_sft(run, OutputFolder(Path(scratch)), team)
        return None
    result = run_sft(run, folder, team)
    return dataclasses.replace(result, output=Path(config.output))
