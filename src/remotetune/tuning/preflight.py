"""`plan`, and the checks that `run_tuning` makes with it before anything is shipped."""

import contextlib
import dataclasses
import fnmatch
import math
import os
from collections.abc import Mapping
from typing import Any

import psutil

from remotetune import accelerators
from remotetune.errors import ConfigError, ModelError, OutputError, TargetError
from remotetune.execution import targets
from remotetune.execution.client.launch import builds_environment
from remotetune.execution.host.system.hardware import find_chips
from remotetune.execution.jobs.options import Options
from remotetune.execution.targets import base
from remotetune.execution.targets.host_limits import LimitedHosts, Needs
from remotetune.recipes import engines
from remotetune.recipes.config.loading import ConfigSource, resolve
from remotetune.recipes.config.sections import ON_HOST, TORCH_OPTIMIZERS
from remotetune.recipes.config.tuning_config import RemoteOptions, TuningConfig
from remotetune.recipes.distributed.hardware import DeviceSpec, Hardware
from remotetune.recipes.files import hub
from remotetune.recipes.messages.library_logs import quiet
from remotetune.recipes.messages.notices import collected, notice
from remotetune.recipes.models.lora import CONFIG_FILE
from remotetune.recipes.models.template_files import TOKENIZER_CONFIG
from remotetune.recipes.output import sync
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.planning.disk_estimate import disk_bytes
from remotetune.recipes.planning.inputs import Inputs
from remotetune.recipes.planning.plan import Plan, make_plan
from remotetune.recipes.planning.run_spec import RunSpec

_TOKEN = "HF_TOKEN"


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


class Preflight:
    """A call of `run_tuning`, as far as this machine alone can follow it."""

    def __init__(self, source: ConfigSource, settings: Mapping[str, Any]) -> None:
        self.config = config = resolve(source, settings)
        self.options = Options(**{key: getattr(config, key) for key in RemoteOptions.model_fields})
        self.target = targets.choose(self.options.target)
        if config.device == "cpu" and self.target.name != "simulate":
            self.options = _without_chips(self.options)
        self.runs_here = not builds_environment(self.target, self.options)
        self.folder = OutputFolder.of(config)
        self._sources = Inputs.of(
            config, for_a_host=True, inherits=lambda: sync.inherits(self.folder)
        )

    def run_spec(self, *, on_tpu: bool | None = None, needs_engine: bool = True) -> RunSpec:
        """`on_tpu` is for when the target has said what `auto` means."""
        if on_tpu is None and (accelerator := self._accelerator()):
            on_tpu = accelerator.kind == "tpu"
        if on_tpu is None and self.target.name == "local":
            on_tpu = any(chip.kind == "tpu" for chip in find_chips()[:1]) or None
        if on_tpu:
            _check_needs_no_torch(self.config)
        config, is_needed = self.config, self.runs_here and needs_engine
        if self.runs_here and not needs_engine:
            engine = engines.likely(config.engine, on_tpu=on_tpu)
            config = config.model_copy(update={"engine": engine})
        on_tpu = on_tpu if self.runs_here else bool(on_tpu)
        return RunSpec.check(config, self._sources, on_tpu=on_tpu, installed=is_needed)

    def plan(self, run: RunSpec, placement: base.Placement | None = None) -> Plan:
        """Also refuses what the job is likely to lack, unless the settings force it."""
        try:
            self._check_token(run)
            if self.folder.bucket:
                self.folder.bucket.check_writable()
        except (ConfigError, OutputError) as error:
            if not self.config.force:
                remedy = "If the host has a login of its own, pass force=True or --force."
                raise type(error)(f"{error}\n  {remedy}") from None
        with contextlib.suppress(OutputError):  # A forced job may reach a bucket that we cannot.
            run = run.resumed(begun) if (begun := sync.begun(self.folder)) else run
        self._check_hosts(run, placement)
        return make_plan(run, self._device_spec(run, placement))

    def _accelerator(self) -> accelerators.Accelerator | None:
        """None if only the target can say."""
        if named := self.options.resolved_accelerator():
            return named
        return self.target.stated_auto() if isinstance(self.target, LimitedHosts) else None

    def _check_hosts(self, run: RunSpec, placement: base.Placement | None) -> None:
        if not isinstance(self.target, LimitedHosts):
            return
        urls = dict.fromkeys(host_paths(run.config), False)
        urls |= {self.folder.bucket.url: True} if self.folder.bucket else {}
        needs = Needs(self._accelerator(), disk_bytes(run), urls)
        for objection in self.target.objections(needs, placement):
            if objection.is_certain and not self.config.force:
                remedy = "To start all the same, pass force=True or --force."
                raise TargetError(f"{objection.message}\n  {remedy}")
            notice(f"Warning: {objection.message}")

    def _check_token(self, run: RunSpec) -> None:
        files = {run.model.vocabulary: TOKENIZER_CONFIG, run.model.repository: "config.json"}
        if run.inputs.adapter:
            files[hub.Repository(run.inputs.adapter, None)] = CONFIG_FILE
        needs = [
            f"{repository.name} is gated or private"
            for repository, name in files.items()
            if repository.needs_token(name)
        ]
        needs += ["push_to_hub needs a token"] * bool(run.config.push_to_hub)
        if needs and not self._job_has_token():
            step = "Pass" if hub.token() else f"Set {_TOKEN}, here or in .env, and pass"
            raise ConfigError(
                f"{needs[0]}, and the job would not get {_TOKEN}.\n"
                f"  {step} capture_env_vars=['{_TOKEN}'] or --capture-env-vars {_TOKEN}."
            )

    def _job_has_token(self) -> bool:
        from huggingface_hub.constants import HF_TOKEN_PATH

        patterns = self.options.capture_env_vars
        is_captured = any(fnmatch.fnmatchcase(_TOKEN, pattern) for pattern in patterns)
        has_login = self.target.is_local and os.path.isfile(HF_TOKEN_PATH)
        return bool((is_captured and hub.token()) or self.options.env.get(_TOKEN) or has_login)

    def _device_spec(self, run: RunSpec, placement: base.Placement | None) -> DeviceSpec:
        config, target = run.config, self.target
        listed = target.name.count(",") + 1 if target.name.startswith("ssh://") else 1
        hosts = placement.hosts if placement else self.options.host_count() or listed
        accelerator = self.options.resolved_accelerator()
        if not accelerator and placement and placement.kind == "cpu":
            accelerator = accelerators.CPU
        if not accelerator and target.is_local:
            accelerator = accelerators.CPU if target.name == "simulate" else _own_accelerator()
        if accelerator and accelerator.kind != "cpu":
            return DeviceSpec.of(accelerator, hosts, run.engine, run.model)
        # Only the host knows how many devices it has, so a mesh that is named is taken to fit.
        named = math.prod(size or 1 for _, size in config.mesh)
        has_one = accelerator and run.engine == "torch" and config.device in ("auto", "cpu")
        hardware = Hardware(hosts, 1 if has_one else -(-named // hosts))
        spec = DeviceSpec.of(
            accelerator or accelerators.lookup("gpu"), hosts, run.engine, run.model
        )
        is_here = accelerator and target.is_local
        memory = psutil.virtual_memory().total // hardware.devices if is_here else None
        name = "this machine" if is_here else spec.name if accelerator else "auto"
        return dataclasses.replace(spec, name=name, hardware=hardware, memory=memory)


def host_paths(config: TuningConfig) -> list[str]:
    """The data's paths and URLs that only the job's host reads."""
    paths = (str(source.path) for source in (*config.data.sources, *config.data.eval_sources))
    return [path.removeprefix(ON_HOST) for path in paths if path.startswith(ON_HOST)]


def _without_chips(options: Options) -> Options:
    if (named := options.resolved_accelerator()) and named.kind != "cpu":
        raise ConfigError(
            f"The accelerator is {named.name}, and device='cpu' would leave it idle.\n"
            "  Leave one of the two out."
        )
    return options.updated(accelerator="cpu")


def _check_needs_no_torch(config: TuningConfig) -> None:
    optimizer = config.train.optimizer
    for setting, needs_torch in (
        ("engine='torch'", config.engine == "torch"),
        (f"device={config.device!r}", config.device != "auto"),
        (f"train.optimizer={optimizer!r}", optimizer in TORCH_OPTIMIZERS),
        (f"mesh.pp={config.mesh.pp}", (config.mesh.pp or 1) > 1),
    ):
        if needs_torch:
            why = "" if config.engine == "torch" else " needs engine='torch', which"
            raise ConfigError(
                f"The accelerator is a TPU, and {setting}{why} cannot use one: it would train on "
                f"the host's CPU.\n  Leave {setting.partition('=')[0]} out, or choose a GPU or "
                "accelerator='cpu'."
            )


def _own_accelerator() -> accelerators.Accelerator | None:
    """None for one that the catalogue lacks."""
    if not (chips := find_chips()):
        return accelerators.CPU
    alike = [one for one in accelerators.catalogue() if one.family in chips[0].families]
    if chips[0].kind == "gpu" and alike:
        return accelerators.lookup(f"{alike[-1].family}x{len(chips)}")
    return next((one for one in alike[::-1] if one.chips == len(chips)), None)
