"""The one request that every generating route comes to, and its results."""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import AsyncGenerator, Iterable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import llamapy

from .jobs import Job, ServedModel
from .policy import FOR_CHATS
from .refusal import Json, Refusal

# Log-probabilities that a reply holds at once: its echoes, and all of one that is not streamed.
MAX_HELD = 2**19
MAX_ECHOED = 2**22  # log-probabilities of the echoes, over all the choices
# Chunks of a stream that are joined at once. A backlog would otherwise be copied whole, at each stage on its
# way to a client who may not be reading.
_MAX_JOINED = 64


class ScoredToken(NamedTuple):
    """A token's bytes and log-probability, which the first token of a prompt lacks."""

    piece: bytes
    logprob: float | None
    top: tuple[ScoredToken, ...] = ()


@dataclass(frozen=True)
class Echo:
    text: str
    tokens: list[ScoredToken]


@dataclass(frozen=True)
class Started:
    """The first result. The request is sound, and is in the queue."""

    prompt_tokens: int
    echoes: list[Echo]


@dataclass(frozen=True)
class Ending:
    reason: llamapy.FinishReason
    stop_string: str | None
    usage: llamapy.Usage
    reasoning_tokens: int
    timings: llamapy.Timings


@dataclass(frozen=True)
class Piece:
    """What has been added to the choice `index` since its last piece."""

    index: int
    text: str
    reasoning: str
    calls: list[llamapy.ToolCallDelta]
    tokens: list[ScoredToken]
    ending: Ending | None


@dataclass(frozen=True)
class Generate(Job):
    """Generates `n` choices for each prompt. Unless `streaming`, each is one piece, with only whole calls.

    `fallbacks` are the options that the protocol implies, where neither the client nor the operator sets
    them. With `drops_oldest`, a chat that is too long loses its first turns.
    """

    prompts: list[Any]
    options: Json
    streaming: bool
    n: int = 1
    fallbacks: Json = field(default_factory=dict)
    echo: bool = False
    suffix: str = ""
    add_generation_prompt: bool = True
    drops_oldest: bool = False

    def _options(self, served: ServedModel) -> Json:
        first = self.prompts[0]
        is_chat = isinstance(first, list) and bool(first) and isinstance(first[0], dict)
        served.policy.check("n", self.n * len(self.prompts))
        return served.policy.applied(self.options, self.fallbacks, is_chat, served.model.sampling_defaults)

    def _tokens_of(self, served: ServedModel, messages: list[Json]) -> list[int]:
        options, used = self._options(served), ("tools", "template_vars", "prefill", "reasoning_effort")
        chosen = {name: options[name] for name in used if name in options}
        return served.model.chat_tokens(messages, add_generation_prompt=self.add_generation_prompt, **chosen)

    async def chat_tokens(self, served: ServedModel) -> list[int]:
        return await asyncio.to_thread(self._tokens_of, served, self.prompts[0])

    def _latest_turns(self, served: ServedModel, limit: int) -> list[Json]:
        """Keep the system's messages, and the last turns that leave a quarter of `limit` to reply."""
        messages: list[Json] = self.prompts[0]
        starts = [index for index, each in enumerate(messages) if each["role"] == "user"][::-1]

        def kept(n_turns: int) -> list[Json]:
            start = starts[n_turns - 1] if n_turns < len(starts) else 0
            earlier = [each for each in messages[:start] if each["role"] in ("system", "developer")]
            return earlier + messages[start:]

        def is_over(n_turns: int, most: int = limit - limit // 4) -> bool:
            return len(self._tokens_of(served, kept(n_turns))) > most

        count = 1  # doubled from the end, so that a huge chat is not tokenized whole
        while not is_over(count, limit - 1):
            if count >= len(starts):
                return kept(count)
            count *= 2
        return kept(max(1, bisect.bisect_left(range(1, count + 1), True, key=is_over)))

    async def run(self, served: ServedModel) -> AsyncGenerator[Started | list[Piece], None]:
        prompts, options = self.prompts, self._options(served)
        context = await served.context()
        if self.drops_oldest:
            limit = min(served.longest or context.max_length, options.get("max_length") or context.max_length)
            prompts = [await asyncio.to_thread(self._latest_turns, served, limit)]
        if self.suffix:
            prompts = [await asyncio.to_thread(infill, context.model, each, self.suffix) for each in prompts]
        opens_reply = self.add_generation_prompt or options.get("prefill")
        if not opens_reply:  # so it is raw text
            prompts = [await self.chat_tokens(served)]
            options = {name: value for name, value in options.items() if name not in FOR_CHATS}
        with ExitStack() as stack:
            choices: list[_Choice] = []
            for prompt in prompts:
                first = stack.enter_context(context.astream(prompt, **options))
                for number in range(self.n):
                    stream = stack.enter_context(first.resample(_seed(options, number))) if number else first
                    choices.append(_Choice(len(choices), await stream, context.model.vocab))
            n_tokens, n_top = (
                sum(c.stream.usage.prompt_tokens for c in choices[:: self.n]),
                options.get("logprobs"),
            )
            n_echoed = n_tokens * (n_top + 1) if self.echo and n_top is not None else 0
            if n_echoed > MAX_HELD or n_echoed * self.n > MAX_ECHOED:
                raise _too_many(f"{MAX_HELD:,} for the prompts, and {MAX_ECHOED:,} over all their choices")
            yield Started(n_tokens, [await _echo(context, each, n_top) for each in prompts if self.echo])
            async with aclosing(self._pieces(choices, "schema" in options or "tools" in options)) as batches:
                async for pieces in batches:
                    yield pieces

    async def _pieces(self, choices: list[_Choice], validates: bool) -> AsyncGenerator[list[Piece], None]:
        """Yield the choices' new pieces. Chunks come in bursts, and each burst is joined into one piece."""
        reading = _Reading(asyncio.Event(), self.streaming, validates)
        news = reading.news
        unfinished = {choice: asyncio.create_task(choice.read(reading)) for choice in choices}
        try:
            while unfinished:
                await news.wait()
                news.clear()
                ready = [c for c in unfinished if c.ending or (self.streaming and c.unsent)]
                if ready:
                    pieces = {choice: choice.take(self.streaming) for choice in ready}
                    for choice in [choice for choice, piece in pieces.items() if piece.ending]:
                        del unfinished[choice]
                    yield list(pieces.values())
                if self.streaming and any(choice.unsent for choice in unfinished):
                    await asyncio.sleep(0)  # so that a cancellation can come between two parts of a backlog
                    news.set()
                    continue
                for choice in unfinished:
                    if choice.error:
                        raise choice.error
        finally:
            for task in unfinished.values():
                task.cancel()


@dataclass(frozen=True)
class ChatTokens(Job):
    """A chat's prompt."""

    generation: Generate

    async def run(self, served: ServedModel) -> AsyncGenerator[list[int], None]:
        yield await self.generation.chat_tokens(served)


@dataclass
class _Reading:
    """What a request's choices share."""

    news: asyncio.Event
    streaming: bool
    validates: bool
    n_held: int = 0


def _too_many(limit: str) -> Refusal:
    return Refusal(400, f"the reply has too many log-probabilities: the limit is {limit}", "invalid_value")


class _Choice:
    def __init__(self, index: int, stream: llamapy.AsyncStream, vocab: llamapy.Vocab) -> None:
        self.stream = stream
        self.unsent: list[llamapy.Chunk] = []
        self.ending: Ending | None = None
        self.error: Exception | None = None
        self._index, self._vocab = index, vocab
        self._reply: llamapy.Completion | None = None

    async def read(self, reading: _Reading) -> None:
        n_tokens = n_reasoning = 0
        try:
            async for chunk in self.stream:
                self.unsent.append(chunk)
                n_tokens += len(chunk.tokens)
                n_reasoning = n_tokens if chunk.reasoning else n_reasoning
                if reading.streaming and not chunk.finish_reason:
                    reading.news.set()
                elif chunk.logprobs and not reading.streaming:
                    reading.n_held += sum(1 + len(each.top) for each in chunk.logprobs)
                    if reading.n_held > MAX_HELD:
                        raise _too_many(f"{MAX_HELD:,}, unless it is streamed")
            if reading.validates:  # against a schema, which can take a while
                await asyncio.to_thread(lambda: self.stream.completion)
            self._reply = reply = self.stream.completion
            self.ending = Ending(
                reply.finish_reason, reply.stop_string, reply.usage, n_reasoning, reply.timings
            )
        except Exception as error:
            self.error = error
        reading.news.set()

    def take(self, streaming: bool) -> Piece:
        count = _MAX_JOINED if streaming else len(self.unsent)
        chunks, self.unsent = self.unsent[:count], self.unsent[count:]
        piece = piece_of(self._index, chunks, self._vocab, None if self.unsent else self.ending)
        return only_whole_calls(piece, self._reply) if self._reply and not streaming else piece


def piece_of(index: int, chunks: list[llamapy.Chunk], vocab: llamapy.Vocab, ending: Ending | None) -> Piece:
    logprobs = (each for chunk in chunks for each in chunk.logprobs or ())
    return Piece(
        index,
        "".join(chunk.text for chunk in chunks),
        "".join(chunk.reasoning for chunk in chunks),
        _joined(delta for chunk in chunks for delta in chunk.tool_call_deltas),
        [_token(vocab, each.token, each.logprob, each.top) for each in logprobs],
        ending,
    )


def only_whole_calls(piece: Piece, reply: llamapy.Completion) -> Piece:
    whole = {call.id for call in reply.tool_calls}
    return replace(piece, calls=[call for call in piece.calls if call.id in whole])


def _joined(deltas: Iterable[llamapy.ToolCallDelta]) -> list[llamapy.ToolCallDelta]:
    by_call: dict[int, list[llamapy.ToolCallDelta]] = {}
    for delta in deltas:
        by_call.setdefault(delta.index, []).append(delta)
    return [replace(parts[0], arguments="".join(p.arguments for p in parts)) for parts in by_call.values()]


def _token(vocab: llamapy.Vocab, token: int, logprob: float | None, top: dict[int, float]) -> ScoredToken:
    others = tuple(ScoredToken(vocab.piece(each), value) for each, value in top.items())
    return ScoredToken(vocab.piece(token), logprob, others)


def _seed(options: Json, number: int) -> int:
    """Derive a choice's seed. Each choice needs a seed of its own, or all would be the same."""
    seed: int | None = options.get("seed")
    return -1 if seed is None or seed == -1 else (seed + number) % 2**64


def infill(model: llamapy.Model, prefix: str, suffix: str) -> list[int]:
    vocab = model.vocab
    if vocab.fim_pre is None or vocab.fim_suf is None or vocab.fim_mid is None:
        raise ValueError("suffix cannot be honoured: this model has no tokens for filling in the middle")
    before, after = (
        model.tokenize(text, add_special=False, parse_special=False) for text in (prefix, suffix)
    )
    start = [vocab.bos] if vocab.add_bos and vocab.bos is not None else []
    return [*start, vocab.fim_pre, *before, vocab.fim_suf, *after, vocab.fim_mid]


async def _echo(context: llamapy.Context, prompt: str | list[int], n_top: int | None) -> Echo:
    model = context.model
    if isinstance(prompt, str):
        text, tokens = prompt, await asyncio.to_thread(model.tokenize, prompt)
    else:
        text, tokens = await asyncio.to_thread(model.detokenize, prompt, special=True), prompt
    if n_top is None:
        return Echo(text, [])
    score = await context.ascore(tokens, top=n_top) if len(tokens) > 1 else None
    return Echo(text, await asyncio.to_thread(scored_prompt, model.vocab, tokens, score))


def scored_prompt(vocab: llamapy.Vocab, tokens: list[int], score: llamapy.Score | None) -> list[ScoredToken]:
    found = [_token(vocab, token, None, {}) for token in tokens[:1]]
    if score:
        rows = zip(tokens[1:], score.logprobs.tolist(), score.top or [{}] * len(tokens), strict=False)
        found += [_token(vocab, *row) for row in rows]
    return found
