"""A conversation, at a terminal or a line at a time from a pipe."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import llamapy

from .._util.files import expanded
from . import flags, inputs
from .replies import Printer, note

Part = dict[str, Any]

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.S)  # so a path such as /usr/bin is a message
_HELP = """\
/system TEXT   set the system prompt, or with no text remove it
/image FILE    add a picture to your next message; /audio adds a sound
/speed         show or hide the speed of each reply
/clear         forget the conversation, but not the system prompt
/bye           leave, as Ctrl-D does
Ctrl-C stops a reply. Alt-Enter starts a new line. Type // for a message that begins with /."""


def medium(kind: str, path: Path) -> Part:
    """Read a medium now, so that the conversation does not depend on its file."""
    return {"type": kind, kind: expanded(path).read_bytes()}


def user_turn(media: list[Part], text: str) -> dict[str, Any]:
    return {"role": "user", "content": [*media, {"type": "text", "text": text}] if media else text}


class ChatSession:
    def __init__(self, printer: Printer, system: str | None, media: list[Part]) -> None:
        self._printer, self._system, self._media = printer, system, media
        self._turns: list[dict[str, Any]] = []

    def run(self, at_terminal: bool) -> None:
        """Chat until the input ends. At a terminal, a mistake costs only its turn."""
        for line in _typed() if at_terminal else inputs.lines("-"):
            if line.strip() == "/bye":
                return
            try:
                self._take(line.strip(), at_terminal)
            except KeyboardInterrupt:
                if not at_terminal:
                    raise
            except (llamapy.Error, ValueError, OSError) as error:
                if not at_terminal or isinstance(error, BrokenPipeError):
                    raise
                is_full = isinstance(error, llamapy.ContextFullError)
                advice = ". /clear starts afresh, and --context-shift lets a chat go on." if is_full else ""
                print(f"llamapy: {flags.in_own_words(error)}{advice}", file=sys.stderr)

    def _take(self, line: str, at_terminal: bool) -> None:
        command = _COMMAND.fullmatch(line)
        if command and (at_terminal or f"/{command[1]} " in _HELP):  # only a person mistypes one
            self._command(command[1], command[2] or "")
        elif line:
            is_escaped = line.startswith("//") and _COMMAND.fullmatch(line[1:])
            turn, self._media = user_turn(self._media, line[1:] if is_escaped else line), []
            system = [{"role": "system", "content": self._system}] if self._system else []
            reply = self._printer.reply([*system, *self._turns, turn], interruptible=at_terminal)
            if reply.text or reply.finish_reason != "cancelled":
                self._turns += [turn, reply.message]
            self._printer.check_whole(reply)

    def _command(self, name: str, argument: str) -> None:
        if name == "system":
            self._system = argument
        elif name in ("image", "audio") and argument:
            part = medium(name, _path(argument))
            self._printer.context.model.chat_tokens([user_turn([part], "")])  # refuse it now, and not later
            self._media.append(part)
        elif name == "clear":
            self._turns, self._media = [], []
        elif name == "speed":
            self._printer.shows_speed = not self._printer.shows_speed
        elif name in ("help", "?"):
            note(_HELP)
        else:
            raise ValueError(f"/{name} is not a command, or lacks its FILE; /help lists them")


def _path(typed: str) -> Path:
    """Read a typed path. A terminal quotes or escapes the name of a file that is dropped on it."""
    spelled = typed.replace("\\", "/") if sys.platform == "win32" else typed  # where that escapes nothing
    with suppress(ValueError):
        if not expanded(Path(typed)).exists() and len(words := shlex.split(spelled)) == 1:
            return Path(words[0])
    return Path(typed)


def _enter(event: Any) -> None:
    """Send the line, or break it if it was pasted.

    Where a terminal does not mark what is pasted, more text has come with the same read.
    """
    line = event.current_buffer
    ahead = "".join(key.data for key in event.app.key_processor.input_queue).lstrip()
    if ahead and ahead[0].isprintable() and "/" not in (ahead[0], line.text[:1]):
        line.insert_text("\n")
    else:
        line.validate_and_handle()


def _typed() -> Iterator[str]:
    """Yield the messages that are typed.

    A terminal marks what is pasted, so its lines come as one. The history is never written to disk.
    """
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("enter")(_enter)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    note("/help lists the commands. Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()
