"""OpenAI's /v1/embeddings, and /v1/rerank as Jina, Cohere and llama.cpp have it."""

from __future__ import annotations

import base64
from typing import Annotated, Any, Literal

from pydantic import Field

from .base import Count, Fields, WireRequest
from .jobs import Embed, Vectors
from .refusal import Json, Refusal

MAX_TEXTS = 2048


def _usage(vectors: Vectors) -> Json:
    return {"prompt_tokens": vectors.n_tokens, "total_tokens": vectors.n_tokens}


class EmbeddingRequest(WireRequest):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool | None = None

    def job(self) -> Embed:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if not all(isinstance(text, str) for text in texts):
            advice = "in LangChain, set check_embedding_ctx_length=False"  # it sends OpenAI's own token ids
            raise Refusal(400, f"input must be text, and not token ids; {advice}", "invalid_value", "input")
        if not 0 < len(texts) <= MAX_TEXTS:
            raise Refusal(400, f"input takes 1 to {MAX_TEXTS:,} texts", "invalid_value", "input")
        return Embed(texts, dimensions=self.dimensions, truncate=self.truncate, prompt_name=self.prompt_name)

    def reply(self, model: str, results: list[Vectors]) -> Json:
        def encoded(row: Any) -> Any:
            is_text = self.encoding_format == "base64"
            return base64.b64encode(row.astype("<f4").tobytes()).decode() if is_text else row.tolist()

        rows = enumerate(results[0].values)
        data = [{"object": "embedding", "index": index, "embedding": encoded(row)} for index, row in rows]
        return {"object": "list", "model": model, "data": data, "usage": _usage(results[0])}


class _Document(Fields):
    text: str


class RerankRequest(WireRequest):
    query: str
    documents: list[str | _Document] = Field(min_length=1, max_length=MAX_TEXTS)
    top_n: Count = 0
    return_documents: bool = False
    max_tokens_per_doc: Annotated[Count, Field(ge=1)] | None = None
    truncate: bool | None = None

    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def job(self) -> Embed:
        return Embed(self._texts(), self.query, truncate=self.max_tokens_per_doc or self.truncate)

    def reply(self, model: str, results: list[Vectors]) -> Json:
        scores, texts = results[0].values.tolist(), self._texts()
        ranked = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        ]
        return {"object": "list", "model": model, "results": ranked, "usage": _usage(results[0])}
