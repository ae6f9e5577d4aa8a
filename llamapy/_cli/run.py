"""`llamapy run`: one streamed reply, or a chat."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import llamapy

from . import flags, inputs


def declare(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="without one, chat a line at a time")
    parser.add_argument("-f", "--file", help="read the prompt from this file, or from stdin for -")
    parser.add_argument("-sys", "--system", help="the system prompt")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--chat-template-file", metavar="FILE", help="Jinja to use in place of the model's")
    parser.add_argument(
        "--schema", dest="schema_source", metavar="FILE|JSON", help="a JSON Schema for the reply"
    )
    parser.add_argument("--grammar-file", metavar="FILE", help="a GBNF grammar for the reply")
    parser.add_argument("--lora", action="append", default=[], metavar="FILE", help="a LoRA adapter")
    parser.add_argument(
        "--lora-scaled", action="append", default=[], metavar="FILE:SCALE", help="an adapter with its scale"
    )
    flags.add(parser, llamapy.ContextOptions)
    flags.add(parser, llamapy.GenerateOptions)


def run(arguments: argparse.Namespace) -> None:
    if arguments.file and arguments.prompt is not None:
        raise ValueError("give PROMPT or --file, not both")
    prompt = inputs.read_text(arguments.file) if arguments.file else arguments.prompt
    if prompt == "":
        raise ValueError("the prompt is empty")
    if arguments.raw and (prompt is None or arguments.system):
        raise ValueError("--raw needs a prompt, and takes no --system")
    options = flags.given(arguments, llamapy.GenerateOptions)
    if arguments.schema_source:
        options["schema"] = inputs.read_json(arguments.schema_source)
    if arguments.grammar_file:
        options["grammar"] = inputs.read_text(arguments.grammar_file) + "\n"
    scales = dict.fromkeys(arguments.lora, 1.0) | dict(map(_scaled, arguments.lora_scaled))
    template = inputs.read_text(arguments.chat_template_file) if arguments.chat_template_file else None

    settings = flags.given(arguments, llamapy.ContextOptions)
    with inputs.open_model(arguments, chat_template=template, fit_ctx=settings.get("n_ctx")) as model:
        adapters = {model.adapter(path): scale for path, scale in scales.items()}
        messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
        with model.context(adapters=adapters, **settings) as context:
            if prompt is None:
                _chat(context, messages, options)
            elif arguments.raw or (model.chat_template is None and not messages):
                _reply(context, prompt, options)
            else:
                _reply(context, [*messages, {"role": "user", "content": prompt}], options)


def _scaled(value: str) -> tuple[str, float]:
    path, _, scale = value.rpartition(":")
    try:
        return path, float(scale)
    except ValueError:
        raise ValueError(f"--lora-scaled takes FILE:SCALE, not {value!r}") from None


def _reply(context: llamapy.Context, prompt: Any, options: dict[str, Any]) -> llamapy.Completion:
    with context.stream(prompt, **options) as stream:
        try:
            for chunk in stream:
                print(chunk.reasoning, end="", file=sys.stderr, flush=True)
                print(chunk.text, end="", flush=True)
        finally:
            print()
    if stream.completion.finish_reason == "length" and options.keys() & {"schema", "regex", "grammar"}:
        raise llamapy.ContextFullError("the reply was cut short, so it is incomplete; raise -n or -c")
    return stream.completion


def _chat(context: llamapy.Context, messages: list[dict[str, Any]], options: dict[str, Any]) -> None:
    """At a terminal, Ctrl-C drops the reply under way, and at the prompt leaves."""
    terminal = sys.stdin.isatty()
    if terminal:
        print("Ctrl-C stops a reply. Ctrl-D leaves.", file=sys.stderr)
    with inputs.opened("-") as lines:
        while True:
            print("> " if terminal else "", end="", file=sys.stderr, flush=True)
            if not (line := lines.readline()):
                return
            if not line.strip():
                continue
            turn = {"role": "user", "content": line.strip()}
            try:
                messages += [turn, _reply(context, [*messages, turn], options).message]
            except KeyboardInterrupt:
                if not terminal:
                    raise
            except llamapy.ContextFullError as error:
                if not terminal:
                    raise
                print(f"llamapy: {error}. --context-shift lets a chat go on.", file=sys.stderr)
