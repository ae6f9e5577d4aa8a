"""A reply as a run of blocks, each open until the next begins, as the Responses and Messages APIs have it."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .base import Event, ReplyWriter
from .generation import Ending, Piece, ScoredToken


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str | None = None
    name: str | None = None
    parts: list[str] = field(default_factory=list)
    tokens: list[ScoredToken] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def value(self) -> Any:
        """Return the arguments of a call, or None if it was cut short."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None


class BlockWriter(ReplyWriter):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.blocks: list[Block] = []
        self.ending: Ending | None = None
        self._tokens: list[ScoredToken] = []  # those whose text has not come yet

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def extended(self, block: Block, text: str, tokens: list[ScoredToken]) -> Iterator[Event]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Event]: ...

    def add(self, piece: Piece) -> Iterator[Event]:
        self.ending = piece.ending
        self._tokens += piece.tokens
        for call in piece.calls:
            if call.id is None:  # the open call comes before all that follows it
                yield from self._extend(call.arguments)
        if piece.reasoning:
            yield from self._continue("reasoning", piece.reasoning)
        if piece.text:
            yield from self._continue("text", piece.text)
        for call in piece.calls:
            if call.id is not None:
                yield from self._open(Block(len(self.blocks), "call", call.id, call.name))
                yield from self._extend(call.arguments)
        if piece.ending:
            if not self.blocks:
                yield from self._open(Block(0, "text"))
            yield from self.closed(self.blocks[-1])

    def _continue(self, kind: Literal["reasoning", "text"], text: str) -> Iterator[Event]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(len(self.blocks), kind))
        yield from self._extend(text)

    def _open(self, block: Block) -> Iterator[Event]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)

    def _extend(self, text: str) -> Iterator[Event]:
        block, tokens = self.blocks[-1], []
        if block.kind == "text":
            tokens, self._tokens = self._tokens, []
        block.parts.append(text)
        block.tokens += tokens
        if text:
            yield from self.extended(block, text, tokens)
