"""A constraint on a reply: GBNF, or a JSON Schema."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from typing_extensions import Self

from ._gbnf.converter import *  # noqa: F403
from ._gbnf.converter import json_schema_to_gbnf
from ._gbnf.rules import *  # noqa: F403
from ._gbnf.samples import *  # noqa: F403

__all__ = ["LlamaGrammar"]

LLAMA_GRAMMAR_DEFAULT_ROOT = "root"


class LlamaGrammar:
    """A grammar or a schema. `options` are those of `Context.generate` that hold a reply to it."""

    def __init__(self, *args: object, _grammar: str, **kwargs: object) -> None:
        self.options: dict[str, Any] = {"grammar": _grammar}

    @property
    def _grammar(self) -> str:
        """The grammar's text, which programs read."""
        text: str = self.options.get("grammar") or json_schema_to_gbnf(json.dumps(self.options["schema"]))
        return text

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        return cls(_grammar=grammar)

    @classmethod
    def from_file(cls, file: str | Path, verbose: bool = True) -> Self:
        try:
            grammar = Path(file).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"cannot read the grammar {file}: {error}") from None
        if not grammar.strip():
            raise ValueError(f"the grammar {file} is empty")
        return cls.from_string(grammar)

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> Self:
        """Keep the schema as it is, since llamapy enforces more of one than GBNF can say."""
        grammar = cls(_grammar="")
        grammar.options = {"schema": json.loads(json_schema)}
        return grammar
