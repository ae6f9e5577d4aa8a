"""A constraint on a reply: GBNF, or a JSON Schema."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

__all__ = ["LlamaGrammar"]


@dataclass(frozen=True)
class LlamaGrammar:
    """A grammar or a schema. `options` are those of `Context.generate` that hold a reply to it."""

    options: dict[str, Any]

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> LlamaGrammar:
        return cls({"grammar": grammar})

    @classmethod
    def from_file(cls, file: str | Path, verbose: bool = True) -> LlamaGrammar:
        try:
            grammar = Path(file).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"cannot read the grammar {file}: {error}") from None
        if not grammar.strip():
            raise ValueError(f"the grammar {file} is empty")
        return cls.from_string(grammar)

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> LlamaGrammar:
        return cls({"schema": json.loads(json_schema)})
