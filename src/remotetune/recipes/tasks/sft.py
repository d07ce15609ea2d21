"""Supervised tuning: learn each row's answer."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.tokenized_dataset import Tokenizing
from remotetune.recipes.engines import generation, prompts
from remotetune.recipes.engines.base import Engine, Sampling
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.messages.notices import counting, notice
from remotetune.recipes.output.evaluation import Evaluation
from remotetune.recipes.scoring.calls import Completion, Question
from remotetune.recipes.tasks.base import Task, TaskSetup

# How much longer than the longest of the rows' own an answer may be.
_ROOM_FOR_ANSWERS = 1.5


class Sft(Task):
    def __init__(self, setup: TaskSetup) -> None:
        data, train_rows, eval_rows = setup.config.data, setup.train_rows, setup.eval_rows
        encoder = setup.model.load_encoder(data.max_length, data.chat_template_kwargs)
        if not encoder.has_own_template and train_rows and train_rows[0].text is None:
            notice("The model has no chat template, so a plain one is used and saved with it.")
        self._encoder = encoder
        super().__init__(setup)
        some = train_rows or eval_rows
        self._asking = prompts.PromptStyle.like(some[0], some.facts, data, encoder)
        self._systems = {rows.facts.system for rows in (train_rows, eval_rows) if rows}
        self.prompts = self._choose_prompts((self.held_out or self.training).rows)

    def _choose_prompts(self, rows: Sequence[Row]) -> list[prompts.Prompt]:
        return prompts.choose_prompts(self.config, rows, self._encoder, self._asking)

    def _tokenizing(self, setup: TaskSetup) -> Tokenizing:
        chat, skips = self._encoder, setup.config.data.skip_bad_rows
        return Tokenizing(chat.example, chat.key, chat.max_length, skips, chat.prefetched)

    @property
    def notes(self) -> dict[str, Any]:
        system = self._asking.system if len(self._systems) == 1 else self.config.data.system
        return self._asking.notes(self._encoder) | {"system": system}

    def answers(self, engine: Engine, batcher: Microbatcher) -> list[str]:
        written = self._generate(engine, batcher, self.prompts, self.config.sample_tokens)
        return list(map(generation.Reader(self._encoder).text, self.prompts, written))

    def question(self, row: Row) -> Question:
        prompt = prompts.from_row(row, self._encoder)
        text = prompt.expected or ""
        ids = self._encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if row.text is not None or row.asks_in_text:
            return Question(row, prompt, prompt.shown, Completion(text, ids))
        *asked, answer = map(_without_weight, row.messages[: row.answers[-1] + 1])
        return Question(row, prompt, asked, Completion([answer | {"content": text}], ids))

    def completions(
        self, engine: Engine, batcher: Microbatcher, questions: Sequence[Question], own: Evaluation
    ) -> list[Completion | None]:
        encoder, limit = self._encoder, self.answer_tokens
        lengths = {n: len(question.prompt.ids) for n, question in enumerate(questions)}
        # By length, so that little of a batch is padding.
        order = sorted(
            (n for n in lengths if 0 < lengths[n] < encoder.max_length), key=lengths.__getitem__
        )
        written = self._generate(engine, batcher, [questions[n].prompt for n in order], limit)
        found: list[Completion | None] = [None] * len(questions)
        for number, ids in zip(order, written, strict=True):
            is_text = isinstance(questions[number].value, str)
            reader = generation.Reader(encoder, "text" if is_text else "message")
            answer = reader.read(questions[number].prompt, ids)
            value = answer if isinstance(answer, str) else [answer]
            found[number] = Completion(value, ids, len(ids) >= limit)
        return found

    @cached_property
    def answer_tokens(self) -> int:
        if self.config.metric_tokens:
            return self.config.metric_tokens
        # A sequence ends with the last answer that it has.
        marks = (seq.learned[::-1] for example in self.held_out for seq in example.sequences)
        longest = max((int(np.argmin(learned)) for learned in marks), default=0)
        return max(self.config.sample_tokens, math.ceil(_ROOM_FOR_ANSWERS * longest))

    def _generate(
        self, engine: Engine, batcher: Microbatcher, asked: Sequence[prompts.Prompt], tokens: int
    ) -> list[list[int]]:
        sampling, reader = Sampling(self._encoder.end_tokens), generation.Reader(self._encoder)
        batches = generation.generate(engine, reader, asked, sampling, tokens)
        return answered(batches, len(asked), batcher)


def answered(
    batches: Iterator[list[list[int]]], count: int, batcher: Microbatcher
) -> list[list[int]]:
    """A run can be stopped between two batches."""
    written: list[list[int]] = []
    for done in counting(range(count), "Answering", "prompts"):
        if done == len(written):
            batcher.stop.check()
            written += next(batches)
    return written


def _without_weight(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "weight"}
