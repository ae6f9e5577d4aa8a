"""The options that shape a reply, and what they come to."""

import types
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from typing_extensions import TypedDict

from .._grammar.schemas.schema import Schema, UncheckableError, validate
from .._util.options import Option
from .calls import ToolCall
from .guide import Guidance
from .parser import Syntax

SchemaLike = Mapping[str, Any] | type | types.UnionType


class ReplyOptions(TypedDict, total=False):
    stop: Annotated[str | Sequence[str] | None, Option(None, "Strings that end the reply, and are left out.")]
    regex: Annotated[str | None, Option(None, "A regular expression that the whole reply must match.")]
    grammar: Annotated[str | None, Option(None, "A GBNF grammar that the reply must follow.")]
    reasoning_budget: Annotated[
        int | None, Option(None, "Close the model's reasoning after this many tokens. By default, never.")
    ]


class SchemaOption(TypedDict, total=False):
    """The `schema` option, apart from the rest so that a signature can give it the type of `parsed`."""

    schema: Annotated[
        SchemaLike | None,
        Option(None, "A JSON Schema, or a type such as a pydantic class, that the reply must fit."),
    ]


@dataclass(frozen=True)
class ReplySpec:
    """How to read a reply, how to steer it if at all, and the schema that gives its value if any."""

    syntax: Syntax
    guidance: Guidance | None = None
    schema: Schema | None = None

    def check_calls(self, calls: Iterable[ToolCall]) -> None:
        """Check what the grammar could not enforce of the tools' parameters. Raises `ValueError`."""
        for call in calls:
            try:
                if self.guidance and call.name in self.guidance.relaxed_tools:
                    with suppress(UncheckableError):
                        validate(call.arguments, self.syntax.tools[call.name])
            except (ValueError, RecursionError) as error:
                raise ValueError(f"the call of {call.name} is refused by its parameters: {error}") from None
