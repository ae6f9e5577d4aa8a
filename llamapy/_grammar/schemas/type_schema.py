"""JSON Schemas for Python types and functions, through pydantic.

Slow to import, and most programs never do.
"""

from __future__ import annotations

import functools
from decimal import Decimal
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from . import string_formats

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_DIGITS = 28  # of a Decimal that states no limit: its default precision
_INTEGER_KEY = "^(0|-?[1-9][0-9]{0,17})$"


class _Shown(GenerateJsonSchema):
    """The schema as a model is shown it."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # titles only repeat the names, and cost tokens in a prompt

    def model_fields_schema(self, schema: Any) -> JsonSchemaValue:
        try:
            return super().model_fields_schema(schema)
        except pydantic.PydanticInvalidForJsonSchema:
            for name, field in schema["fields"].items():
                self._check_field(name, field)
            raise

    def _check_field(self, name: str, field: Any) -> None:
        try:
            self.generate_inner(field)
        except pydantic.PydanticInvalidForJsonSchema as error:
            raise pydantic.PydanticInvalidForJsonSchema(f"in the field {name}: {error.message}") from None


class _Strict(_Shown):
    """Says what pydantic's own schema leaves out, so that whatever fits it also validates."""

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _text(f"{string_formats.DATE}T{string_formats.CLOCK}{_zone(schema)}")

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        return _text(f"{string_formats.CLOCK}{_zone(schema)}")

    def timedelta_schema(self, schema: Any) -> JsonSchemaValue:
        return _text(string_formats.DURATION)

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        bounds = {keyword: float(schema[name]) for name, keyword in _BOUNDS.items() if name in schema}
        if not bounds and "multiple_of" not in schema:
            return _text(_decimal_pattern(digits, places))
        # Only a number can be held to a range.
        step = schema.get("multiple_of") or Decimal(10) ** -(
            (0 if digits else 6) if places is None else places
        )
        limit = 10 ** (digits - (places or 0)) if digits else 10**9
        within = {"exclusiveMinimum": -limit, "exclusiveMaximum": limit} if digits or not bounds else {}
        return {"type": "number", "multipleOf": float(step), **within, **bounds}

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") in ("int", "float"):
            found["propertyNames"] = {"pattern": _INTEGER_KEY}
        return found

    def bytes_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().bytes_schema(schema)
        if "max_length" in schema and found.get("format") == "binary":  # it counts bytes, not characters
            found["pattern"] = "^[ -~]*$"
        return found


def _text(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _zone(schema: Any) -> str:
    wanted = schema.get("tz_constraint")
    if wanted is None:
        return f"{string_formats.ZONE}?"
    return "" if wanted == "naive" else string_formats.ZONE


def _decimal_pattern(digits: int | None, places: int | None) -> str:
    if digits is None or places is not None:
        fraction = _DIGITS if places is None else places
        splits = [(_DIGITS if digits is None else digits - fraction, fraction)]
    else:
        splits = [(whole, digits - whole) for whole in range(min(digits, _DIGITS) + 1)]
    forms = []
    for whole, fraction in splits:
        start = f"(0|[1-9][0-9]{{0,{whole - 1}}})" if whole > 0 else "0"
        forms.append(start + (rf"(\.[0-9]{{1,{fraction}}})?" if fraction else ""))
    return f"-?({'|'.join(forms)})"


@functools.lru_cache(maxsize=128)
def _cached_adapter(source: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(source)


def adapter(source: Any) -> pydantic.TypeAdapter[Any]:
    try:
        hash(source)
    except TypeError:
        return pydantic.TypeAdapter(source)
    return _cached_adapter(source)


def schema_of(source: Any, strict: bool) -> dict[str, Any]:
    """Return the schema of a type, or of a function's parameters. Raises `TypeError`."""
    try:
        return dict(adapter(source).json_schema(schema_generator=_Strict if strict else _Shown))
    except (pydantic.PydanticUserError, NameError) as error:
        reason = str(error).partition("\n\nFor further information")[0]
        raise TypeError(f"cannot make a JSON Schema of {source!r}: {reason}") from None
