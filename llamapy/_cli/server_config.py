"""The file of `llamapy server --config`: the library's own options, for all the models and for each."""

from __future__ import annotations

import difflib
import math
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import llamapy
from llamapy._util.files import expanded
from llamapy._util.options import Option, declared

from . import inputs
from .settings import OPTION_SETS, ModelSettings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

NAME = r"[\w.:/-]+"
_NOT_SETTABLE = {"hooks", "vocab_only", "logits_processor", "logprobs", "tools", "tool_choice", "prefill"}
_OPTIONS: dict[str, Option] = {
    name: option
    for each in OPTION_SETS
    for name, option in declared(each).items()
    if name not in _NOT_SETTABLE
}
_OWN_KEYS = ("model", "quant", "revision", "rpc", "limits", "api_key", "api_key_env")
_LIMITED = {"n", *(name for name, option in declared(llamapy.GenerateOptions).items() if option.is_numeric)}


@dataclass(frozen=True)
class Config:
    defaults: ModelSettings = field(default_factory=ModelSettings)
    models: Mapping[str, ModelSettings] = field(default_factory=dict)


def read(file: str) -> Config:
    """Read and check the file. Raises `OSError`, and `ValueError` with the key that is wrong."""
    try:
        tables = tomllib.loads("".join(inputs.lines(file)))
    except tomllib.TOMLDecodeError as error:
        is_escape = re.search(r"\\|hex value|Unicode scalar", str(error))
        advice = ". Put a path with backslashes in single quotes" if is_escape else ""
        raise ValueError(f"{file} is not valid TOML: {error}{advice}") from None
    reader = _Reader(file)
    for key in tables.keys() - {"defaults", "models"}:
        raise reader.mistake(key, "the file has only [defaults] and [models.NAME]")
    defaults = reader.settings("defaults", tables.get("defaults", {}))
    models = {}
    for name, table in reader.table("models", tables.get("models", {})).items():
        if not re.fullmatch(NAME, name):
            raise reader.mistake(f"models.{name}", "a name has only letters, digits and . : / _ -")
        models[name] = reader.settings(f"models.{name}", table)
        if not (defaults.model or models[name].model):
            raise reader.mistake(f"models.{name}.model", "it is missing")
    return Config(defaults, models)


class _Reader:
    def __init__(self, file: str) -> None:
        self._file, self._folder = file, Path(file).absolute().parent

    def mistake(self, key: str, problem: object) -> ValueError:
        return ValueError(f"{self._file}: {key}: {problem}")

    def table(self, key: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self.mistake(key, "it must be a table")
        return value

    def settings(self, title: str, table: Any) -> ModelSettings:
        found = ModelSettings()
        for key, value in self.table(title, table).items():
            try:
                found = self._setting(key, value).over(found)
            except (ValueError, TypeError, llamapy.Error) as error:
                raise self.mistake(f"{title}.{key}", error) from None
            except OSError as error:
                raise self.mistake(f"{title}.{key}", f"{error.strerror}: {error.filename}") from None
        return found

    def _setting(self, key: str, value: Any) -> ModelSettings:
        if key not in _OPTIONS and key not in _OWN_KEYS:
            raise ValueError(_unknown(key, value))
        match key, value:
            case "model", str():
                return ModelSettings(model=self._source(value))
            case "quant" | "revision" | "rpc", str():
                return ModelSettings(**{key: cast("Any", value)})
            case "api_key" | "api_key_env", str():
                return ModelSettings(api_key=_key(value, is_variable=key == "api_key_env"))
            case "rpc", list():
                return ModelSettings(rpc=",".join(value))
            case "limits", dict():
                return ModelSettings(limits={name: _limit(name, each) for name, each in value.items()})
            case "adapters", _:
                return ModelSettings(adapters=self._adapters(value))
            case "draft", str() if value not in _OPTIONS[key].choices:
                return ModelSettings(draft_model=self._source(value))
            case _ if key in _OWN_KEYS:
                raise TypeError(f"it must be a {'table' if key == 'limits' else 'string'}")
        return ModelSettings(options={key: self._option(key, value)})

    def _option(self, key: str, value: Any) -> Any:
        match key, value:
            case "draft", False:
                return None
            case "chat_template", str() if "{{" not in value and "{%" not in value:
                return inputs.read_text(str(self._path(value)))
            case "grammar", str() if "::=" not in value:
                return inputs.read_text(str(self._path(value)))
            case "mmproj", str():
                return llamapy.inspect(self._path(value)).path
            case "cache_dir", str():
                return self._path(value)
            case "logit_bias", dict():
                value = {int(token): bias for token, bias in value.items()}
        return _OPTIONS[key].check(key, value)

    def _path(self, value: str) -> Path:
        path = expanded(value)
        if (
            len(path.parts) > 1
            and path.parts[0].startswith("~")
            and not (self._folder / path.parts[0]).exists()
        ):
            raise ValueError(f"{path.parts[0]} is nobody's home folder")
        return self._folder / path

    def _source(self, value: str) -> str:
        """Resolve a model's source: a path, unless there is none such and it can be a name on the hub."""
        path = self._path(value)
        if path.exists():
            return str(path)
        if "/" not in value or value.startswith((".", "/", "~")) or re.fullmatch(r"(?i)[^:]*\.gguf", value):
            raise ValueError(f"there is no {path}")
        return value

    def _adapters(self, value: Any) -> dict[str, float]:
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list | dict) or not all(isinstance(name, str) for name in names):
            raise TypeError('it must be a list of paths, or a table such as {"a.gguf" = 0.5}')
        scales = names if isinstance(names, dict) else dict.fromkeys(names, 1.0)
        if not all(_is_number(scale) for scale in scales.values()):
            raise TypeError("each scale must be a number, and a path with a dot needs quotes")
        return {self._source(name): scale for name, scale in scales.items()}


def _key(value: str, is_variable: bool) -> str:
    if value.startswith("$"):
        raise ValueError('name a variable without the $, as in api_key_env = "ACME_KEY"')
    key = os.environ.get(value, "") if is_variable else value
    if not key.strip():
        raise ValueError("that variable is not set, or is empty" if is_variable else "it is empty")
    return key


def _unknown(key: str, value: Any) -> str:
    if isinstance(value, dict) and "model" in value:
        return 'a name with a dot needs quotes, as in [models."qwen3.5"]'
    guesses = difflib.get_close_matches(key.replace("-", "_"), [*_OPTIONS, *_OWN_KEYS], n=1)
    return "there is no such setting" + (f"; did you mean {guesses[0]}?" if guesses else "")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _limit(name: str, value: Any) -> tuple[float, float]:
    if name not in _LIMITED:
        raise ValueError(f"{name} is not a request's numeric option")
    is_whole = name == "n" or float not in declared(llamapy.GenerateOptions)[name].kinds
    match value:
        case [low, high] if _is_number(low) and _is_number(high) and low <= high:
            return (math.ceil(low), math.floor(high)) if is_whole else (low, high)
        case _ if _is_number(value) and value >= 0:
            return -math.inf, math.floor(value) if is_whole else value
    raise ValueError(f"the limit of {name} must be the most, or [least, most]")
