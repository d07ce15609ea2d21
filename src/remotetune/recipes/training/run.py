"""A run from start to end: load, resume or begin, train, save, publish."""

import contextlib
import copy
import dataclasses
import functools
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from remotetune.errors import RewardError
from remotetune.full_disk import retry_if_disk_full
from remotetune.recipes import engines, tasks, tracking
from remotetune.recipes.config import example
from remotetune.recipes.distributed.preemption import Stopped, exit_as_terminated
from remotetune.recipes.distributed.process_group import ProcessGroup
from remotetune.recipes.messages.library_logs import quiet
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.messages.oom import explaining_memory_errors
from remotetune.recipes.models.lora import renamed
from remotetune.recipes.output import directory, sync
from remotetune.recipes.output.bucket_lock import BucketLock
from remotetune.recipes.output.checkpoint import Checkpoint, TrainState
from remotetune.recipes.output.directory import OutputFolder
from remotetune.recipes.output.evaluation import Evaluations
from remotetune.recipes.output.metrics import Metrics, eval_names, formatted
from remotetune.recipes.output.push import push_result
from remotetune.recipes.output.result import TuningResult
from remotetune.recipes.output.run_identity import REWARD_SOURCE, UNREAD, is_legacy
from remotetune.recipes.output.verdict import verdict
from remotetune.recipes.planning.eval_steps import eval_steps
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.scoring.callbacks import Callbacks
from remotetune.recipes.tasks.scorer import Scorer
from remotetune.recipes.training import artifacts, multiprocess, provenance
from remotetune.recipes.training.checkpointer import Checkpointer
from remotetune.recipes.training.evaluator import Evaluator
from remotetune.recipes.training.loading import Placement
from remotetune.recipes.training.loop import Loop
from remotetune.recipes.training.progress import Progress
from remotetune.recipes.training.run_weights import RunWeights
from remotetune.recipes.training.trainer import Trainer


def train(run: RunSpec, folder: OutputFolder) -> TuningResult:
    """Only the main rank prints and writes. Every rank returns its result."""
    count = engines.processes_on_host(run.engine, run.config)
    try:
        if count > 1:
            return multiprocess.on_each_device(functools.partial(train_on_rank, run, folder), count)
        return train_on_rank(run, folder)
    except Stopped:
        exit_as_terminated()


def train_on_rank(
    run: RunSpec, folder: OutputFolder, rendezvous: Path | None = None
) -> TuningResult:
    with contextlib.ExitStack() as stack:
        stack.enter_context(quiet(run.config.verbose))
        group = engines.join(run.engine, run.config.device, rendezvous)
        stack.enter_context(explaining_memory_errors())
        if not group.is_main:
            folder = OutputFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(folder.explaining_full_disk())
        lock = stack.enter_context(contextlib.ExitStack())

        def is_finished() -> bool:
            sync.fetch(folder, run.identity, checkpoints=False)
            if folder.check(run.identity):
                return True
            retry_if_disk_full(lambda: lock.enter_context(folder.locked()), notice)
            if folder.bucket:
                lock.enter_context(BucketLock(folder.bucket))
            # Another run may have come and gone before the lock.
            sync.fetch(folder, run.identity, checkpoints=True)
            return bool(folder.check(run.identity))

        try:
            if group.on_main(is_finished):
                group.on_main(lambda: _merge_later(run, folder, lock))
            else:
                with Progress() as progress:
                    _train(run, folder, group, progress)
        except Stopped:
            # Once one process has gone, a launcher soon ends the rest.
            group.on_main(lock.close)
            raise
        return group.on_main(lambda: _publish(run, folder))


def _merge_later(run: RunSpec, folder: OutputFolder, lock: contextlib.ExitStack) -> None:
    lock.close()
    folder.tell_what_it_lacks(run.config)
    if folder.lacks_merge(run.config):
        with folder.locked():
            artifacts.merge(run, folder)


def _publish(run: RunSpec, folder: OutputFolder) -> TuningResult:
    sync.publish(folder)
    result = folder.result()
    push_result(result, run.config.push_to_hub)
    return result


def _train(run: RunSpec, folder: OutputFolder, group: ProcessGroup, progress: Progress) -> None:
    saved = _last_checkpoint(folder, group)
    if saved:
        run = run.resumed(group.on_main(lambda: folder.read(directory.CONFIG)))
    # The hosts' clocks may show different days.
    run = dataclasses.replace(run, model=run.model.dated(group.broadcast(run.model.template_date)))
    config = run.config
    data = "the built-in example" if config.data.path == example.DATA else run.train_rows.facts.name
    notice(
        f"Tuning {config.model.name} on {data}: {len(run.train_rows):,} rows, and "
        f"{len(run.eval_rows):,} for evaluation."
    )
    for note in run.notes:
        notice(note)
    progress.phase("tokenizing")
    task = tasks.create(
        config, run.model, run.train_rows, run.eval_rows, run.labels, run.inputs.code
    )
    scorer = Scorer(task, run.inputs.code.metrics)
    if not (saved or run.inputs.code.is_tried):
        group.on_main(scorer.try_functions)
    placement = Placement.checked(run, task, group)
    progress.phase("loading")
    notes = provenance.notes(run, task.notes)
    engine, microbatcher = placement.load(task.training.among)
    weights, due = RunWeights(run, engine, group, notes, folder), eval_steps(run, task)
    evaluator = Evaluator(scorer, weights, microbatcher, progress, frozenset(due))
    loop = Loop(Trainer._of(run, engine, microbatcher), task, config, progress, evaluator)
    settings = provenance.stored_config(
        run, engine, microbatcher, placement.device, loop.schedule.steps, due
    )
    callbacks = Callbacks(run.inputs.code.callbacks if group.is_main else ())
    if saved:
        state, saved = _resume(run, loop, saved, folder, callbacks), None  # Lets its arrays go.
    else:
        folder.set_aside_unfinished()
        weights.restore_best(None)
        retry_if_disk_full(lambda: folder.write(directory.CONFIG, settings), notice)
        group.on_main(lambda: sync.publish(folder))  # A bucket that cannot be written shows now.
        state = _begin(run, loop)

    def snapshot() -> Checkpoint:
        parts = engine.trainable_state(), engine.optimizer_state(), task.state()
        return Checkpoint(state, *parts, weights.best_file, weights.context_file)

    with tracking.Trackers(config, settings, state, folder, group) as trackers:

        def record(line: Metrics) -> None:
            folder.record(line)
            trackers.log(line)
            callbacks.call(line)

        with (
            loop.microbatcher.stop.watching(),
            _letting_rewards_be_fixed(folder, group),
            Checkpointer(folder, state, snapshot, config, group) as saver,
        ):
            loop.run(state, record, saver, folder.path / directory.PROFILE)
        # Saved before anything else can fail.
        progress.phase("saving")
        weights.save_last()
        group.on_main(lambda: sync.try_publishing(folder))
        answers = _answers(loop)
        weights.finish(best_is_earlier=state.evaluations.best_step not in (None, state.step))

        def finish_run() -> None:
            finished = run, loop, notes, state, answers, folder
            retry_if_disk_full(lambda: artifacts.describe(*finished), notice)
            trackers.finish(result := folder.result())
            for line in verdict(result.metrics, result.history):
                notice(line)
            if config.merge:
                progress.phase("merging")
            try:
                artifacts.merge(run, folder)
            finally:
                sync.try_publishing(folder)

        group.on_main(finish_run)


@contextlib.contextmanager
def _letting_rewards_be_fixed(folder: OutputFolder, group: ProcessGroup) -> Iterator[None]:
    """Their source is part of a run's identity, so it could not otherwise go on once fixed."""
    try:
        yield
    except RewardError:
        group.on_main(lambda: _set_reward_source(folder, UNREAD))
        raise


def _set_reward_source(folder: OutputFolder, source: object) -> None:
    stored = folder.read(directory.CONFIG)
    if stored["identity"].get(REWARD_SOURCE) != source:
        stored["identity"][REWARD_SOURCE] = source
        retry_if_disk_full(lambda: folder.write(directory.CONFIG, stored), notice)
        sync.try_publishing(folder)


def _resume(
    run: RunSpec, loop: Loop, saved: Checkpoint, folder: OutputFolder, callbacks: Callbacks
) -> TrainState:
    task, engine, state = loop.task, loop.engine, saved.state
    if task.state() and run.begun and is_legacy(run.begun["identity"]):
        # Its reference logprobs are of tokens that the template may now give otherwise.
        task.begin(engine, loop.microbatcher, loop.batches(0, loop.schedule.steps_per_epoch))
    else:
        task.restore(saved.task, state.step)
    parts = (renamed(x, engine.lora_targets.linears) for x in (saved.weights, saved.optimizer))
    engine.restore(*map(loop.microbatcher.process_group.broadcast_tensors, parts))
    loop.trainer._step, loop.trainer._loss_scale = state.step, state.loss_scale
    retry_if_disk_full(lambda: folder.rewind(state), notice)
    loop.evaluator.weights.restore_best(saved.best)
    known = copy.deepcopy(state.history[-1:])
    loop.evaluator.evaluate_if_due(state)
    source = run.identity.get(REWARD_SOURCE)
    loop.microbatcher.process_group.on_main(lambda: _set_reward_source(folder, source))
    if state.history[-1:] != known:  # It was stopped in that evaluation.
        retry_if_disk_full(lambda: folder.write_metrics(state.history), notice)
        callbacks.call(state.history[-1])
    notice(f"Resuming after step {state.step}.")
    return state


def _last_checkpoint(folder: OutputFolder, group: ProcessGroup) -> Checkpoint | None:
    """Only the main rank gets its weights and optimizer state."""
    loaded: list[Checkpoint] = []

    def load() -> Checkpoint | None:
        loaded.extend(filter(None, [folder.checkpoints.load()]))
        return dataclasses.replace(loaded[0], weights={}, optimizer={}) if loaded else None

    shared = group.on_main(load)
    return loaded[0] if loaded else shared


def _begin(run: RunSpec, loop: Loop) -> TrainState:
    task, engine, microbatcher = loop.task, loop.engine, loop.microbatcher
    used = engine.memory().used_bytes
    run_id = microbatcher.process_group.broadcast(os.urandom(8).hex())
    first = loop.evaluator.begin(loop.batches(0, loop.schedule.steps_per_epoch))
    if eval_names(first.metrics):
        known = {x: first.metrics[x] for x in eval_names(first.metrics)}.items()
        told = (f"{name.replace('eval_', 'eval ', 1)} is {formatted(name, x)}" for name, x in known)
        notice(f"Before tuning, the {', '.join(told)}.")
    answers = dict(zip((prompt.shown for prompt in task.prompts), _answers(loop), strict=True))
    state = TrainState(run_id, run.model.repository.revision, first.metrics, answers, used)
    state.evaluations = Evaluations(first, errors=dict(first.errors))
    return state


def _answers(loop: Loop) -> list[str]:
    if loop.task.prompts:
        loop.progress.phase("sampling")
    return loop.task.answers(loop.engine, loop.microbatcher)
