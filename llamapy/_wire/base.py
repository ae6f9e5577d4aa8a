"""What the formats have in common: how fields are checked, and llama.cpp's options as extra fields."""

from __future__ import annotations

import itertools
import json
import secrets
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic
import pydantic_core
from pydantic import Field
from typing_extensions import Self

import llamapy

from .._util.wording import Mention
from . import fields
from .generation import ChatTokens, Generate, Piece, ScoredToken, Started
from .jobs import Job
from .refusal import Json, Refusal, invalid, unsupported

if TYPE_CHECKING:
    from .store import ResponseStore

MAX_CHOICES, MAX_TOP = 128, 100
MAX_VALUES = 2**20  # in a body. Each takes far more memory than its few bytes.
MAX_UNKNOWN = 64
_SLICE = 2**20  # bytes

Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Event = tuple[str | None, Json | str]  # its name, and its data

# Each format has a field of its own for these, or none can have one.
_NOT_EXTRAS = {"tools", "tool_choice", "parallel_tool_calls", "max_tokens", "logprobs", "logits_processor"}
_NOT_EXTRAS |= {"max_length"}  # to some clients it means the reply alone
_EXTRAS = set(llamapy.GenerateOptions.__annotations__) - _NOT_EXTRAS
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_OF_ANY_FORMAT: set[str] = set(_EXTRAS)


def _plain(given: Json) -> Json:
    """Drop the null fields, and make 1.0 into 1."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value
        for key, value in given.items()
        if value is not None
    }


def _most_values(body: bytes | bytearray) -> int:
    """Count the marks that a value can follow. Unlike `count`, numpy lets other requests run meanwhile."""
    slices = (np.frombuffer(body[at : at + _SLICE], np.uint8) for at in range(0, len(body), _SLICE))
    return sum(int(np.count_nonzero(each == mark)) for each in slices for mark in b",[{")


class Fields(pydantic.BaseModel):
    """An object in a request. `WireRequest` decides what becomes of the keys that it does not know."""

    model_config = pydantic.ConfigDict(strict=True, defer_build=False, protected_namespaces=())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_plain(cls, given: Any) -> Any:
        return _plain(given) if isinstance(given, dict) else given


class WireRequest(Fields, ABC):
    field_names: ClassVar[dict[str, str]] = {}  # for the library's options, where the format's names differ
    extra_names: ClassVar[set[str]] = set()  # the library's options that it takes under their own names

    model: str = ""
    _aliases: dict[str, str] = pydantic.PrivateAttr({})  # the other names under which options were given
    _extras: Json = pydantic.PrivateAttr({})
    _ignored: list[str] = pydantic.PrivateAttr([])

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        _OF_ANY_FORMAT.update(cls.model_fields)

    @classmethod
    def read(cls, body: bytes | bytearray) -> Self:
        """Parse and check a body. Raises `Refusal`."""
        if len(body) > MAX_VALUES and _most_values(body) > MAX_VALUES:
            raise Refusal(413, f"the body has over {MAX_VALUES:,} values, which is the limit")
        try:
            text = body[len(BOM_UTF8) :] if body.startswith(BOM_UTF8) else body
            given = pydantic_core.from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise Refusal(400, "the body must be a JSON object")
        return cls.of(given)

    @classmethod
    def of(cls, given: Json) -> Self:
        """Check a request's fields. Raises `Refusal`."""
        taken, aliases, ignored = cls._sorted(_plain(given))
        try:
            request = cls.model_validate(taken)
        except pydantic.ValidationError as error:
            raise _invalid(error) from None
        inner = (
            key
            for name in cls.model_fields
            for key in _unknown(getattr(request, name), taken.get(name), name)
        )
        for name in itertools.chain(fields.unknown_members(given), inner):
            _ignore(name, ignored)
        request._aliases, request._ignored = aliases, ignored
        request._extras = {name: value for name, value in taken.items() if name not in cls.model_fields}
        return request

    @classmethod
    def _sorted(cls, given: Json) -> tuple[Json, dict[str, str], list[str]]:
        """Return the fields that are honoured, the name under which each came, and those that are ignored."""
        own = cls.model_fields
        known = own.keys() | cls.extra_names
        taken: Json = {}
        aliases: dict[str, str] = {}
        ignored: list[str] = []
        for name, value in given.items():
            if name not in own and fields.asks_for_nothing(name, value):
                continue
            if name not in _OF_ANY_FORMAT and name not in fields.REFUSED | fields.OTHER_SPELLINGS:
                fields.refuse_misspelling(name, known - {"model"})
                _ignore(name, ignored)
                continue
            for meant, each in ({name: value} if name in own else fields.respelled(name, value)).items():
                if meant not in known:
                    raise unsupported(name)
                if taken.setdefault(meant, each) != each:
                    raise Refusal(400, f"{meant} is given twice, under different names", "invalid_value")
                aliases[meant] = name
        return taken, aliases, ignored

    @property
    def ignored(self) -> list[str]:
        """The unknown fields, and once the job is made, the hosted tools that it left out."""
        return self._ignored

    def attach(self, files: Mapping[str, bytes]) -> None:
        """Take the files that came beside the JSON. It is called before `job`. Raises `Refusal`."""
        raise Refusal(415, "this route takes JSON, and no files")

    def use_store(self, store: ResponseStore, model: str) -> None:
        """Look up any earlier replies that the request refers to. It is called before `job`."""

    def in_own_words(self, refusal: Refusal) -> Refusal:
        """Reword a refusal, with this request's fields in place of the library's options."""
        names = {"template_vars": "chat_template_kwargs"} | self.field_names | self._aliases

        def as_field(mention: Mention) -> str | None:
            field, value = names.get(mention.option), (mention.value or "").strip("\"'")
            return field and (f"{field}={value.lower()}" if value else field)

        param = refusal.param or next(filter(None, map(names.get, refusal.message.options)), None)
        return Refusal(
            refusal.status, refusal.message.spelled(as_field), refusal.code, param, refusal.lengths
        )

    @abstractmethod
    def job(self) -> Job:
        """Turn the request into a job. Raises `Refusal`."""

    @abstractmethod
    def reply(self, model: str, results: list[Any]) -> Json: ...

    def stream_writer(self, model: str) -> ReplyWriter | None:
        return None


def _ignore(name: str, ignored: list[str]) -> None:
    ignored += [] if name in ignored else [name]
    if len(ignored) > MAX_UNKNOWN:
        raise Refusal(400, f"the body has over {MAX_UNKNOWN} unknown fields, which is the limit")


def _unknown(checked: object, given: Any, path: str) -> Iterator[str]:
    """Name the keys that were passed over in the objects of a field. Raises `Refusal` for a misspelling."""
    if isinstance(checked, Fields) and isinstance(given, dict):
        known = type(checked).model_fields
        for key, value in given.items():
            if key in known:
                yield from _unknown(getattr(checked, key), value, f"{path}.{key}")
            elif fields.is_unknown_member(path, key, value, known):
                yield f"{path}.{key}"
    elif isinstance(checked, list) and isinstance(given, list) and given and isinstance(given[-1], dict):
        for pair in zip(checked, given, strict=True):
            yield from _unknown(*pair, path)
    elif isinstance(checked, dict) and isinstance(given, dict):
        for key, member in checked.items():
            yield from _unknown(member, given[key], f"{path}.{key}") if isinstance(member, Fields) else ()


def _invalid(error: pydantic.ValidationError) -> Refusal:
    """Report the deepest of pydantic's errors: of a union's members, that is the one that was meant."""
    worst = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    steps = [
        str(step)
        for step in worst["loc"]
        if not str(step).endswith("]") and step not in ("str", "int", "bool")
    ]
    return invalid(".".join(steps), worst["msg"])


class ReplyWriter(ABC):
    """Makes the events of a stream, and from the same results, a whole reply."""

    def __init__(self, model: str) -> None:
        self.model = model

    def events(self, result: Started | list[Piece]) -> Iterator[Event]:
        if isinstance(result, Started):
            yield from self.begin(result)
        else:
            for piece in result:
                yield from self.add(piece)

    @abstractmethod
    def begin(self, started: Started) -> Iterator[Event]: ...

    @abstractmethod
    def add(self, piece: Piece) -> Iterator[Event]: ...

    @abstractmethod
    def keep_alive(self) -> Iterator[Event]:
        """Yield an event that adds nothing.

        It may come before `begin`. Clients do not count SSE's comments.
        """

    @abstractmethod
    def end(self) -> Iterator[Event]: ...

    @abstractmethod
    def fail(self, refusal: Refusal) -> Iterator[Event]: ...

    @abstractmethod
    def whole(self) -> Json: ...


class Generation(WireRequest):
    extra_names = _EXTRAS

    stream: bool = False
    seed: int | None = None
    top_k: int | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None

    def options(self, **own: Any) -> Json:
        """Return the options for `generate`, which checks their values.

        None stands for one that is not given.
        """
        if not all(key.isdecimal() and len(key) < 10 for key in self.logit_bias):
            raise Refusal(400, "the keys of logit_bias must be token ids", "invalid_value", "logit_bias")
        own["logit_bias"] = {int(key): bias for key, bias in self.logit_bias.items()} or None
        own["top_k"] = 0 if self.top_k == -1 else self.top_k
        own["reasoning_effort"] = self._effort(own.get("reasoning_effort"))
        own |= {"seed": self.seed, "template_vars": self.chat_template_kwargs or None}
        given = {name: value for name, value in own.items() if value is not None}
        if both := given.keys() & self._extras.keys():
            raise Refusal(400, f"{both.pop()} is given twice, under different names", "invalid_value")
        options = self._extras | given
        if isinstance(stop := options.get("stop"), str | list):
            options["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]
        return options

    def _effort(self, asked: str | None) -> str | None:
        if self.enable_thinking is False:
            return "none"
        effort = self.reasoning_effort or asked or ("high" if self.enable_thinking else None)
        return "max" if effort == "xhigh" else effort

    @abstractmethod
    def generation(self) -> Generate:
        """Turn the request into a generation. Raises `Refusal`."""

    def job(self) -> Job:
        return self.generation()

    @abstractmethod
    def writer(self, model: str) -> ReplyWriter: ...

    def stream_writer(self, model: str) -> ReplyWriter | None:
        return self.writer(model) if self.stream else None

    def reply(self, model: str, results: list[Any]) -> Json:
        writer = self.writer(model)
        for result in results:
            list(writer.events(result))
        return writer.whole()


class Counting(Generation):
    """Turns a format's request into one for the length of its prompt."""

    stream: Literal[False] = False

    def job(self) -> Job:
        return ChatTokens(self.generation())

    def reply(self, model: str, results: list[Any]) -> Json:
        return {"object": "response.input_tokens", "input_tokens": len(results[0])}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def dumps(value: Any) -> str:
    """Write JSON in ASCII, since some clients split a stream at Unicode's other line breaks too."""
    return json.dumps(value, separators=(",", ":"))


def logprob_of(token: ScoredToken) -> float:
    return max(token.logprob or 0.0, _LEAST_LOGPROB)


def chat_logprobs(tokens: list[ScoredToken]) -> list[Json]:
    def entry(token: ScoredToken) -> Json:
        text = token.piece.decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob_of(token), "bytes": list(token.piece)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]


def schema_of(form: Json | None, name: str) -> Json | None:
    """Return the `schema` option for a response format, or None for plain text."""
    kind = "text" if form is None else form.get("type")
    if form is None or kind == "text":
        return None
    inner = form.get("json_schema", form)
    if kind == "json_object":
        return {key: form[key] for key in ("type", "schema") if form.get(key) is not None}
    if kind != "json_schema" or not isinstance(inner, dict) or not isinstance(inner.get("schema"), dict):
        raise Refusal(400, f"{name} must be text, json_object, or json_schema with a schema", None, name)
    return {"schema": inner["schema"]}


def text_or_parts(parts: list[Json]) -> str | list[Json]:
    """Turn a lone text part into a string, which every template takes."""
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts or ""
