"""A run from start to end: load, resume or begin, train, save, publish."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

from remotetune.recipes import engines, example, tasks, tracking
from remotetune.recipes.engines.base import Engine, EngineSetup
from remotetune.recipes.memory import explaining_memory_errors
from remotetune.recipes.notices import notice, size
from remotetune.recipes.push import push_result
from remotetune.recipes.run import Run
from remotetune.recipes.team import Team
from remotetune.recipes.training import output, products, provenance
from remotetune.recipes.training.checkpoint import Checkpoint, State
from remotetune.recipes.training.layout import Layout
from remotetune.recipes.training.loop import Loop
from remotetune.recipes.training.output import OutputFolder
from remotetune.recipes.training.result import Line, TuningResult, finite


def carry_out(run: Run, folder: OutputFolder) -> TuningResult:
    """Of several processes, the first alone speaks and writes. All return its result."""
    team = engines.join(run.engine, run.config.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(explaining_memory_errors())
        if not team.leads:
            folder = OutputFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))

        def is_finished() -> bool:
            folder.fetch(run.identity, checkpoints=True)
            if folder.check(run.identity):
                return True
            stack.enter_context(folder.claimed())
            # Another run may have come and gone before the claim.
            return bool(folder.check(run.identity))

        if team.by_leader(is_finished):
            team.by_leader(lambda: products.merge(run, folder))
        else:
            _train(run, folder, team)
        return team.by_leader(lambda: _publish(run, folder))


def _publish(run: Run, folder: OutputFolder) -> TuningResult:
    folder.publish()
    result = folder.result()
    push_result(result, run.config.push_to_hub)
    return result


def _train(run: Run, folder: OutputFolder, team: Team) -> None:
    config = run.config
    saved = team.by_leader(folder.checkpoints.load)
    run = run.at_revision(saved.state.revision) if saved else run
    data = "the built-in example" if config.data.path == example.DATA else run.sources.data.name
    notice(
        f"Tuning {config.model.name} on {data}: {len(run.train_rows):,} rows, and "
        f"{len(run.eval_rows):,} for evaluation."
    )
    if run.unused_columns:
        notice(f"These columns are not used: {', '.join(run.unused_columns)}.")
    for advice in run.warnings:
        notice(f"Warning: {advice}")
    task = tasks.create(config, run.model, run.train_rows, run.eval_rows, run.labels)
    engine = _load_engine(run, team)
    examples = [*task.training.kept, *task.held_out]
    loop = Loop(
        engine, task, Layout.choose(engine, config, examples, team, paired=task.paired), config
    )
    settings = provenance.stored_config(run, loop)
    if saved:
        engine.restore(saved.weights, saved.optimizer)
        task.restore(saved.task)
        state, saved = saved.state, None  # Its arrays may be as large as the model.
        folder.rewind(state)
        notice(f"Resuming after step {state.step}.")
    else:
        folder.set_aside_unfinished()
        folder.write(output.CONFIG, settings)
        team.by_leader(folder.publish)  # A bucket that cannot be written shows now.
        state = _begin(run, loop)

    def save() -> None:
        if team.leads:
            checkpoint = Checkpoint(state, engine.trained(), engine.moments(), task.state())
            folder.checkpoints.save(checkpoint, config.train.keep)
            folder.try_publishing()

    with tracking.Trackers(config, settings, state, folder, team) as trackers:

        def record(line: Line) -> None:
            folder.record(line)
            trackers.log(line)

        loop.run(state, record, save, folder.path / output.PROFILE)
        # Saved before anything else can fail.
        team.by_leader(lambda: products.save_weights(run, engine, folder))
        folder.try_publishing()
        answers = task.answers(engine, loop.layout)

        def conclude() -> None:
            products.describe(run, loop, state, answers, folder)
            trackers.finish(folder.result())
            try:
                products.merge(run, folder)
            finally:
                folder.try_publishing()

        team.by_leader(conclude)


def _begin(run: Run, loop: Loop) -> State:
    task, engine, layout = loop.task, loop.engine, loop.layout
    used = engine.memory().used_bytes
    run_id = layout.team.broadcast(os.urandom(8).hex())
    scores = task.begin(engine, layout, loop.batches(0, loop.schedule.steps_per_epoch))
    if scores:
        notice(f"Before tuning, the eval loss is {scores['eval_loss']:.4f}.")
    answers = dict(
        zip((prompt.shown for prompt in task.prompts), task.answers(engine, layout), strict=True)
    )
    return State(run_id, run.model.repository.revision, finite(scores), answers, used)


def _load_engine(run: Run, team: Team) -> Engine:
    config = run.config
    engine = engines.load(
        run.engine, EngineSetup(run.model, run.make_adapter, config, run.labels, team)
    )
    stored = config.model.quantize if config.model.quantize != "none" else engine.dtype
    notice(
        f"Loaded with {run.engine} on {engine.device.name}: {size(engine.weight_bytes())} of "
        f"{stored if config.lora.rank else 'float32'} weights, and "
        f"{engine.trainable_parameters():,} parameters to train."
    )
    if new := run.model.new_tokens:
        notice(f"The embeddings of {len(new):,} new token(s) are trained too.")
    if team.size > 1:
        notice(f"Each of the {team.size} processes takes its share of every batch.")
    if engine.mesh != (1, 1, 1):
        axes = engine.mesh._replace(dp=engine.mesh.dp * team.size)._asdict()
        notice(f"The mesh is {', '.join(f'{axis}={count}' for axis, count in axes.items())}.")
    if idle := engine.device.idle:
        notice(f"{idle} of this host's devices stay idle.")
    return engine
