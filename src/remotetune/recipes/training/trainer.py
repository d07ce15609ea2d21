"""`Trainer`: a loaded model with its optimizer. The built-in loop drives one, and so can users."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from remotetune.errors import ConfigError
from remotetune.recipes import engines
from remotetune.recipes.config.functions import Function
from remotetune.recipes.config.loading import ConfigSource
from remotetune.recipes.config.lr_schedule import Schedule
from remotetune.recipes.engines.base import Engine
from remotetune.recipes.engines.decoding import Decoding
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.library_logs import quiet
from remotetune.recipes.messages.notices import notice
from remotetune.recipes.messages.oom import explaining_memory_errors
from remotetune.recipes.models.tensors import Tensor
from remotetune.recipes.output.metrics import Metrics, finite
from remotetune.recipes.planning.run_spec import RunSpec
from remotetune.recipes.tasks.token_losses import MeanLoss, nll
from remotetune.recipes.training import mirroring, own_loop, saved_state
from remotetune.recipes.training.gradient import Batch, Gradient
from remotetune.recipes.training.loading import Placement
from remotetune.recipes.training.mirroring import Mirrored, on_every_rank
from remotetune.recipes.training.weights import Weights

Location = str | os.PathLike[str]


class Trainer(Mirrored):
    """A model with its adapter and optimizer, for a training loop of your own.

    It takes a run's settings, as `recipes.sft` does. The rows come with each call, and are read
    as the `data` section says. On several hosts, each has to make the same calls.

    Raises:
        ConfigError: A setting cannot work, or names a task.
        ModelError: The model cannot be loaded.
    """

    __module__ = "remotetune.recipes"

    _undone_by: ClassVar[dict[str, str]] = {"forward_backward": "_discard_gradient"}
    _gradient: Gradient | None = None
    _loss_scale: float | None = None
    _step = 0
    # The answers that have been drawn since the last step.
    _drawn = 0

    def __init__(self, config: ConfigSource = None, /, **settings: Any) -> None:
        run = own_loop.run_spec(config, settings)
        if (count := engines.processes_on_host(run.engine, run.config)) > 1:
            mirroring.start(self, functools.partial(_loaded, run), count)
        else:
            self._load(run, None)

    @classmethod
    def _of(cls, run: RunSpec, engine: Engine, microbatcher: Microbatcher) -> Self:
        made = cls.__new__(cls)
        made._begin(run, engine, microbatcher)
        return made

    @property
    @on_every_rank
    def step(self) -> int:
        """How many optimizer steps have been taken."""
        return self._step

    @on_every_rank
    def forward_backward(
        self,
        rows: Iterable[Any] | Batch,
        *,
        loss: Function | None = None,
        inputs: Mapping[str, Sequence[Any]] | None = None,
        temperature: float = 1.0,
    ) -> dict[str, Any]:
        """Add to the step's gradient that of the mean loss over these rows' learned tokens.

        Args:
            rows: In any shape that sft takes, or as `sample(returns="tokens")` gives them.
            loss: `loss(xp, logprobs, **inputs)` gives each token's loss, in the array library
                `xp`. The default is `-logprobs`.
            inputs: By name, an item for each row: a number, or one for each of its learned tokens.
            temperature: The logits are divided by it, as they were for sampling.

        Returns:
            A dictionary with the `loss`, and the number of learned `tokens`.
        """
        engine, batcher = self._engine, self._microbatcher
        if not isinstance(rows, Batch):
            examples = self._rows.examples(rows, temperature, keeps_all=bool(inputs))
            mean = MeanLoss.checked(engine, loss or nll, inputs or {}, temperature, examples)
            step = batcher.step(engine, examples, list(range(len(examples))))
            rows = Batch(step, functools.partial(mean.accumulate, engine, batcher, step))
        if not self._gradient:
            scale = Gradient.scale_for(engine, self._step + 1, self._loss_scale)
            self._gradient = Gradient(engine, batcher, self._run.config.seed, self._step + 1, scale)
        with self._dropping_gradient_on_error():
            return self._gradient.add(rows)

    @on_every_rank
    def optim_step(self, learning_rate: float | None = None) -> dict[str, Any]:
        """Clip and apply the gradient that has been added up. One that is not finite is skipped.

        Args:
            learning_rate: By default that of the settings, on its schedule if `train.steps` is set.

        Returns:
            A dictionary with `step`, `learning_rate` and `grad_norm`, and `skipped` if it was.
        """
        if not (gradient := self._gradient):
            raise ConfigError("There is no gradient to apply.\n  Call forward_backward first.")
        rate = self._rate(learning_rate)
        with self._dropping_gradient_on_error():
            norm = gradient.norm()
        line: Metrics = {"step": gradient.step} | finite({"learning_rate": rate, "grad_norm": norm})
        if self._engine.dtype == "float16":
            line["loss_scale"] = gradient.scale
        self._step, self._drawn = gradient.step, 0
        if not math.isfinite(gradient.loss + norm):
            # It says nothing of the scale, since none would have served.
            self._discard_gradient()
            notice(f"Step {self._step} is skipped, because its loss or gradient is not finite.")
            return line | {"skipped": True}
        self._gradient, self._loss_scale = None, line.get("loss_scale")
        limit = self._run.config.train.max_grad_norm or math.inf
        self._engine.optim_step(rate, (limit / norm if norm > limit else 1.0) / gradient.scale)
        return line

    @on_every_rank
    def logprobs(self, rows: Iterable[Any], *, temperature: float = 1.0) -> list[Tensor]:
        """For each row, an array with the log-probability of each of its learned tokens."""
        examples = self._rows.examples(rows, temperature, keeps_all=True)
        found = self._microbatcher.token_logprobs(self._engine, examples, temperature)
        return np.split(found, np.cumsum([example.labels for example in examples[:-1]]).tolist())

    @on_every_rank
    def sample(
        self,
        prompts: str | Sequence[Any],
        *,
        system: str | None = None,
        tools: Sequence[Any] | None = None,
        template: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        returns: own_loop.Returns = "text",
        n: int = 1,
        stop: str | Sequence[str] | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
    ) -> list[Any]:
        """Answer with the weights as they are now. The arguments are those of `recipes.sample`.

        Each call draws anew, from the seed of the settings. With `returns="tokens"` an answer is a
        dictionary with `text`, `prompt_ids` and `completion_ids`, which serves as a row.
        """
        decoding = Decoding(
            system=system,
            template=template,
            chat_template_kwargs=chat_template_kwargs,
            returns="text" if returns == "tokens" else returns,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=self._run.config.seed,
            stop=stop,
        )
        asked = prompts, tools, n, decoding, (self._step, self._drawn)
        answers = self._rows.answers(self._engine, *asked, as_tokens=returns == "tokens")
        self._drawn += len(answers)
        return answers

    @on_every_rank
    def save(self, output: Location, *, overwrite: bool = False) -> Path:
        """Write the PEFT adapter, or with `lora.rank=0` the model, and return its folder.

        Raises:
            OutputError: The folder is not empty, and neither has this trainer written it nor is
                `overwrite` true.
        """
        return self._saver.save(self._weights, output, overwrite)

    @on_every_rank
    def save_state(self, output: Location, *, overwrite: bool = False) -> Path:
        """As `save`, but write a checkpoint: the weights, the optimizer's state and the step."""
        if self._gradient:
            raise ConfigError(
                "A state holds no gradient, and there is one.\n  Call optim_step first."
            )
        counts = saved_state.Counts(self._step, self._drawn, self._loss_scale)
        return self._saver.save_state(self._weights, counts, output, overwrite)

    @on_every_rank
    def load_state(self, checkpoint: Location) -> None:
        """Go on from what `save_state` wrote, or from a run's checkpoint, on any engine and mesh.

        Raises:
            ModelError: It is damaged, or was trained with other settings.
        """
        counts, notes = saved_state.load(self._weights, checkpoint)
        self._step, self._drawn, self._loss_scale = counts
        if notes and self._step:
            self._rows.go_on_from(notes)
        self._discard_gradient()

    def _load(self, run: RunSpec, rendezvous: Path | None) -> None:
        with quiet(run.config.verbose), explaining_memory_errors():
            group = engines.join(run.engine, run.config.device, rendezvous)
            date = group.broadcast(run.model.template_date)
            run = dataclasses.replace(run, model=run.model.dated(date))
            self._rows = own_loop.Rows(run)
            self._begin(run, *Placement.checked(run, None, group).load(self._rows.among))
            self._saver = saved_state.Saver()

    def _begin(self, run: RunSpec, engine: Engine, microbatcher: Microbatcher) -> None:
        self._run, self._engine, self._microbatcher = run, engine, microbatcher

    @property
    def _weights(self) -> Weights:
        return Weights(self._run, self._engine, self._microbatcher.process_group, self._rows.notes)

    def _rate(self, given: float | None) -> float:
        train = self._run.config.train
        if given is None and train.steps:
            return Schedule(train, 1).learning_rate(min(self._step + 1, train.steps))
        rate = train.learning_rate if given is None else given
        if not (isinstance(rate, int | float | np.floating) and 0 <= rate < math.inf):
            raise ConfigError(f"learning_rate is {rate!r}.\n  Give a number from 0 up.")
        return float(rate)

    @contextlib.contextmanager
    def _dropping_gradient_on_error(self) -> Iterator[None]:
        """A part of one must not reach the weights."""
        try:
            yield
        except BaseException:
            self._discard_gradient()
            raise

    def _discard_gradient(self) -> None:
        self._gradient = None
        self._engine.discard_gradient()


def _loaded(run: RunSpec, rendezvous: Path | None) -> Trainer:
    made = Trainer.__new__(Trainer)
    made._load(run, rendezvous)
    return made
