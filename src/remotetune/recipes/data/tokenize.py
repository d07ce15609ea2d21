"""Turns rows into tokens through the model's chat template, and marks those to be learned."""

import bisect
import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from remotetune.errors import DataError, ModelError
from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.templates.chat_template import Template, Turn, plain_template
from remotetune.recipes.data.templates.end_tokens import EndTokens
from remotetune.recipes.data.templates.reasoning import THINK
from remotetune.recipes.data.templates.responses import ResponseParser
from remotetune.recipes.data.templates.special_tokens import MARK, Escaper
from remotetune.recipes.data.tokens import Example, Tokens

# Token ids, and whether each is learned.
MaskedIds = tuple[list[int], list[bool]]

# A longer conversation is rendered only as far as its length limit needs.
_MAX_PREFETCHED_TURNS = 8


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Any,
        *,
        end_tokens: Iterable[int],
        max_length: int | None,
        context: int,
        embeddings: int,
        new_tokens: Collection[int] = (),
        template_kwargs: Mapping[str, Any] | None = None,
        template_date: str | None = None,
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise ModelError(
                "The tokenizer has no end token.\n"
                "  Use a causal language model, or for an encoder task='classify'."
            )
        self.tokenizer = tokenizer
        # The most positions that the model has, and the most tokens that are kept of a row.
        self.context = context
        self.max_length = min(max_length or context, context)
        self._embeddings, self._new_tokens = embeddings, new_tokens
        self._declared_ends = {*end_tokens, tokenizer.eos_token_id}
        self._adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self.has_own_template = bool(tokenizer.chat_template)
        if not self.has_own_template:
            tokenizer.chat_template = plain_template(start_token=self._adds_start)
        self._template_kwargs = dict(template_kwargs or {})
        self.template = Template(tokenizer, self._template_kwargs, template_date)
        # What `prefetched` has made, of rows by their `id` and of texts.
        self._prepared: dict[int, tuple[Row, bool]] = {}
        self._turns: dict[int, list[Turn]] = {}
        self._encoded: dict[str, list[int]] = {}

    @cached_property
    def end_tokens(self) -> list[int]:
        """Where an answer stops: the model's own end tokens, and those that we teach."""
        return sorted({*self._declared_ends, self._turn_ends.answer, self._turn_ends.call})

    @property
    def key(self) -> list[object]:
        """All that decides a row's tokens. A template may write the date into every prompt."""
        counts = [self._embeddings, len(self._new_tokens)]
        is_dated = "strftime_now" in str(self.tokenizer.chat_template)
        template = [self._template_kwargs, self.template.dialect.date.isoformat() * is_dated]
        return [fingerprint(self.tokenizer), sorted(self._declared_ends), *counts, *template]

    @contextlib.contextmanager
    def prefetched(self, rows: Sequence[Row]) -> Iterator[None]:
        """Makes these rows' examples faster, by encoding all their texts at once on every core."""
        texts = []
        for row in (side for one in rows for side in (one, one.rejected) if side):
            if row.text is not None:
                texts.append(row.text)
            elif len(row.answers) <= _MAX_PREFETCHED_TURNS:
                with contextlib.suppress(DataError):  # The row raises it again in its turn.
                    ready, _ = self._prepared[id(row)] = self.prepared(row)
                    turns = self._turns[id(ready)] = list(self.template.turns(ready))
                    texts += (prompt for prompt, _, _ in turns)
                    texts += (self._before(prompt) + answer for prompt, answer, _ in turns)
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            texts = [text for text in texts if MARK not in text]
            encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
            self._encoded = {text: one.ids for text, one in zip(texts, encodings, strict=True)}
        try:
            yield
        finally:
            self._prepared, self._turns, self._encoded = {}, {}, {}

    def example(self, row: Row) -> Example:
        row, is_escaped = self.prepared(row)
        sequences = self.sequences(row, most=self.max_length)
        kept = tuple(seq for ids, learned in sequences if (seq := self.cut(ids, learned)))
        truncated = any(len(ids) > self.max_length for ids, _ in sequences)
        partial = bool(row.starts and not row.stops) and self._leaves_out(row, *sequences[0])
        unasked = self.template.reasons_against_prompt(row)
        return Example(kept, truncated, is_escaped, partial, unasked)

    def prepared(self, row: Row) -> tuple[Row, bool]:
        """The row as the template is to get it, and whether it spells a special token.

        Plain text stays as it is, since a template may have been applied to it already.
        """
        if row.text is not None:
            return row, False
        if id(row) in self._prepared:
            return self._prepared[id(row)]
        row = self.template.fit(row)
        given = row.messages, row.tools, row.template_kwargs
        if not self._escaper.is_needed(given):
            return row, False
        messages, tools, kwargs = self._escaper.escaped(given)
        row = dataclasses.replace(row, messages=messages, tools=tools, template_kwargs=kwargs)
        return row, True

    def sequences(
        self, row: Row, *, separators: bool = False, most: float = math.inf
    ) -> list[MaskedIds]:
        """Of a prepared row. A conversation ends with the first answer past `most` tokens.

        With `separators`, what a template writes after an answer's end token is learned too.
        """
        if row.text is None:
            return self._conversation(row, separators, most)
        if row.stops:  # As Axolotl does: each segment by itself, and no token added.
            pieces = [(self._ids(text), is_learned) for text, is_learned in row.segments]
            marks = [is_learned for ids, is_learned in pieces for _ in ids]
            return [([token for ids, _ in pieces for token in ids], [False, *marks[1:]])]
        if row.starts:
            return [self._answers_in(row, row.text)]
        ids = self.text_prompt(row.text)
        if not self._declared_ends.intersection(self._ids(row.text.rstrip())[-1:]):
            ids.append(self.tokenizer.eos_token_id)
        return [(ids, [False] + [True] * (len(ids) - 1))]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> list[int]:
        row = Row("A prompt", None, tuple(messages), (), tools, template_kwargs=kwargs)
        row, _ = self.prepared(row)
        answered = [n for n, one in enumerate(row.messages, 1) if one["role"] == "assistant"]
        return self._ids(self.template.prompt(row, len(row.messages), max(answered, default=0)))

    def text_prompt(self, text: str) -> list[int]:
        ids, start = self._ids(text), self.tokenizer.bos_token_id
        return [start, *ids] if self._adds_start and ids[:1] != [start] else ids

    def written(self, ids: Sequence[int]) -> Sequence[int]:
        """Generated tokens up to the first end token."""
        return ids[: next((n for n, token in enumerate(ids) if token in self.end_tokens), len(ids))]

    def answer(self, ids: Sequence[int], prompt: Sequence[int]) -> str:
        """What a model wrote after a chat prompt, without its reasoning and the template's frame.

        Reasoning that has not ended is all that there is, and is given after `<think>`.
        """
        ids, frame = self.written(ids), self.template.frame
        raw, opening = self.decode(ids), ""
        start = frame.answer_start(self.decode(prompt), raw)
        if start is None:
            opener = frame.opener.strip()
            opening, start = THINK, raw.index(opener) + len(opener) if opener in raw else 0
        # Special tokens are dropped by their ids, since the model may also spell one as text.
        count = bisect.bisect_left(range(len(ids)), start, key=lambda n: len(self.decode(ids[:n])))
        straddling = len(self.decode(ids[:count])) - start
        text = self.decode(ids, special=False)
        text = text[max(0, len(self.decode(ids[:count], special=False)) - straddling) :]
        return opening + text.removesuffix(self.before_end(special=False))

    def message(
        self, ids: Sequence[int], prompt: Sequence[int], tools: list[Any] | None = None
    ) -> Message:
        """What a model wrote after a chat prompt, with its reasoning and tool calls apart.

        A call that is malformed or cut off stays in the content.
        """
        parsed = self._parser.message(self.written(ids), self.decode(prompt), tools)
        return parsed or {"role": "assistant", "content": self.answer(ids, prompt)}

    def before_end(self, *, special: bool) -> str:
        """What the template has between an answer's text and its end token, such as a tag."""
        return self.decode(self._closed(self._ids(self._turn_ends.closing))[:-1], special=special)

    def decode(self, ids: Sequence[int], *, special: bool = True) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not special))

    def _answers_in(self, row: Row, text: str) -> MaskedIds:
        """Each answer runs from its character to its end token, or else to the next turn.

        A marker may be other tokens in context than alone, so it is never looked for as tokens.
        """
        spans = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        ).get("offset_mapping")
        if spans is None:
            raise ModelError(
                "This tokenizer gives no character offsets, which an answer in plain text needs.\n"
                "  Give the rows as messages, or name a fast tokenizer in model.tokenizer."
            )
        ids, ends = self.text_prompt(text), self.end_tokens
        added = len(ids) - len(spans)
        # A token that straddles the start belongs to the answer.
        edges = np.searchsorted([end for _, end in spans], row.starts, side="right") + added
        firsts = np.maximum(edges, 1).tolist()
        breaks = np.searchsorted([start for start, _ in spans], row.breaks) + added
        learned = [False] * len(ids)
        for first, following in zip(firsts, [*firsts[1:], None], strict=True):
            limit = following or len(ids)
            stop = next((int(at) for at in breaks if first <= at < limit), limit)
            if end := next((at + 1 for at in range(first, stop) if ids[at] in ends), None):
                stop = end
            elif not following:
                ids[stop:], learned[stop:] = [self.tokenizer.eos_token_id], [True]
            elif stop == limit:
                raise DataError(
                    f"{row.place}: an answer has no end token or known user marker before the "
                    "next answer, so nothing shows where it stops.\n"
                    f"  End each answer with {self.tokenizer.eos_token}, or give the rows as "
                    "messages or segments."
                )
            learned[first:stop] = [True] * (stop - first)
        return ids, learned

    def _leaves_out(self, row: Row, ids: list[int], learned: list[bool]) -> bool:
        """Whether text follows the last answer."""
        rest = self.decode(ids[len(ids) - learned[::-1].index(True) :], special=False)
        return bool(rest.strip()) or max(row.breaks, default=-1) >= row.starts[-1]

    def _conversation(self, row: Row, separators: bool, most: float) -> list[MaskedIds]:
        """Each answer after exactly the prompt that the model would be given for it."""
        sequences: list[MaskedIds] = []
        for prompt, answer, message in self._turns.get(id(row)) or self.template.turns(row):
            start = len(ids := self._ids(prompt))
            written = self._continuation(prompt, ids, answer)
            closed = self._closed(written, calls="tool_calls" in message)
            ids += written if separators and len(written) > len(closed) else closed
            learned = [False] * start + [True] * (len(ids) - start)
            if sequences and ids[: len(sequences[-1][0])] == sequences[-1][0]:
                earlier = sequences.pop()[1]
                learned[: len(earlier)] = earlier
            sequences.append((ids, learned))
            if start >= most:
                break
        return sequences

    def _continuation(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        """An answer's tokens, as they are after its prompt's. None may span the two."""
        before = self._before(prompt)
        known = prompt_ids if before is prompt else self._cue_ids
        joint = self._ids(before + answer)
        if joint[: len(known)] == known:
            return joint[len(known) :]
        # SentencePiece puts a space before a text, and may not after a token or a line break.
        anchors = ("", self.tokenizer.eos_token, "\n")
        tries = [self._ids(anchor + answer)[len(self._ids(anchor)) :] for anchor in anchors]
        wanted = self.decode(joint)
        return next((ids for ids in tries if self.decode(known + ids) == wanted), tries[0])

    def _closed(self, answer: list[int], *, calls: bool = False) -> list[int]:
        """An answer that ends with its end-of-turn token, without the separator after it."""
        own = self._turn_ends.call if calls else self._turn_ends.answer
        for ends in ([own], self.end_tokens):
            if places := [index for index, token in enumerate(answer) if token in ends]:
                return answer[: places[-1] + 1]
        return [*answer, own]

    def _before(self, prompt: str) -> str:
        """Only a prompt's end bears on its answer's tokens, which spares encoding it all again."""
        return cue if (cue := self.template.cue) and prompt.endswith(cue) else prompt

    @cached_property
    def _cue_ids(self) -> list[int]:
        return self._ids(self.template.cue)

    @cached_property
    def _turn_ends(self) -> EndTokens:
        tokens = self.tokenizer.added_tokens_decoder.items()
        added = {number for number, token in tokens if token.content.strip()}
        dialect, eos = self.template.dialect, self.tokenizer.eos_token_id
        return EndTokens(dialect, self.template.frame, self._ids, self._declared_ends, eos, added)

    @cached_property
    def _parser(self) -> ResponseParser:
        tokens = self.tokenizer.added_tokens_decoder.items()
        special = {number: token.content for number, token in tokens if token.special}
        ends = [self.decode([token]) for token in self.end_tokens]
        before_end = self.before_end(special=False)
        return ResponseParser(self.template, self.decode, self._escaper, special, ends, before_end)

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.tokenizer, self.end_tokens, self._new_tokens)

    def _ids(self, text: str) -> list[int]:
        if text in self._encoded:
            ids = self._encoded[text].copy()
        elif MARK in text:
            ids = self._escaper.encode(text)
        else:  # A template writes its own start token, so the tokenizer must not add another.
            ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        check_embedded(ids, self.tokenizer, self._embeddings)
        return ids

    def cut(self, ids: list[int], learned: list[bool]) -> Tokens | None:
        kept = learned[: self.max_length]
        if True not in kept:
            return None
        end = len(kept) - kept[::-1].index(True)
        return Tokens(np.array(ids[:end], np.int32), np.array(learned[:end]))


def fingerprint(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else repr(sorted(tokenizer.get_vocab().items()))
    around = type(tokenizer).__name__, tokenizer.chat_template, tokenizer.special_tokens_map
    return hashlib.sha256((rules + repr(around)).encode()).hexdigest()


def check_embedded(ids: Sequence[int], tokenizer: Any, embeddings: int) -> None:
    if max(ids, default=0) >= embeddings:
        raise ModelError(
            f"The token {tokenizer.decode([max(ids)])!r} has the id {max(ids)}, and the model has "
            f"only {embeddings} embeddings.\n  Take that token out of the data."
        )
