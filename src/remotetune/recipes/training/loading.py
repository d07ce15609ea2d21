"""Loads a run's model as its plan says, and tells the user what it has got."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from remotetune.display.text import size
from remotetune.env_vars import local_rank_and_size
from remotetune.recipes import engines
from remotetune.recipes.distributed import mesh
from remotetune.recipes.distributed.hardware import DeviceSpec
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.engines.base import Engine, EngineSetup
from remotetune.recipes.engines.memory_budget import usual_tokens
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.models import export, merge
from remotetune.recipes.planning.fit import Fit
from remotetune.recipes.planning.layout import Layout
from remotetune.recipes.planning.run_spec import Among, RunSpec
from remotetune.recipes.tasks.base import Task

_TOKENS_SHOWN = 20


@dataclass(frozen=True)
class Placement:
    """A run that has been found to fit its devices. With no task, its rows are not known yet."""

    run: RunSpec
    task: Task | None
    group: ProcessGroup
    device: DeviceSpec
    layout: Layout

    @classmethod
    def checked(cls, run: RunSpec, task: Task | None, group: ProcessGroup) -> Self:
        device = engines.device_spec(run.engine, run.model, run.config, group)
        fit = Fit.of(run, task, device)
        fit.check()
        return cls(run, task, group, device, group.broadcast(fit.layout))

    def load(self, among: Among) -> tuple[Engine, Microbatcher]:
        run = self.run
        if not run.config.lora.rank:  # Fetched now, so that a hub that fails later costs nothing.
            export.companions(run.model)
        engine = _load_engine(run, among, self.layout.mesh, self.group)
        if run.config.merge and engine.initial:
            merge.check_fits(run.model, engine.initial)
        if self.task and self.task.holds_reference(run.config):
            engine.hold_reference()
        return engine, self._microbatcher(engine)

    def _microbatcher(self, engine: Engine) -> Microbatcher:
        run, task, layout = self.run, self.task, self.layout
        train, tokens = run.config.train, layout.micro_batch_tokens
        config = run.config.changed({"train.micro_batch_tokens": tokens})
        config = config.model_copy(update={"engine": run.engine})
        longest = config.data.max_length or run.model.context
        lengths = task.sequence_lengths if task else np.array([longest, longest])
        paired = bool(task and task.paired)
        made = Microbatcher.choose(engine, config, lengths, self.group, paired=paired)
        is_usual = tokens in (train.micro_batch_tokens, usual_tokens(on_cpu=engine.device.is_cpu))
        chosen = [f"microbatches of up to {tokens:,} tokens"] * (not is_usual)
        if layout.checkpointing and made.budget.start_checkpointing(engine):
            chosen.append("gradient checkpointing")
        if chosen:
            notice(f"For this device, the run uses {' and '.join(chosen)}.")
        return made


def _load_engine(run: RunSpec, among: Among, sizes: mesh.MeshSizes, group: ProcessGroup) -> Engine:
    config = run.config.changed({f"mesh.{axis}": n for axis, n in sizes._asdict().items()})
    make_adapter = functools.partial(run.make_adapter, among)
    setup = EngineSetup(run.model, make_adapter, config, run.labels, group)
    engine = engines.load(run.engine, setup)
    stored = config.model.quantize if config.model.quantize != "none" else engine.dtype
    notice(
        f"Loaded with {run.engine} on {engine.device.name}: {size(engine.weight_bytes())} of "
        f"{stored if config.lora.rank else 'float32'} weights, and "
        f"{engine.trainable_parameters():,} parameters to train."
    )
    if new := run.model.new_tokens:
        notice(f"The embeddings of {len(new):,} new token(s) are trained too.")
    if engine.initial and (others := [n for n in engine.initial.tokens if n not in new]):
        shown = " ".join(run.model.tokenizer.convert_ids_to_tokens(others[:_TOKENS_SHOWN]))
        notice(f"The embeddings of {shown} are trained too, since the base never trained them.")
    _describe_mesh(run, engine, group)
    return engine


def _describe_mesh(run: RunSpec, engine: Engine, group: ProcessGroup) -> None:
    sizes, rows = engine.mesh, run.config.train.batch_size
    hosts = max(1, group.size // local_rank_and_size()[1])
    if sizes.devices > 1:
        notice(
            f"The mesh is {sizes}, on {sizes.devices} devices{f' of {hosts} hosts' * (hosts > 1)}. "
            f"Each holds up to {size(engine.device_weight_bytes())} of the weights."
        )
    if not mesh.splits_heads(run.model, sizes.tp):
        notice(f"tp={sizes.tp} does not divide the attention heads, so it splits only the MLPs.")
    if sizes.dp_size > rows:
        notice(
            f"Warning: the mesh takes {sizes.dp_size} rows at once, and a step has {rows}. "
            "Raise train.batch_size to give every device work."
        )
    if (idle := engine.device.on_host - sizes.devices // hosts) > 0:
        notice(f"{idle} of this host's devices stay idle.")
