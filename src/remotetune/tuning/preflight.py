"""`plan`, and the checks that `run_tuning` makes with it before anything is shipped."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from remotetune.errors import ModelError, OutputError
from remotetune.execution.targets import base
from remotetune.recipes import engines
from remotetune.recipes.config.loading import ConfigSource, resolve
from remotetune.recipes.config.sections import ON_HOST
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.messages.library_logs import quiet
from remotetune.recipes.messages.notices import collected, notice
from remotetune.recipes.output import sync
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.planning.disk_estimate import disk_bytes
from remotetune.recipes.planning.inputs import Inputs
from remotetune.recipes.planning.plan import Plan, make_plan
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.tuning.target_checks import TargetChecks


def plan(config: ConfigSource = None, /, **settings: Any) -> Plan:
    """What `run_tuning` would do with these arguments, and whether that fits the accelerator.

    It loads no weights, needs no engine and contacts no target. Bad input raises, as it does in
    `run_tuning`, but a run that is too large gives a plan whose `fits` is false.
    """
    with collected() as notes, contextlib.ExitStack() as stack:
        checks = Preflight(config, settings)
        stack.enter_context(quiet(checks.config.verbose))
        run = checks.run_spec(needs_engine=False)
        # Only a folder that is named can hold a run, and an identity reads local weights whole.
        sync.check_output(checks.folder, run.identity if checks.config.output else {})
        if checks.runs_here and not engines.is_installed(run.engine):
            notice(f'To run this here, install the engine: pip install ".[{run.engine}]"')
        try:
            run.check_weights()
        except ModelError as error:  # A model's shape alone is enough to plan with.
            notice(f"Warning: {error}")
        made = checks.plan(run)
    return dataclasses.replace(made, notes=[*notes, *made.notes])


class Preflight(TargetChecks):
    """A call of `run_tuning`, as far as this machine alone can follow it."""

    def __init__(self, source: ConfigSource, settings: Mapping[str, Any]) -> None:
        super().__init__(config := resolve(source, settings))
        self.folder = OutputFolder.of(config)
        self._sources = Inputs.of(
            config, for_a_host=True, inherits=lambda: sync.inherits(self.folder)
        )

    def run_spec(self, *, on_tpu: bool | None = None, needs_engine: bool = True) -> RunSpec:
        """`on_tpu` is for when the target has said what `auto` means."""
        on_tpu = self.on_tpu(on_tpu)
        config, is_needed = self.config, self.runs_here and needs_engine
        if self.runs_here and not needs_engine:
            engine = engines.likely(config.engine, on_tpu=on_tpu)
            config = config.model_copy(update={"engine": engine})
        return RunSpec.check(config, self._sources, on_tpu=on_tpu, installed=is_needed)

    def plan(self, run: RunSpec, placement: base.Placement | None = None) -> Plan:
        """Also refuses what the job is likely to lack, unless the settings force it."""
        bucket = self.folder.bucket
        with self.unless_forced():
            self.check_token(run.model, run.inputs.adapter)
            if bucket:
                bucket.check_writable()
        with contextlib.suppress(OutputError):  # A forced job may reach a bucket that we cannot.
            run = run.resumed(begun) if (begun := sync.begun(self.folder)) else run
        urls = dict.fromkeys(host_paths(run.config), False) | ({bucket.url: True} if bucket else {})
        self.check_hosts(lambda: disk_bytes(run), urls, placement)
        return make_plan(run, self.device_spec(run.engine, run.model, placement))


def host_paths(config: TuningConfig) -> list[str]:
    """The data's paths and URLs that only the job's host reads."""
    paths = (str(source.path) for source in (*config.data.sources, *config.data.eval_sources))
    return [path.removeprefix(ON_HOST) for path in paths if path.startswith(ON_HOST)]
