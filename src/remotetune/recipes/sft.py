"""Supervised tuning."""

import dataclasses
from typing import Any

from remotetune.recipes import engines, example
from remotetune.recipes.adapter import Adapter
from remotetune.recipes.data.examples import tokenize_rows
from remotetune.recipes.engines.base import Engine, EngineSetup, Sampling
from remotetune.recipes.memory import explaining_memory_errors
from remotetune.recipes.notices import notice, size
from remotetune.recipes.run import Run, Sources
from remotetune.recipes.settings import ConfigSource, resolve
from remotetune.recipes.team import ALONE, Team
from remotetune.recipes.training import loop, output, provenance, samples
from remotetune.recipes.training.output import OutputFolder
from remotetune.recipes.training.result import Sample, TuningResult
from remotetune.recipes.training.schedule import Schedule


def sft(config: ConfigSource = None, /, **settings: Any) -> TuningResult:
    """Tune a model on a data file's answers, in this process. Takes what `run_tuning` takes."""
    resolved = resolve(config, settings)
    folder = OutputFolder(output.output_path(resolved))
    return run_sft(Run.check(resolved, Sources.of(resolved)), folder)


def run_sft(run: Run, folder: OutputFolder, team: Team = ALONE) -> TuningResult:
    """Each host of a team needs a folder of its own."""
    if finished := folder.check(run.identity):
        return finished
    with folder.claimed(), explaining_memory_errors():
        # Another run may have come and gone before the claim.
        return folder.check(run.identity) or _train(run, folder, team)


def _train(run: Run, folder: OutputFolder, team: Team) -> TuningResult:
    config = run.config
    data = "the built-in example" if config.data.path == example.DATA else run.sources.data.name
    notice(
        f"Tuning {config.model.name} on {data}: {len(run.train_rows):,} rows, and "
        f"{len(run.eval_rows):,} for evaluation."
    )
    if run.unused_columns:
        notice(f"These columns are not used: {', '.join(run.unused_columns)}.")
    codec = run.model.load_codec(config.data.max_length)
    if not codec.has_own_template and run.train_rows[0].text is None:
        notice("The model has no chat template, so a plain one is used and saved with the adapter.")
    training = tokenize_rows(run.train_rows, codec, "training")
    held_out = tokenize_rows(run.eval_rows, codec, "eval").kept
    prompts = samples.choose_prompts(config, run.eval_rows or run.train_rows, codec)
    sampling = Sampling(config.sample_tokens, codec.end_tokens)

    engine, adapter = _load_engine(run, team)
    layout = loop.Layout.choose(engine, config, [*training.kept, *held_out], team)
    resolved = {
        "engine": run.engine,
        "model.dtype": engine.dtype,
        "model.revision": run.model.repository.revision,
        "data.max_length": codec.max_length,
        "data.packing": layout.packing,
        "lora.rank": adapter.rank,
        "lora.alpha": adapter.alpha,
        "train.steps": Schedule(config.train, len(training.kept)).steps,
        "train.epochs": None,
        "train.micro_batch_tokens": layout.bin_tokens,
    }
    folder.set_aside_unfinished()
    folder.write(output.CONFIG, provenance.stored_config(run, resolved))

    loss_before = loop.mean_loss(engine, layout, held_out)
    if loss_before is not None:
        notice(f"Before tuning, the eval loss is {loss_before:.4f}.")
    before = samples.answers(engine, codec, prompts, sampling)
    totals = loop.train(engine, layout, config, training.kept, held_out, folder.record)

    # Saved before anything else can fail.
    saved = folder.path / output.ADAPTER
    engine.adapter().save(
        saved, base=run.model.base, dropout=config.lora.dropout, shapes=engine.shapes
    )
    codec.tokenizer.save_pretrained(saved)
    after = samples.answers(engine, codec, prompts, sampling)
    answered = (
        Sample(prompt.shown, old, new, prompt.expected)
        for prompt, old, new in zip(prompts, before, after, strict=True)
    )
    folder.write(output.SAMPLES, [dataclasses.asdict(sample) for sample in answered])
    summary = dataclasses.asdict(totals) | {
        "eval_loss_before": loss_before,
        "peak_memory_bytes": engine.peak_memory_bytes(),
        "weight_bytes": engine.weight_bytes(),
        "trainable_parameters": adapter.parameters,
        "train_rows": len(training.kept),
        "eval_rows": len(held_out),
        "truncated_rows": training.truncated,
        "dropped_rows": training.dropped,
        "engine": run.engine,
        "device": engine.device.name,
    }
    (saved / "README.md").write_text(provenance.model_card(run, summary), "utf-8")
    folder.write(output.SUMMARY, summary)
    return folder.result()


def _load_engine(run: Run, team: Team) -> tuple[Engine, Adapter]:
    """The engine, and the adapter that it starts from."""
    config = run.config
    setup = EngineSetup(
        run.model,
        run.make_adapter,
        seed=config.seed,
        dropout=config.lora.dropout,
        weight_decay=config.train.weight_decay,
        gradient_checkpointing=config.train.gradient_checkpointing,
        team=team,
    )
    engine = engines.load(run.engine, setup)
    adapter = engine.adapter()
    stored = engine.dtype if config.model.quantize == "none" else config.model.quantize
    notice(
        f"Loaded with {run.engine} on {engine.device.name}: {size(engine.weight_bytes())} of "
        f"{stored} weights, and {adapter.parameters:,} parameters to train."
    )
    if team.size > 1:
        notice(f"Each of the {team.size} hosts takes its share of every batch.")
    if idle := engine.device.count - 1:
        notice(f"This version trains on one device of a host; the other {idle} stay idle.")
    return engine, adapter
