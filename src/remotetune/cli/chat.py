"""`remotetune chat`."""

import argparse
import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from remotetune.cli import model_flags
from remotetune.cli.printing import AddCommand
from remotetune.display.text import as_text
from remotetune.errors import ConfigError, InputError

_COMMANDS = {
    "/base": "shows or hides the base's answers",
    "/undo": "takes back the last turn",
    "/clear": "starts a new conversation",
    "/exit": "ends the chat, as Ctrl-D does",
}
_HELP = "".join(f"  {name:8}{text}\n" for name, text in _COMMANDS.items())
_HELP += "  A line that ends in a backslash goes on in the next. Ctrl-C breaks off an answer."


def add_commands(add: AddCommand) -> None:
    parser = model_flags.add_command(add, "chat", "talk to a tuned model")
    parser.add_argument("--base", action="store_true", help="show the base's answer too")
    model_flags.add_decoding(parser, max_new_tokens=1024)
    parser.set_defaults(run=_chat)


def _chat(args: argparse.Namespace) -> None:
    from remotetune.recipes.api.chat import Chat, check_has_base
    from remotetune.recipes.api.inference import Inference
    from remotetune.recipes.config.tuning_config import TuningConfig
    from remotetune.recipes.engines.decoding import Decoding
    from remotetune.recipes.messages.library_logs import quiet
    from remotetune.tuning.model_job import ModelJob
    from remotetune.tuning.remote_chat import RemoteChat

    decoding, options = Decoding(**model_flags.decoding(args)), model_flags.job_options(args)
    settings = model_flags.settings(args) | options | decoding.settings
    config = TuningConfig(engine=args.engine, device=args.device, **settings)
    with quiet(args.verbose), contextlib.ExitStack() as stack:
        opened = ModelJob(config, args.adapter) if options else Inference.open(config, args.adapter)
        tuned = opened.tuned if isinstance(opened, ModelJob) else opened
        if args.base:
            check_has_base(tuned)
        chat: Chat | RemoteChat
        with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints is no answer.
            if isinstance(opened, ModelJob):
                chat = stack.enter_context(RemoteChat(opened, decoding))
            else:
                chat = Chat(opened, decoding)
        _converse(chat, shows_base=args.base, has_base=bool(tuned.adapter))


def _converse(chat: Any, *, shows_base: bool, has_base: bool) -> None:
    is_typed, messages = sys.stdin.isatty(), list[dict[str, Any]]()
    if is_typed:
        print(_HELP, file=sys.stderr)
    for text in _turns(is_typed=is_typed):
        if (command := text.strip().lower()) in ("/exit", "/quit"):
            return
        if command == "/clear":
            messages.clear()
        elif command == "/undo":
            del messages[-2:]
        elif command == "/base" and has_base:
            shows_base = not shows_base
        elif command == "/base":
            print("There is no adapter, so there is no base to compare with.", file=sys.stderr)
        elif command.startswith("/") and command[1:].isalpha():
            print(_HELP, file=sys.stderr)
        else:
            with _surviving(is_typed=is_typed):
                asked = [*messages, {"role": "user", "content": _checked(text)}]
                messages = [*asked, _answer(chat, asked, "Tuned: " * shows_base, by_base=False)]
                if shows_base:
                    _answer(chat, asked, "Base: ", by_base=True)


def _answer(
    chat: Any, messages: list[dict[str, Any]], label: str, *, by_base: bool
) -> dict[str, Any]:
    """Reasoning goes to standard error."""
    last: TextIO | None = None

    def listen(part: str, text: str) -> bool:
        nonlocal last
        file = sys.stderr if part == "reasoning" else sys.stdout
        if text:
            if file is not last:
                print(end="\n\n" if last else "", file=last)
                print(label, end="(thinking) " * (file is sys.stderr), file=file)
            last = file
            print(as_text(text), end="", file=file, flush=True)
        return False

    try:
        return dict(chat.reply(messages, listen, by_base=by_base))
    finally:
        print(label * (not last), end="\n\n", flush=True)


def _turns(*, is_typed: bool) -> Iterator[str]:
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives input() its editing keys and its history.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Such a turn is refused, with the place.
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "> ") * is_typed)
        except EOFError:
            print(end="\n" * is_typed)
            yield from ["\n".join(lines)] * any(lines)
            return
        lines.append(line.removeprefix("\N{BOM}").removesuffix("\\"))
        if not line.endswith("\\"):
            text, lines = "\n".join(lines), []
            yield from [text] * bool(text.strip())


def _checked(text: str) -> str:
    from remotetune.recipes.config.sections import in_utf8

    try:
        return str(in_utf8(text))
    except ValueError as error:
        raise ConfigError(f"The text {error}") from None


@contextlib.contextmanager
def _surviving(*, is_typed: bool) -> Iterator[None]:
    """Someone who is typing keeps the loaded model, and the conversation up to this turn."""
    try:
        yield
    except (KeyboardInterrupt, InputError) as error:
        if not is_typed:
            raise
        if isinstance(error, InputError):
            print(as_text(f"{error} /clear starts a new conversation."), file=sys.stderr)
