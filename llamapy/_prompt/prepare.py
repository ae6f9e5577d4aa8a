"""From a prompt in any form to its tokens, and to what the reply to it may hold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._reply.spec import ReplySpec
from .._util.options import rows, text
from .._util.prefixes import common_prefix
from .._util.wording import worded
from .chat import Chat, Fitted
from .encoder import Encoder
from .lengths import check_fits, refuse_if_far_too_long
from .messages import Message
from .reply_spec import PromptOptions, reply_spec

Tokens = Sequence[int] | Sequence[np.integer[Any]] | np.ndarray[Any, Any]
Prompt = str | Tokens | Sequence[Message]

_FOR_CHATS = ("tools", "template_vars", "prefill")
_FOR_REASONING = ("reasoning_budget", "reasoning_effort")


class Checked(list[int]):
    """The tokens of a sequence, which may hold spans."""


@dataclass(frozen=True)
class Room:
    """The longest sequence.

    With `for_reply`, the context shifts, and a long prompt makes way for that much.
    """

    limit: int
    for_reply: int | None = None


@dataclass(frozen=True)
class Prepared:
    """A prompt's tokens, and what its reply may hold.

    `n_keep` leading tokens stay when the context shifts.
    """

    tokens: list[int]
    n_keep: int | None
    n_dropped: int  # messages
    reply: ReplySpec


def read(encoder: Encoder, prompt: Prompt, first: bool = True) -> list[int] | Chat:
    """Return checked tokens, or a chat still to be rendered. Unless `first`, they follow other tokens."""
    if isinstance(prompt, Checked):
        return list(prompt)
    if isinstance(prompt, str):
        return encoder.raw(prompt) if first else encoder.vocab.following(prompt)
    if isinstance(prompt, Mapping | bytes | bytearray | set) or not isinstance(prompt, Iterable):
        raise TypeError(
            f"a prompt is text, a list of token ids or a list of messages, not {type(prompt).__name__}"
        )
    items: list[Any] = prompt.tolist() if isinstance(prompt, np.ndarray) else list(rows(prompt))
    if items and isinstance(items[0], Mapping):
        return Chat(encoder, items)
    if items and isinstance(items[0], str):
        raise TypeError("a prompt is not a list of texts; generate_many takes several prompts")
    return encoder.vocab.check_all(items)


def read_choices(
    encoder: Encoder, prompt: Prompt, choices: Iterable[str | Tokens]
) -> tuple[list[int], list[list[int]]]:
    """Tokenize a prompt and its continuations, as the tokens that all share and the rest of each.

    A token can span the cut between two texts, and a model knows only that spelling. So they are joined.
    """
    content, choices = read(encoder, prompt), list(choices)
    tokens = content.tokens() if isinstance(content, Chat) else content
    apart = [_read_choice(encoder, choice, isinstance(content, Chat)) for choice in choices]
    if not (isinstance(prompt, str) and choices and all(apart)):
        return tokens, apart
    wholes = [
        encoder.raw(prompt + choice) if isinstance(choice, str) else tokens + ending
        for choice, ending in zip(choices, apart, strict=True)
    ]
    n_shared = min(min(common_prefix(tokens, whole), len(whole) - 1) for whole in wholes)
    return (tokens[:n_shared], [whole[n_shared:] for whole in wholes]) if n_shared else (tokens, apart)


def _read_choice(encoder: Encoder, choice: str | Tokens, in_chat: bool) -> list[int]:
    """Tokenize a continuation by itself. In a chat, its text stays text."""
    if not isinstance(choice, str):
        return encoder.vocab.check_all(choice.tolist() if isinstance(choice, np.ndarray) else choice)
    if in_chat:
        return encoder.encode([(text("a choice", choice), None)])
    return encoder.vocab.following(choice)


def prepare(encoder: Encoder, prompt: Prompt, options: PromptOptions, room: Room, forces: bool) -> Prepared:
    """Tokenize a prompt, and plan its reply.

    With `forces`, tokens that are the only choice are not sampled. Raises `ContextFullError`, `TemplateError`
    and `GrammarError`.
    """
    shifts = room.for_reply is not None
    if isinstance(prompt, str) and not shifts:
        refuse_if_far_too_long(encoder.vocab, [prompt], room.limit)
    content = read(encoder, prompt)
    chat = content if isinstance(content, Chat) else None
    if chat:
        refuse_if_far_too_long(encoder.vocab, chat.texts[-1:] if shifts else chat.texts, room.limit)
        chat.offer(
            options["tools"], options["template_vars"], options["prefill"], options["reasoning_effort"]
        )
    elif given := [name for name in _FOR_CHATS if options.get(name)]:
        raise ValueError(worded("`{}` needs a prompt of messages, for the template to render", given[0]))
    elif given := [name for name in _FOR_REASONING if options.get(name) is not None]:
        raise ValueError(worded("`{}` needs a prompt of messages: a raw reply has no reasoning", given[0]))
    tokens, n_keep, n_dropped = _fitted(encoder, content, room)
    if not tokens:
        raise ValueError("the prompt is empty")
    check_fits(len(tokens), room.limit)
    return Prepared(tokens, n_keep, n_dropped, reply_spec(encoder, chat, tokens, options, forces))


def _fitted(encoder: Encoder, content: list[int] | Chat, room: Room) -> Fitted:
    if room.for_reply is None:
        return Fitted(content.tokens() if isinstance(content, Chat) else content)
    size = room.limit - min(room.limit // 4, room.for_reply)
    if isinstance(content, Chat):
        fitted = content.shifted(size)
    else:
        n_keep = 1 if content[:1] == [encoder.vocab.special["bos"]] else 0
        is_whole = len(content) <= room.limit
        fitted = Fitted(
            content if is_whole else content[:n_keep] + content[len(content) - (size - n_keep) :], n_keep
        )
    check_fits((fitted.n_keep or 0) + 2, room.limit, "system prompt, with the least room to shift,")
    return fitted
