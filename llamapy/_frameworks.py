"""What the adapters for other frameworks share: `model=` as a path, a hub name or an open `Model`."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pydantic
from pydantic.json_schema import SkipJsonSchema

import llamapy

ModelSource = str | os.PathLike[str] | llamapy.Model


def open_model(source: ModelSource, quant: str | None, options: Mapping[str, Any]) -> llamapy.Model:
    if not isinstance(source, llamapy.Model):
        return llamapy.Model.from_pretrained(source, quant, **options)
    if quant or options:
        raise ValueError("quant and the model's options cannot be honoured for a Model that is already open")
    return source


def name_of(source: ModelSource) -> str:
    return str(source.path if isinstance(source, llamapy.Model) else source)


class Opened:
    """Models, contexts and embedders, each opened when first used. Copies of an adapter share them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._found: dict[Hashable, Any] = {}

    def __deepcopy__(self, _memo: object) -> Opened:
        return self

    def __reduce__(self) -> Any:
        return Opened, ()  # another process opens its own

    def get(
        self,
        kind: str,
        source: ModelSource,
        quant: str | None,
        load: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> Any:
        """Return the "context" or "embedder" with these options.

        Those that differ only in `options` share a model.
        """
        weights = _hashable(source), quant, _hashable(load)
        model = self._once(weights, lambda: open_model(source, quant, load))
        return self._once((weights, kind, _hashable(options)), lambda: getattr(model, kind)(**options))

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._found:
            with self._lock:
                if key not in self._found:
                    self._found[key] = make()
        return self._found[key]


def _hashable(value: Any) -> Hashable:
    """Make a key from options. Objects such as adapters are equal only to themselves."""
    if isinstance(value, Mapping):
        return tuple((key, _hashable(each)) for key, each in value.items())
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else id(value)


class ModelFields(pydantic.BaseModel):
    """The fields that name a model.

    `quant` and `model_options` are as for `Model.from_pretrained`. The model is loaded when first used.
    """

    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True, protected_namespaces=(), extra="forbid")

    model: ModelSource
    quant: str | None = None
    model_options: dict[str, Any] = {}

    # A field, since LangChain makes a configured copy from the fields alone.
    opened: SkipJsonSchema[Opened] = pydantic.Field(default_factory=Opened, exclude=True, repr=False)

    @pydantic.field_serializer("model")
    def _as_name(self, model: ModelSource) -> str:
        return name_of(model)


class GeneratorFields(ModelFields):
    """The fields of a model that generates.

    `context_options` are those of `Model.context`, and `options` any others of `Context.generate`.
    """

    context_options: dict[str, Any] = {}
    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: list[str] | None = None
    options: dict[str, Any] = {}

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def context(self) -> llamapy.Context:
        """The context that serves this adapter."""
        return self._context_of(self.model)

    def _context_of(self, source: ModelSource) -> llamapy.Context:
        quant, load = (self.quant, self.model_options) if source == self.model else (None, {})
        context: llamapy.Context = self.opened.get("context", source, quant, load, self.context_options)
        return context

    def _options_with(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Merge a call's options with the defaults.

        A call's own options win. None is the same as no option.
        """
        named = {
            name: getattr(self, name)
            for name in ("temperature", "max_tokens", "top_p", "top_k", "seed", "stop")
        }
        layers = (self.options, named, given)
        return {name: value for layer in layers for name, value in layer.items() if value is not None}


class EmbedderFields(ModelFields):
    """The fields of a model that embeds. `embedder_options` are those of `Model.embedder`."""

    embedder_options: dict[str, Any] = {}

    @property
    def embedder(self) -> llamapy.Embedder:
        """The embedder that serves this adapter."""
        found: llamapy.Embedder = self.opened.get(
            "embedder", self.model, self.quant, self.model_options, self.embedder_options
        )
        return found


class VectorFields(EmbedderFields):
    """The fields of a model that embeds queries and documents. A prefix replaces the model's own prompt."""

    query_prefix: str | None = None
    document_prefix: str | None = None

    def _prompt_for(self, kind: Literal["query", "document"]) -> str | None:
        """Choose as sentence-transformers does. None stands for the model's default."""
        if (prefix := self.query_prefix if kind == "query" else self.document_prefix) is not None:
            return prefix
        names, prompts = (
            ("query",) if kind == "query" else ("document", "passage", "corpus"),
            self.embedder.prompts,
        )
        return next((prompts[name] for name in names if name in prompts), None)

    def _vectors(self, texts: str | Iterable[str], kind: Literal["query", "document"]) -> list[list[float]]:
        return list(self.embedder.embed(texts, prompt=self._prompt_for(kind)).tolist())

    async def _avectors(
        self, texts: str | Iterable[str], kind: Literal["query", "document"]
    ) -> list[list[float]]:
        prompt = await asyncio.to_thread(self._prompt_for, kind)
        embedder = await asyncio.to_thread(lambda: self.embedder)
        return list((await embedder.aembed(texts, prompt=prompt)).tolist())
