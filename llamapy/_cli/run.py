"""`llamapy run`: one streamed reply, or a chat."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import llamapy

from . import flags, inputs
from .chat import ChatSession, Part, medium, user_turn
from .replies import Printer
from .settings import ModelSettings


def declare(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    parser.add_argument(
        "prompt", metavar="PROMPT", nargs="?", help="it follows any text that is piped in; without one, chat"
    )
    parser.add_argument("-f", "--file", help="read the prompt from this file, or from stdin for -")
    parser.add_argument("-sys", "--system", help="the system prompt")
    for kind in ("image", "audio"):
        parser.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            default=[],
            type=partial(_file_of, kind),
            metavar="FILE",
            help="goes before the prompt; give it once for each file",
        )
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--no-think", action="store_true", help="answer without reasoning first")
    parser.add_argument("--speed", action="store_true", help="show the speed of each reply")
    parser.add_argument(
        "--schema", dest="schema_source", metavar="FILE|JSON", help="a JSON Schema for the reply"
    )
    parser.add_argument("--grammar-file", metavar="FILE", help="a GBNF grammar for the reply")
    inputs.add_context(parser)
    flags.add(parser, llamapy.GenerateOptions)


def _file_of(kind: str, name: str) -> tuple[str, Path]:
    return kind, Path(name)


def run(arguments: argparse.Namespace) -> None:
    settings = ModelSettings.from_flags(arguments)
    options, prompt = _options(settings, arguments), _prompt(arguments)
    media: list[Part] = [medium(kind, path) for kind, path in arguments.media]
    needs_template = bool(arguments.system or media or arguments.no_think)
    if arguments.raw and (prompt is None or needs_template):
        raise ValueError("--raw needs a prompt, and takes no --system, --image, --audio or --no-think")
    if prompt is None:
        settings = settings.for_long_conversations()

    draft = settings.open_draft()  # first, so that the model is fitted to the memory that this leaves
    model = settings.open_model(fit_ctx=settings.planned_context(draft))
    with model, settings.open_context(model, draft) as context:
        printer = Printer(context, options, arguments.speed)
        if prompt is None:
            ChatSession(printer, arguments.system, media).run(at_terminal=sys.stdin.isatty())
        elif arguments.raw or (model.chat_template is None and not needs_template):
            printer.check_whole(printer.reply(prompt))
        else:
            system = [{"role": "system", "content": arguments.system}] if arguments.system else []
            printer.check_whole(printer.reply([*system, user_turn(media, prompt)]))


def _prompt(arguments: argparse.Namespace) -> str | None:
    if arguments.file and arguments.prompt is not None:
        raise ValueError("give PROMPT or --file, not both")
    prompt = inputs.read_text(arguments.file) if arguments.file else arguments.prompt
    if prompt is None:
        return None
    piped = "" if arguments.file == "-" else inputs.read_piped()
    if not (piped or prompt):
        raise ValueError("the prompt is empty")
    return "\n\n".join(filter(None, [piped, prompt]))


def _options(settings: ModelSettings, arguments: argparse.Namespace) -> dict[str, Any]:
    options = settings.options_of(llamapy.GenerateOptions)
    if arguments.schema_source:
        options["schema"] = inputs.read_json(arguments.schema_source)
    if arguments.grammar_file:
        options["grammar"] = inputs.read_text(arguments.grammar_file) + "\n"
    if arguments.no_think:
        options["reasoning_effort"] = "none"
    return options
