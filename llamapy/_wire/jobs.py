"""A loaded model, and the jobs that it runs. A job is plain data, so it can run in another process."""

from __future__ import annotations

import asyncio
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import llamapy

from .policy import Policy
from .refusal import Json, refusal_of

State = Literal["unloaded", "loading", "ready", "down"]


@dataclass(frozen=True)
class About:
    """What clients are told of a model.

    `placement` has the layers and the bytes on each device, once loaded, and a GPU's replica if there are
    several.
    """

    max_input_tokens: int | None
    generates: bool
    takes_images: bool
    placement: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Gauges:
    """What changes while a model is served. `longest` is the longest request that memory allows."""

    longest: int | None = None
    cache: llamapy.CacheUsage = field(default_factory=llamapy.CacheUsage)


def _by_device(placement: llamapy.Placement) -> dict[str, dict[str, int]]:
    layers = [device for each in placement.replicas or [placement] for device in each.layers]
    found = {name: {"layers": layers.count(name), "bytes": size} for name, size in placement.bytes.items()}
    for number, replica in enumerate(placement.replicas):
        for name in replica.bytes.keys() - {"CPU"}:
            found[name]["replica"] = number
    return found


class ModelHost(Protocol):
    """Runs one model's jobs, in this process or in another."""

    @property
    def state(self) -> State: ...

    @property
    def restarts(self) -> int: ...

    @property
    def about(self) -> About: ...

    @property
    def gauges(self) -> Gauges: ...

    def run(self, job: Job) -> AsyncGenerator[Any, None]:
        """Yield the job's results. Closing the generator stops the job. Raises `Refusal`."""


class Job(ABC):
    @abstractmethod
    def run(self, served: ServedModel) -> AsyncGenerator[Any, None]: ...


class ServedModel:
    """A model in this process. Its context and its embedder are opened when first needed."""

    restarts = 0

    def __init__(
        self,
        model: llamapy.Model,
        open_context: Callable[[], llamapy.Context],
        open_embedder: Callable[[], llamapy.Embedder],
        policy: Policy | None = None,
    ) -> None:
        self.model, self.policy = model, policy or Policy()
        self._openers: dict[str, Callable[[], Any]] = {"context": open_context, "embedder": open_embedder}
        self._opened: dict[str, Any] = {}
        self._opening = threading.Lock()
        self.longest: int | None = None

    @property
    def state(self) -> State:
        context = self.opened_context
        return "down" if self.model.closed or (context and context.closed) else "ready"

    @property
    def opened_context(self) -> llamapy.Context | None:
        return self._opened.get("context")

    @property
    def about(self) -> About:
        model = self.model
        longest = self.longest or model.n_ctx_train
        return About(longest, model.generates, "image" in model.modalities, _by_device(model.placement))

    @property
    def gauges(self) -> Gauges:
        context = self.opened_context
        return Gauges(self.longest, context.cache_usage) if context else Gauges()

    def open(self, kind: Literal["context", "embedder"]) -> Any:
        with self._opening:
            if kind not in self._opened:
                self._opened[kind] = opened = self._openers[kind]()
                if kind == "context":
                    self.longest = opened.reachable_length()
            return self._opened[kind]

    def open_main(self) -> None:
        """Open what the model is for."""
        model = self.model
        embeds = not model.generates or f"{model.architecture}.pooling_type" in model.metadata
        self.open("embedder" if embeds else "context")

    async def context(self) -> llamapy.Context:
        found: llamapy.Context = self._opened.get("context") or await asyncio.to_thread(self.open, "context")
        return found

    async def embedder(self) -> llamapy.Embedder:
        found: llamapy.Embedder | None = self._opened.get("embedder")
        return found or await asyncio.to_thread(self.open, "embedder")

    async def run(self, job: Job) -> AsyncGenerator[Any, None]:
        has_begun = False
        try:
            async with aclosing(job.run(self)) as results:
                async for result in results:
                    has_begun = True
                    yield result
        except Exception as error:
            if isinstance(error, llamapy.ContextFullError):
                self._note_limit(error.limit)
            refusal = refusal_of(error, has_begun)
            traceback.clear_frames(error.__traceback__)  # their cycles would keep the prompt for a long time
            raise refusal from None

    def _note_limit(self, limit: int | None) -> None:
        context = self.opened_context
        if context and limit and limit < context.max_length:
            self.longest = limit


class Open(Job):
    async def run(self, served: ServedModel) -> AsyncGenerator[bool, None]:
        await asyncio.to_thread(served.open_main)
        yield True


@dataclass(frozen=True)
class Vectors:
    """A row for each text, or a score for each document."""

    values: Any
    n_tokens: int


@dataclass(frozen=True)
class Embed(Job):
    """Embeds texts. With a `query`, the texts are documents to rank."""

    texts: list[str]
    query: str | None = None
    dimensions: int | None = None
    truncate: bool | int | None = None
    prompt_name: str | None = None

    async def run(self, served: ServedModel) -> AsyncGenerator[Vectors, None]:
        embedder = await served.embedder()
        if embedder.pooling == "none":
            raise ValueError(
                "this model's embedder does not pool, and the protocol has one vector for a text"
            )
        options: Json = {"truncate": self.truncate}
        if self.query is None:
            options["prompt_name"] = self.prompt_name
            values = await embedder.aembed(self.texts, dimensions=self.dimensions, **options)
        else:
            values = await embedder.arerank(self.query, self.texts, **options)
        counts = await asyncio.to_thread(embedder.count_tokens, self.texts, query=self.query, **options)
        yield Vectors(values, sum(counts))


@dataclass(frozen=True)
class Decide(Job):
    input: Any
    questions: dict[str, llamapy.Question]

    async def run(self, served: ServedModel) -> AsyncGenerator[llamapy.Decision, None]:
        yield await (await served.context()).adecide(self.input, self.questions)


@dataclass(frozen=True)
class Call(Job):
    """Calls one of the model's own methods."""

    method: Literal["tokenize", "detokenize"]
    argument: Any
    options: Json = field(default_factory=dict)

    async def run(self, served: ServedModel) -> AsyncGenerator[Any, None]:
        yield await asyncio.to_thread(getattr(served.model, self.method), self.argument, **self.options)
