"""A chat with a model on a target. Turns go to one job as messages, and come back in its log."""

import contextlib
import functools
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from remotetune import errors
from remotetune.execution.client.job import Job, send
from remotetune.execution.host.system import inbox
from remotetune.recipes.api.chat import Chat, Listener, Part
from remotetune.recipes.api.inference import Inference
from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.engines.decoding import Decoding
from remotetune.recipes.messages.notices import notice
from remotetune.tuning.model_job import ModelJob

# With no turn for this long the job ends, since its caller may be gone while it is billed.
IDLE_SECONDS = 20 * 60
# The other ranks wait for the main one no longer than this.
_POLL_SECONDS = 5
_MARK = "remotetune-chat "
_END, _BREAK_OFF = {"end": True}, {"break_off": True}


class RemoteChat(contextlib.AbstractContextManager["RemoteChat"]):
    """Has `Chat`'s `reply`."""

    def __init__(self, model_job: ModelJob, decoding: Decoding) -> None:
        self._model_job, self._decoding = model_job, decoding
        self._job: Job[Any] | None = None
        self._turn = self._lines_read = 0
        if model_job.readable:
            decoding.reader(model_job.readable)  # Refuses a classifier.

    def __enter__(self) -> "RemoteChat":
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if job := self._job:
            send(job, json.dumps(_END))
            with contextlib.suppress(errors.JobError, errors.JobNotFinishedError):
                job.result(timeout=_POLL_SECONDS)
            job.cancel()

    def reply(self, messages: Sequence[Message], listen: Listener, *, by_base: bool) -> Message:
        assert self._job
        self._turn += 1
        send(self._job, json.dumps({"turn": self._turn, "messages": messages, "by_base": by_base}))
        try:
            for event in self._events():
                if "error" in event:
                    raise getattr(errors, event["error"])(event["text"])
                if "message" in event:
                    return dict(event["message"])
                listen(event["part"], event["text"])
        except KeyboardInterrupt:
            send(self._job, json.dumps(_BREAK_OFF))
            raise
        notice(f"The job ended after {IDLE_SECONDS // 60} idle minutes, so another is started.")
        self._start()
        return self.reply(messages, listen, by_base=by_base)

    def _start(self) -> None:
        work, tokens = functools.partial(_serve, self._decoding), self._decoding.max_new_tokens
        self._job = job = self._model_job.start_inference(work, "chat", tokens)
        self._turn = self._lines_read = 0
        self._lines: Iterator[str] = job.logs(follow=True)
        notice(f"Job {job.id} is loading the model on {job.target}.")
        try:
            next(self._events(), None)
        except BaseException:
            job.cancel()
            raise

    def _events(self) -> Iterator[dict[str, Any]]:
        """Those of this turn, until the job ends. Raises what it has failed with."""
        assert self._job
        try:
            for line in self._lines:
                self._lines_read += 1
                _, is_event, text = line.partition(_MARK)
                if not is_event:
                    notice(line)
                elif (event := json.loads(text))["turn"] == self._turn:
                    yield event
        except KeyboardInterrupt:  # That has closed the generator.
            self._lines = itertools.islice(self._job.logs(follow=True), self._lines_read, None)
            raise
        self._job.result()


def _serve(decoding: Decoding, inference: Inference) -> None:
    chat, group = Chat(inference, decoding), inference.group
    waiting: list[str] = []
    request: dict[str, Any] = {"turn": 0}

    def tell(**event: object) -> None:
        if group.is_main:
            print(_MARK + json.dumps({"turn": request["turn"], **event}), flush=True)

    def listen(part: Part, text: str) -> bool:
        if text:
            tell(part=part, text=text)
        waiting.extend(filter(None, [inbox.receive(0)]))
        return bool(waiting)

    def receive() -> dict[str, Any]:
        if text := waiting.pop(0) if waiting else inbox.receive(_POLL_SECONDS):
            return dict(json.loads(text))
        return _END if time.monotonic() > last + IDLE_SECONDS else {}

    tell(is_ready=True)
    last = time.monotonic()
    while (request := group.on_main(receive)) != _END:
        if "messages" in request:
            try:
                tell(message=chat.reply(request["messages"], listen, by_base=request["by_base"]))
            except errors.InputError as error:
                tell(error=type(error).__name__, text=str(error))
            last = time.monotonic()
