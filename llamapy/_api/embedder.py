"""Embeddings and reranking."""

import threading
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from .._errors import ContextFullError, Error
from .._loop import cores
from .._options import Option, text, texts
from .._safe import background, context_params, process
from .._safe.background import Task
from .._safe.batch import BatchHandle, Run
from .._safe.context_params import ComputeOptions, Pooling
from .._safe.model import ModelHandle, constant_name
from .._safe.vocab import VocabHandle
from .closing import Closing
from .fitting import open_context
from .progress import ProgressOption, reporting

Vectors = NDArray[np.float32]

# Attention spans a whole batch, so on a CPU the cost per token is least at about this many.
_CPU_BATCH = 256


class EmbedderOptions(ComputeOptions, total=False):
    """The keyword arguments of `Model.embedder`."""

    pooling: Annotated[
        Pooling | None, Option(None, "How tokens become one vector. By default the model's way.")
    ]
    n_ctx: Annotated[
        int | None, Option(None, "The longest text, in tokens. By default the model's, up to 2048.", 4, 2**16)
    ]
    truncate: Annotated[bool, Option(False, "Cut the end off a longer text, instead of refusing it.")]


class Embedder(Closing):
    """From `Model.embedder`. It sizes its own batches, and calls from several threads take turns.

    Its methods raise `ContextFullError` for a text that is too long, and `ClosedError`.
    """

    def __init__(self, model: ModelHandle, vocab: VocabHandle, options: EmbedderOptions) -> None:
        self.pooling = _pooling(model, options["pooling"])
        self.n_ctx = context_params.embedding_length(model, options["n_ctx"])
        self.dim = model.n_cls_out if self.pooling == "rank" else model.n_embd_out
        self._vocab, self._options = vocab, options
        self._pairs = _Pairs(model, vocab) if self.pooling == "rank" else None
        params = context_params.for_embedding(model, options, self.pooling, self.n_ctx)
        self._context = open_context(model, params)
        self._batch = BatchHandle(self._context)
        self._lock = threading.Lock()
        self.flash_attn = self._context.flash_attn

    def __repr__(self) -> str:
        return f"<llamapy.Embedder {self.pooling}, dim={self.dim}>"

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        normalize: bool = True,
        truncate: bool | None = None,
        progress: ProgressOption = None,
    ) -> Vectors:
        """One row for each text, of length 1 if `normalize`. `truncate` overrides the embedder's own."""
        self._context.check_open()
        if self._pairs:
            raise Error('this embedder ranks; use rerank(), or choose pooling="cls"')
        inputs = [self._vocab.tokenize(each, True, False) for each in _texts("a text", texts)]
        vectors = self._pool([self._cut(tokens, i, truncate) for i, tokens in enumerate(inputs)], 0, progress)
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool | None = None,
        progress: ProgressOption = None,
    ) -> Vectors:
        """The cross-encoder's score of each document, in input order. Truncation cuts only documents."""
        self._context.check_open()
        if not self._pairs or self.dim != 1:
            raise Error("reranking needs a cross-encoder with one output, and its rank pooling")
        first = self._pairs.first(text("the query", query))
        if len(first) + 2 > self.n_ctx:
            raise ContextFullError(f"the query has {len(first)} tokens, but a pair may have {self.n_ctx}")
        inputs = [first + self._pairs.second(each) for each in texts("a document", documents)]
        cut = [self._cut(tokens, index, truncate) for index, tokens in enumerate(inputs)]
        return self._pool(cut, len(first), progress)[:, 0]

    def _cut(self, tokens: list[int], index: int, truncate: bool | None) -> list[int]:
        if len(tokens) <= self.n_ctx:
            return tokens
        if not (self._options["truncate"] if truncate is None else truncate):
            raise ContextFullError(
                f"text {index} has {len(tokens)} tokens, but the limit is {self.n_ctx}; truncate=True cuts it"
            )
        ending = tokens[-1:] if tokens[-1] in self._vocab.control else []
        return tokens[: self.n_ctx - len(ending)] + ending

    def _batches(self, inputs: list[list[int]]) -> Iterator[list[int]]:
        """Indices into `inputs`. A text without tokens is left out, and so gets a vector of zeros."""
        target = self.n_ctx if self._context.on_gpu else min(self.n_ctx, _CPU_BATCH)
        batch, size = list[int](), 0
        for index, tokens in enumerate(inputs):
            if batch and (size + len(tokens) > target or len(batch) == self._context.n_seq_max):
                yield batch
                batch, size = [], 0
            if tokens:
                batch.append(index)
                size += len(tokens)
        if batch:
            yield batch

    def _pool(self, inputs: list[list[int]], second_at: int, progress: ProgressOption) -> Vectors:
        process.claim_compute()
        out = np.zeros((len(inputs), self.dim), np.float32)

        def work(task: Task) -> None:
            with cores.sharing(self._options["n_threads"]) as n_threads:
                for batch in self._batches(inputs):
                    with self._lock:
                        self._context.set_threads(n_threads())
                        vectors = self._evaluate([inputs[index] for index in batch], second_at, task)
                    if vectors is None:
                        return
                    out[batch] = vectors
                    if progress:
                        task.report((batch[-1] + 1) / len(inputs))

        with reporting(progress, "Embedding") as report:
            background.run(work, report, computes=True)
        if not np.isfinite(out).all():
            raise Error("the model's outputs are not numbers")
        return out

    def _evaluate(self, inputs: list[list[int]], second_at: int, task: Task) -> list[Vectors] | None:
        runs = [Run(seq, 0, tokens, len(tokens)) for seq, tokens in enumerate(inputs)]
        embeddings = self._pairs.embeddings(inputs, second_at) if self._pairs else None
        task.on_cancel = self._batch.cancel
        try:
            while not task.cancelled:  # an abort that was meant for an earlier call is tried again
                self._context.clear(range(self._context.n_seq_max))
                if self._batch.run(runs, embeddings=embeddings) is not None:
                    return [self._context.pooled(run.seq, self.dim) for run in runs]
            return None
        finally:
            task.on_cancel = None

    def close(self) -> None:
        self._batch.cancel()
        self._batch.close()
        self._context.close()


_texts = texts  # `embed` has an argument of that name


def _pooling(model: ModelHandle, asked: Pooling | None) -> Pooling:
    stated = model.metadata.get(f"{model.architecture}.pooling_type", "")
    pooling: Any = asked or constant_name("LLAMA_POOLING_TYPE_", int(stated) if stated.isdecimal() else 0)
    has_head = any(name.startswith("cls.") for name in model.file.tensors)
    if pooling not in ("mean", "cls", "last", "rank"):
        pooling = "rank" if has_head else "mean"
    if pooling == "rank" and not has_head:
        raise ValueError('pooling="rank" needs a model with a classifier, such as a cross-encoder')
    if pooling == "rank" and "tokenizer.chat_template.rerank" in model.metadata:
        raise Error("rerankers that are prompted through a template are not supported")
    chosen: Pooling = pooling
    return chosen


class _Pairs:
    """A query and a document as a cross-encoder's input."""

    def __init__(self, model: ModelHandle, vocab: VocabHandle) -> None:
        self._vocab = vocab
        self._table, types = (
            model.file.tensors.get(f"{name}.weight") for name in ("token_embd", "token_types")
        )
        self._second_type = None
        if self._table and types and len(types.shape) == 2 and types.shape[0] > 1:
            self._rows, values = self._table.rows(), _floats(types.rows(), types.type)
            self._second_type = values[1] - values[0]

    def first(self, query: str) -> list[int]:
        tokens, sep = self._vocab.tokenize(query, True, False), self._vocab.special["sep"]
        doubled = self._vocab.type != "wpm" and self._vocab.add_sep and sep is not None  # as RoBERTa has it
        return [*tokens, sep] if doubled and sep is not None else tokens

    def second(self, document: str) -> list[int]:
        tokens = self._vocab.tokenize(document, True, False)
        return tokens[1:] if tokens[:1] == [self._vocab.special["bos"]] else tokens

    def embeddings(self, inputs: list[list[int]], second_at: int) -> Vectors | None:
        """The engine gives every token type 0, so the document's type is added to its input embeddings."""
        if self._table is None or self._second_type is None:
            return None
        parts = [_floats(self._rows[tokens], self._table.type) for tokens in inputs]
        for part in parts:
            part[second_at:] += self._second_type
        return np.concatenate(parts)


def _floats(rows: NDArray[np.uint8], kind: int) -> Vectors:
    import gguf

    return np.array(gguf.dequantize(rows, gguf.GGMLQuantizationType(kind)), np.float32)
