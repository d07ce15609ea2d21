"""How a chat template frames an answer and its reasoning, to write that and to take it off."""

import dataclasses
import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Self

from remotetune.recipes.data.schemas.messages import REASONING, Message
from remotetune.recipes.data.templates.dialect import ANSWER, NEXT, QUESTION, THOUGHT, Dialect, said

THINK, END_THINK = "<think>", "</think>"
# For a template that never writes reasoning, but knows these to strip them: Gemma 4's.
_CHANNEL = "<|channel>thought\n", "\n<channel|>"


@dataclass(frozen=True)
class Frame:
    """After the question, an exchange is: header, [opener, reasoning, closer,] lead, text."""

    header: str
    opener: str
    closer: str
    lead: str

    @classmethod
    def of(cls, dialect: Dialect) -> Self:
        answer = said("assistant", ANSWER)
        plain = _after_question(dialect, answer)
        earlier = _after_question(dialect, answer, said("user", NEXT))
        openings = filter(None, [plain, earlier, _after_question(dialect, open_turn=True)])
        header = commonprefix([text.partition(ANSWER)[0] for text in openings])  # noqa: RUF071
        # What all of them share may reach into a block, or into the tag that opens or closes one.
        header = re.split(r"</?think>|<[^<>]*$", header)[0]
        lead = plain.removeprefix(header).partition(ANSWER)[0]
        frame = cls(header, *_markers(dialect, header, lead), lead)
        return dataclasses.replace(frame, lead=frame.without_empty(lead)[1])

    @property
    def uses_think_tags(self) -> bool:
        return END_THINK in self.closer

    def is_open(self, prompt: str) -> bool:
        """Whether the prompt has begun the answer's reasoning."""
        return bool(opener := self.opener.strip()) and prompt.rstrip().endswith(opener)

    def is_closed(self, prompt: str) -> bool:
        """Whether the prompt has ended the reasoning before it began, to turn thinking off."""
        return prompt.rstrip().endswith(self.closer.strip()) and not prompt.endswith(self.header)

    def without_empty(self, turn: str) -> tuple[str, str]:
        """Takes an empty block off a turn's start. Gives the space after it, and the rest."""
        opener, closer = (re.escape(text.strip()) for text in (self.opener, self.closer))
        found = re.match(rf"\s*(?:{opener})?\s*{closer}(\s*)", turn)
        return (found[1], turn[found.end() :]) if found else ("", turn)

    def following(self, prompt: str, block: str, turn: str) -> str:
        """What has to follow `prompt`, for a `turn` that is rendered without its `block`."""
        space, rest = self.without_empty(turn)
        if block and self.is_open(prompt):
            block = block.lstrip().removeprefix(self.opener.strip())
            return block.removeprefix(prompt[len(prompt.rstrip()) :]) + rest
        if block:
            return block + rest
        if self.is_open(prompt):
            return self.closer.strip() + space + rest
        if self.is_closed(prompt):
            return space.removeprefix(prompt[len(prompt.rstrip()) :]) + rest
        return turn

    def answer_start(self, prompt: str, written: str) -> int | None:
        """Where the answer begins in what a model wrote. None while it is still reasoning."""
        return self.split(prompt, written)[1]

    def split(self, prompt: str, written: str) -> tuple[str, int | None]:
        """The reasoning in what a model wrote, and its `answer_start`."""
        opener, closer, thoughts = self.opener.strip(), self.closer.strip(), ""
        # After a tool's result, some templates leave it to the model to open its turn.
        own = (self.header[n:] for n, mark in enumerate(self.header) if mark == "<")
        rest = written.removeprefix(next(filter(written.startswith, own), ""))
        if self.is_open(prompt) or rest.lstrip().startswith((opener or closer, closer)):
            thoughts, found, rest = rest.lstrip().removeprefix(opener).partition(closer)
            if not found:
                return thoughts, None
            rest = rest.lstrip()
        elif self.is_closed(prompt):
            rest = rest.lstrip()
        lead = self.lead if rest.startswith(self.lead) else self.lead.lstrip()
        return thoughts, len(written) - len(rest.removeprefix(lead))


def split_inline(content: str) -> tuple[str, str]:
    """An answer's own text up to the end of its reasoning, and the rest."""
    before, end, rest = content.rpartition(END_THINK)
    text = rest.lstrip() if end else rest
    return before + end + rest[: len(rest) - len(text)], text


def _markers(dialect: Dialect, header: str, lead: str) -> tuple[str, str]:
    """What the template writes before and after reasoning."""

    def turn(message: Message) -> str:
        return _after_question(dialect, message).removeprefix(header)

    answer, thought = said("assistant", ANSWER), {REASONING: THOUGHT}
    opener, found, rest = turn(answer | thought).partition(THOUGHT)
    between = rest.partition(ANSWER)[0]
    closers = [between.removesuffix(lead), between]
    if not found and dialect.takes_calls:  # Some show it only before a call.
        call = dialect.calling(1)[1]
        opener, found, rest = turn(call | thought).partition(THOUGHT)
        closers = [rest.removesuffix(turn(call).removeprefix(lead))]
    if found and (closer := next((text for text in closers if text.strip()), None)):
        return opener, closer
    if turn(said("assistant", THOUGHT.join(_CHANNEL) + ANSWER)) == turn(answer):
        return _CHANNEL
    return f"{THINK}\n", f"\n{END_THINK}\n\n"


def _after_question(dialect: Dialect, *messages: Message, open_turn: bool = False) -> str:
    text = dialect.probe(said("user", QUESTION), *messages, open_turn=open_turn)
    return text.rpartition(QUESTION)[2]
