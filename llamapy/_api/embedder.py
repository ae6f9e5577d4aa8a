"""Embeddings and reranking."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated

import numpy as np

from .._loading.measuring import open_context
from .._loading.progress import ProgressOption, reporting
from .._loop.embedding import EmbeddingLoop, EmbedRequest, Vectors
from .._loop.loop import close_together
from .._loop.replicas.spreading import OnProgress, Spreader
from .._prompt.passages import Lengths, Passages, PromptedPairs
from .._safe import context_params
from .._safe.context_params import (
    DEFAULT_PROMPT_KEY,
    INCLUDE_PROMPT_KEY,
    PROMPTS_KEY,
    ComputeOptions,
    Pooling,
)
from .._safe.model import ModelHandle
from .._safe.threads import background
from .._safe.threads.background import ProgressCallback
from .._safe.tokenizer.token_types import token_types_of
from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import Error
from .._util.options import INT32_MAX, Option, integer, options_of, text
from .._util.wording import worded
from .adapter import Adapter, handles_of, scales_of
from .closing import Closing

_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"


@options_of("model.embedder")
class EmbedderOptions(ComputeOptions, total=False):
    """The keyword arguments of `Model.embedder`."""

    pooling: Annotated[
        Pooling | None,
        Option(
            None, "How tokens become one vector; none gives a row for each token. By default the model's way."
        ),
    ]
    n_ctx: Annotated[
        int | None, Option(None, "The longest text, in tokens. By default the model's, up to 2048.", 4, 2**16)
    ]
    truncate: Annotated[
        bool,
        Option(
            False,
            "Cut a long text instead of refusing it: at `n_ctx` if given, or where the model's makers do.",
        ),
    ]
    adapters: Annotated[
        Mapping[Adapter, float] | Sequence[Adapter] | None,
        Option(None, "LoRA adapters, with or without scales."),
    ]


class Embedder(Closing):
    """Embeds or ranks texts.

    It comes from `Model.embedder`, and sizes its own batches, which calls from any threads and tasks share.

    `prompts` are those that the model was trained with, by name. The methods raise `ContextFullError` for a
    text that is too long, and `ClosedError`. Their `truncate` overrides the embedder's own, and can also be
    the number of each text's tokens to keep.
    """

    def __init__(self, replicas: list[ModelHandle], vocab: VocabHandle, options: EmbedderOptions) -> None:
        model = replicas[0]
        self.pooling = context_params.pooling(model, options["pooling"])
        self.n_ctx = context_params.embedding_length(model, options["n_ctx"])
        self.dim = model.n_cls_out if self.pooling == "rank" else model.n_embd_out
        self.prompts = {
            key.removeprefix(PROMPTS_KEY): prompt
            for key, prompt in model.metadata.items()
            if key.startswith(PROMPTS_KEY)
        }
        self._default_prompt = self.prompts.get(model.metadata.get(DEFAULT_PROMPT_KEY, ""), "")
        self._skips_prompt = self.pooling == "mean" and model.metadata.get(INCLUDE_PROMPT_KEY) == "false"
        cut_at = context_params.truncation_length(model, options["n_ctx"])
        self._vocab, self._usual_lengths = vocab, Lengths(self.n_ctx, cut_at, options["truncate"])
        template = model.metadata.get(_RERANK_TEMPLATE) if self.pooling == "rank" else None
        self._prompted = PromptedPairs(vocab, template) if template else None
        in_engine = "none" if self._skips_prompt else self.pooling
        types = token_types_of(model.file) if self.pooling == "rank" else None
        scales = scales_of(options["adapters"], model.identity)
        self._loops: list[EmbeddingLoop] = []
        try:
            for number, each in enumerate(replicas):
                adapters = handles_of(scales, number)
                params = context_params.for_embedding(each, options, in_engine, self.n_ctx)
                self._loops.append(EmbeddingLoop(open_context(each, params), types, options["n_threads"]))
                self._loops[-1].context.set_adapters(adapters)
        except BaseException:
            self.close()
            raise
        self._loop, self._spreader = self._loops[0], Spreader(self._loops, self.dim)
        self.flash_attn = self._loop.context.flash_attn

    def __repr__(self) -> str:
        return f"<llamapy.Embedder {self.pooling}, dim={self.dim}>"

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        normalize: bool = True,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool | int | None = None,
        progress: ProgressOption = None,
    ) -> Vectors:
        """Return one row for each text, of length 1 if `normalize`.

        `dimensions` keeps that many leading values, as Matryoshka models are trained for. Each text follows
        `prompt`, or else the one that `prompt_name` names, or else the model's default. Under rank pooling,
        `normalize=False` gives a classifier's outputs.
        """
        width = self._width(dimensions, normalize)
        request = self._texts(texts, self._lengths(truncate), self._prompt(prompt_name, prompt))
        return _shaped(self._run(request, progress), width, normalize)

    async def aembed(
        self,
        texts: str | Iterable[str],
        *,
        normalize: bool = True,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool | int | None = None,
        progress: ProgressOption = None,
    ) -> Vectors:
        """Embed under asyncio. Cancelling the task stops it."""
        import asyncio

        width, lengths = self._width(dimensions, normalize), self._lengths(truncate)
        request = await asyncio.to_thread(self._texts, texts, lengths, self._prompt(prompt_name, prompt))
        return _shaped(await self._arun(request, progress), width, normalize)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool | int | None = None,
        progress: ProgressOption = None,
    ) -> Vectors:
        """Return the cross-encoder's score of each document, in input order.

        Truncation cuts only documents.
        """
        return self._run(self._pairs(query, documents, self._lengths(truncate)), progress)[:, 0]

    async def arerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool | int | None = None,
        progress: ProgressOption = None,
    ) -> Vectors:
        """Rerank under asyncio. Cancelling the task stops it."""
        import asyncio

        request = await asyncio.to_thread(self._pairs, query, documents, self._lengths(truncate))
        return (await self._arun(request, progress))[:, 0]

    def count_tokens(
        self,
        texts: str | Iterable[str],
        *,
        query: str | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool | int | None = None,
    ) -> list[int]:
        """Count the tokens of each text, or with `query`, those that `rerank` has for each document.

        A text that is too long is counted whole, unless it would be cut.
        """
        lengths = self._lengths(truncate)
        lengths = lengths if lengths.truncate else lengths._replace(limit=INT32_MAX)
        if query is None:
            return list(map(len, self._texts(texts, lengths, self._prompt(prompt_name, prompt)).texts))
        return list(map(len, self._pairs(query, texts, lengths).texts))

    def _width(self, dimensions: int | None, normalize: bool) -> int:
        if self.pooling == "rank" and normalize:
            raise Error(worded('this embedder ranks; use rerank(), or choose `pooling="cls"`'))
        return self.dim if dimensions is None else integer("dimensions", dimensions, 1, self.dim)

    def _lengths(self, truncate: bool | int | None) -> Lengths:
        if truncate is None:
            return self._usual_lengths
        checked = (
            bool(truncate) if isinstance(truncate, bool | np.bool_) else integer("truncate", truncate, 1)
        )
        return self._usual_lengths._replace(truncate=checked)

    def _prompt(self, name: str | None, given: str | None) -> str:
        if given is not None:
            return text("prompt", given)
        known = {"query": "", "document": ""} | self.prompts  # sentence-transformers always has those two
        if name is not None and name not in known:
            raise ValueError(worded("`prompt_name` must be one of {}, not {!r}", ", ".join(known), name))
        return self._default_prompt if name is None else known[name]

    def _texts(self, texts: str | Iterable[str], lengths: Lengths, prompt: str) -> EmbedRequest:
        self._loop.check_open()
        passages = Passages(self._vocab, lengths, prompt)
        mean_from = passages.prompt_length() if self._skips_prompt else None
        return EmbedRequest(passages.single(texts), per_token=self.pooling == "none", mean_from=mean_from)

    def _pairs(self, query: str, documents: Iterable[str], lengths: Lengths) -> EmbedRequest:
        self._loop.check_open()
        if self.pooling != "rank" or (self.dim != 1 and not self._prompted):
            raise Error("reranking needs a cross-encoder with one output, and its rank pooling")
        if self._prompted:  # its outputs are the probabilities of "yes" and "no"
            return EmbedRequest(self._prompted.pairs(query, documents, lengths))
        return EmbedRequest(*Passages(self._vocab, lengths, self._default_prompt).pairs(query, documents))

    def _run(self, request: EmbedRequest, progress: ProgressOption) -> Vectors:
        with reporting(progress, "Embedding") as report:
            return _finite(self._spreader.run(request, _passing_on(report)))

    async def _arun(self, request: EmbedRequest, progress: ProgressOption) -> Vectors:
        with reporting(progress, "Embedding") as report:
            return _finite(await self._spreader.arun(request, _passing_on(report)))

    def close(self) -> None:
        close_together(self._loops)


def _passing_on(report: ProgressCallback | None) -> OnProgress:
    return None if report is None else partial(background.report, report)


def _finite(vectors: Vectors) -> Vectors:
    if not np.isfinite(vectors).all():
        raise Error("the model's outputs are not numbers")
    return vectors


def _shaped(vectors: Vectors, width: int, normalize: bool) -> Vectors:
    vectors = np.ascontiguousarray(vectors[:, :width])
    if normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors
