"""A user's schema or type: what to enforce while generating, and how to read the reply afterwards."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

from ..._util.errors import GrammarError
from ..._util.plain_data import plain, strict_json
from . import enforceable
from .subschemas import Json

MAX_SCHEMA = 2**20  # characters

_WRAPPER_KEYS = {"type", "name", "description", "strict", "schema"}


class UncheckableError(ValueError):
    """The schema has a pattern or a reference that the validator cannot follow."""


class Schema:
    """A checked schema, and the form of it that is `enforced`, which may allow more if it `is_relaxed`.

    With `any_format`, an unknown format allows any string. Raises `GrammarError` and `TypeError`.
    """

    def __init__(self, source: Any, any_format: bool = False) -> None:
        self._type = None if isinstance(source, Mapping) else source
        if self._type is not None:
            from . import type_schema

            source = type_schema.schema_of(source, strict=True)
        try:
            self._given: Json = _unwrapped(plain("the schema", source, MAX_SCHEMA))
        except ValueError as error:
            raise GrammarError(str(error)) from None
        self.enforced = copy.deepcopy(self._given)
        self.is_relaxed = enforceable.rewrite(self.enforced, typed=any_format or self._type is not None)

    def parse(self, text: str) -> Any:
        """Return the value of a reply that fits `enforced`. Raises `ValueError`, which names the field."""
        if self._type is not None:
            from . import type_schema

            return type_schema.adapter(self._type).validate_json(text)
        value = strict_json.decode(text)
        if self.is_relaxed:
            validate(value, self._given)
        return value


def _unwrapped(schema: Json) -> Json:
    """Take OpenAI's `response_format`, or its inner part, for the schema that it holds."""
    if schema.get("type") == "json_object":
        return _unwrapped({"schema": schema["schema"]}) if "schema" in schema else {"type": "object"}
    if schema.get("type") == "json_schema" and isinstance(schema.get("json_schema"), dict):
        schema = schema["json_schema"]
    is_wrapper = schema.keys() <= _WRAPPER_KEYS and schema.get("type", "json_schema") == "json_schema"
    if is_wrapper and "schema" in schema:
        if not isinstance(schema["schema"], dict):
            raise ValueError('the wrapper\'s "schema" must be a JSON Schema object')
        return schema["schema"]
    return schema


def validate(value: Any, schema: Json) -> None:
    """Raise a `ValueError` that names the field, unless the value fits the schema."""
    import jsonschema
    import referencing

    # With an empty registry, no reference is ever fetched.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    except (re.error, referencing.exceptions.Unresolvable) as cause:
        raise UncheckableError(f"it cannot be checked: {cause}") from None
    if error:
        raise ValueError(f"{error.json_path} breaks {error.validator}: {error.message}")
