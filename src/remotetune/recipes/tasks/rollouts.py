"""Has the model complete prompts, over several turns if it calls tools."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from remotetune.errors import DataError
from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.data.tokens import Example, Tokens
from remotetune.recipes.engines import sampler
from remotetune.recipes.engines.base import Engine, Sampling
from remotetune.recipes.engines.generation import Reader
from remotetune.recipes.engines.microbatching import Microbatcher
from remotetune.recipes.scoring.calls import Completion, Question
from remotetune.recipes.scoring.functions import NamedFunction
from remotetune.recipes.tasks import tool_use
from remotetune.recipes.tasks.sft import answered


@dataclass
class Rollout:
    question: Question
    # The most tokens that may follow the prompt.
    limit: int
    ids: list[int] = field(default_factory=list)
    # Whether the model has written each of those.
    is_own: list[bool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)

    @property
    def example(self) -> Example:
        prompt = self.question.prompt.ids
        learned = np.array([False] * len(prompt) + self.is_own)
        return Example((Tokens(np.array(prompt + self.ids, np.int32), learned),), False)

    def add(self, ids: list[int], messages: list[Message], *, is_own: bool) -> None:
        self.ids += ids
        self.is_own += [is_own] * len(ids)
        self.messages += messages


@dataclass(frozen=True)
class Policy:
    encoder: ChatEncoder
    tools: Sequence[NamedFunction]
    max_turns: int | None

    def complete(
        self,
        engine: Engine,
        batcher: Microbatcher,
        questions: Sequence[Question],
        sampling: Sampling,
        limit: int,
        step: int = 0,
    ) -> list[Rollout]:
        """Tools run in the main process."""
        encoder, turns = self.encoder, 0
        # A sample of the settings may be longer than a row may be.
        rooms = (max(1, encoder.max_length - len(one.prompt.ids)) for one in questions)
        every = [Rollout(x, min(limit, room)) for x, room in zip(questions, rooms, strict=True)]
        live = dict(enumerate(every))
        while live:
            requests = [
                sampler.Request(
                    x.question.prompt.ids + x.ids, x.limit - len(x.ids), step, row, len(x.ids)
                )
                for row, x in live.items()
            ]
            batches = sampler.sample(engine, requests, sampling, encoder.context, sampler.LARGE)
            written = answered(batches, len(requests), batcher)
            for one, request, ids in zip(live.values(), requests, written, strict=True):
                prompt = dataclasses.replace(one.question.prompt, ids=request.prompt)
                one.add(ids, [Reader(encoder).message(prompt, ids)], is_own=True)
            if not self.tools or (turns := turns + 1) == self.max_turns:
                break
            live = self._with_results(batcher, live)
        return every

    def completion(self, rollout: Rollout) -> Completion:
        last, is_text = rollout.messages[-1], isinstance(rollout.question.value, str)
        value = last["content"] if is_text else rollout.messages
        if self.tools:
            return Completion(value, rollout.ids, self._is_cut(rollout))
        text = self.encoder.decode(self.encoder.written(rollout.ids), special=False)
        whole = text if is_text else [{"role": "assistant", "content": text}]
        return Completion(value, rollout.ids, self._is_cut(rollout), whole)

    def _with_results(self, batcher: Microbatcher, live: dict[int, Rollout]) -> dict[int, Rollout]:
        """Those that go on. One ends at its calls if their results do not fit."""
        calling = {
            row: one
            for row, one in live.items()
            if "tool_calls" in one.messages[-1] and len(one.ids) < one.limit
        }
        turns = [one.messages[-1] for one in calling.values()]
        every = batcher.process_group.on_main(lambda: tool_use.results_of(self.tools, turns))
        going = {}
        for (row, one), turn, results in zip(calling.items(), turns, every, strict=True):
            with contextlib.suppress(DataError):
                ids = tool_use.following(self.encoder, one.question.row, turn, results)
                if len(one.ids) + len(ids) < one.limit:
                    one.add(ids, results, is_own=False)
                    going[row] = one
        return going

    def _is_cut(self, rollout: Rollout) -> bool:
        return rollout.ids[-1] not in self.encoder.end_tokens
