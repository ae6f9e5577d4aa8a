"""From a prompt in any form to its tokens, and to what the reply to it may hold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from typing_extensions import TypedDict

from .._errors import ContextFullError, GrammarError
from .._options import Option, text, texts
from .._reply import grammar
from .._reply.calls import Format
from .._reply.json_rules import blame, json_rule
from .._reply.parser import THINK, Syntax
from .._reply.rules import Rules
from .._reply.schema import Schema
from .._reply.spec import ReplyOptions, ReplySpec, SchemaOption
from .chat import Chat
from .encoder import Encoder
from .template import Message
from .tools import Tool

Tokens = Sequence[int] | Sequence[np.integer[Any]] | np.ndarray[Any, Any]
Prompt = str | Tokens | Sequence[Message]

_CONSTRAINTS = ("schema", "regex", "grammar")
_PROMPT_TAIL = 8  # tokens, enough to hold "<think>" and the white space after it


class ChatOptions(TypedDict, total=False):
    tools: Annotated[Sequence[Tool] | None, Option(None, "OpenAI-style definitions, or typed functions.")]
    tool_choice: Annotated[
        str | Mapping[str, Any],
        Option("auto", '"auto", "none", "required", or the name of the tool to call.'),
    ]
    template_vars: Annotated[
        Mapping[str, Any] | None, Option(None, "Variables for the chat template, such as enable_thinking.")
    ]


class PromptOptions(ChatOptions, ReplyOptions, SchemaOption, total=False):
    pass


@dataclass(frozen=True)
class Room:
    """The longest sequence.

    With `for_reply`, the context shifts, and a long prompt makes way for that much.
    """

    limit: int
    for_reply: int | None = None


@dataclass(frozen=True)
class Prepared:
    """`n_keep` leading tokens stay when the context shifts."""

    tokens: list[int]
    n_keep: int | None
    reply: ReplySpec


def check_fits(n_tokens: int, limit: int, what: str = "prompt") -> None:
    if n_tokens > limit:
        raise ContextFullError(f"the {what} has {n_tokens} tokens, but the context holds {limit}")


def read(encoder: Encoder, prompt: Prompt, first: bool = True) -> list[int] | Chat:
    """Checked tokens, or a chat still to be rendered. Unless `first`, they follow other tokens."""
    if isinstance(prompt, str):
        return encoder.raw(prompt) if first else encoder.vocab.following(prompt)
    if isinstance(prompt, Mapping | bytes | bytearray | set) or not isinstance(prompt, Iterable):
        raise TypeError(
            f"a prompt is text, a list of token ids or a list of messages, not {type(prompt).__name__}"
        )
    items: list[Any] = prompt.tolist() if isinstance(prompt, np.ndarray) else list(prompt)
    if items and isinstance(items[0], Mapping):
        return Chat(encoder, items)
    return encoder.vocab.check_all(items)


def read_choice(encoder: Encoder, choice: str | Tokens, in_chat: bool) -> list[int]:
    """The tokens of a continuation. In a chat, its text stays text."""
    if not isinstance(choice, str):
        return encoder.vocab.check_all(choice.tolist() if isinstance(choice, np.ndarray) else choice)
    if in_chat:
        return encoder.encode([(text("a choice", choice), None)])
    return encoder.vocab.following(choice)


def prepare(encoder: Encoder, prompt: Prompt, options: PromptOptions, room: Room, forces: bool) -> Prepared:
    """`forces` is as for `Grammar`. Raises `ContextFullError`, `TemplateError` and `GrammarError`."""
    content = read(encoder, prompt)
    chat = content if isinstance(content, Chat) else None
    if chat:
        chat.offer(options["tools"], options["template_vars"])
    elif options["tools"] or options["template_vars"]:
        raise ValueError("tools and template_vars need a prompt of messages, for the template to render")
    tokens, n_keep = _fitted(encoder, content, room)
    if not tokens:
        raise ValueError("the prompt is empty")
    check_fits(len(tokens), room.limit)
    return Prepared(tokens, n_keep, _reply_spec(encoder, chat, tokens, options, forces))


def _fitted(encoder: Encoder, content: list[int] | Chat, room: Room) -> tuple[list[int], int | None]:
    if room.for_reply is None:
        return content.tokens() if isinstance(content, Chat) else content, None
    size = room.limit - min(room.limit // 4, room.for_reply)
    if isinstance(content, Chat):
        tokens, n_keep = content.shifted(size)
    else:
        tokens = content
        n_keep = 1 if tokens[:1] == [encoder.vocab.special["bos"]] else 0
        if len(tokens) > room.limit:
            tokens = tokens[:n_keep] + tokens[len(tokens) - (size - n_keep) :]
    check_fits(n_keep + 2, room.limit, "system prompt, with the least room to shift,")
    return tokens, n_keep


def _reply_spec(
    encoder: Encoder, chat: Chat | None, tokens: list[int], options: PromptOptions, forces: bool
) -> ReplySpec:
    offered, required = _tool_choice(chat.tools if chat else [], options["tool_choice"])
    form = chat.template.tool_format() if chat and offered else None
    given = [name for name in _CONSTRAINTS if options.get(name) is not None] + (["tools"] if offered else [])
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} each decide the form of the reply; give only one")
    tail = b"".join(map(encoder.vocab.piece, tokens[-_PROMPT_TAIL:]))
    thinking = bool(chat) and tail.rstrip().endswith(THINK.encode())

    schema = None if options["schema"] is None else Schema(options["schema"])
    rules, compiled = Rules(), None
    if start := _answer(encoder, rules, options, schema, offered if required else [], form):
        start = grammar.after_thought(rules, start, encoder.controls) if thinking else start
        try:
            compiled = encoder.lexicon.compile(rules.grammar(start), forces)
        except GrammarError as error:
            raise GrammarError((schema and blame(schema.enforced)) or str(error)) from None

    stops = texts("stop", () if options["stop"] is None else options["stop"])
    free_chat = bool(chat) and not compiled
    names = {tool["function"]["name"] for tool in offered}
    syntax = Syntax(stops, free_chat, thinking, form, names, free_chat and encoder.vocab.adds_space)
    return ReplySpec(syntax, compiled, schema)


def _answer(
    encoder: Encoder,
    rules: Rules,
    options: PromptOptions,
    schema: Schema | None,
    required: list[dict[str, Any]],
    form: Format | None,
) -> str | None:
    if schema:
        return json_rule(rules, schema.enforced)
    if options["regex"] is not None:
        return grammar.from_regex(rules, options["regex"])
    if options["grammar"] is not None:
        return grammar.from_gbnf(rules, options["grammar"], encoder.vocab.find, encoder.vocab.eog)
    return grammar.from_tools(rules, required, form, encoder.controls) if form and required else None


def _tool_choice(
    tools: list[dict[str, Any]], choice: str | Mapping[str, Any]
) -> tuple[list[dict[str, Any]], bool]:
    """The tools that the reply may call, and whether it must."""
    if choice in ("auto", "none"):
        return tools if choice == "auto" else [], False
    function = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
    name = function.get("name") if isinstance(function, Mapping) else None
    chosen = tools if choice == "required" else [tool for tool in tools if tool["function"]["name"] == name]
    if not chosen:
        raise ValueError(
            f"tool_choice is {choice!r}, but the tools are {[t['function']['name'] for t in tools]}"
        )
    return chosen, True
