"""`llamapy server`: its flags, and the settings that they and its file give each model."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

import llamapy

from . import flags, inputs, server_config
from .settings import ModelSettings

_KEY_VARIABLE = "LLAMAPY_API_KEY"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", metavar="[NAME=]MODEL", nargs="*", help="a GGUF file, a folder or a hub name"
    )
    _declare_own(parser)
    add = parser.add_argument_group("embedding").add_argument
    add("--pooling", choices=["mean", "cls", "last", "rank"], help="by default the model's")
    add("--truncate", action="store_true", help="cut a text that is too long to embed or rerank")
    inputs.add_loading(parser)
    inputs.add_context(parser)
    flags.add(parser, llamapy.GenerateOptions)


def _declare_own(parser: argparse.ArgumentParser) -> None:
    """Add the flags that are about the server, and no model."""
    add = parser.add_argument_group("server").add_argument
    add("--config", metavar="FILE", help="TOML, with settings for each model")
    add("-H", "--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    add("-p", "--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    add("--api-key", default=os.environ.get(_KEY_VARIABLE), metavar="KEY", help=f"or set {_KEY_VARIABLE}")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a web page that may call, or *")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a Host that a proxy passes on")
    add("--max-requests", type=int, default=128, metavar="N", help="open for each model (default: 128)")
    add("--max-body", type=int, default=2**25, metavar="BYTES", help="of a request (default: 32 MiB)")
    add("--max-loaded", type=int, metavar="N", help="models at once; by default, as many as fit")
    add("--idle", type=float, default=600, metavar="SECONDS", help="then unload; 0 never (default: 600)")
    add("--drain", type=float, default=30, metavar="SECONDS", help="for requests to end (default: 30)")
    add("--preload", action="store_true", help="load the models at the start, and fail if one does")
    add("--log-format", choices=["text", "json"], default="text", help="of the log on stderr (default: text)")


def _named(word: str) -> tuple[str, str]:
    """Return what clients call a model, and where it comes from."""
    path = Path(word)
    if path.exists():
        return re.sub(r"(?i)(-\d+-of-\d+)?\.gguf$", "", Path(os.path.abspath(word)).name), word  # noqa: PTH100
    match = re.fullmatch(rf"(?!\w+://)({server_config.NAME})=(.+)", word)
    return (match[1], match[2]) if match else (word, word)


def _refuse_flags_between(models: list[str], words: list[str]) -> None:
    """Refuse a model's flag between two models.

    Such a flag looks as if it were for one model, and would be for all.
    """
    if len(models) < 2:
        return
    end = len(words) - 1 - words[::-1].index(models[-1])
    start = max(index for index in range(end) if words[index] == models[0])
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-v", "--verbose", action="store_true")
    _declare_own(parser)
    for word in parser.parse_known_args(words[start:end])[1]:
        if word.startswith("-") and words.count(models[-1]) == 1:
            raise ValueError(
                f"{word.partition('=')[0]} stands between two models, but a flag is for all of them. "
                "Put it after the last, or give each model its own settings with --config."
            )


def _settings_by_name(arguments: argparse.Namespace) -> dict[str, ModelSettings]:
    """Lay each model's own table over the flags, and those over the file's defaults."""
    _refuse_flags_between(arguments.models, arguments.words)
    config = server_config.read(arguments.config) if arguments.config else server_config.Config()
    tables, common = dict(config.models), ModelSettings.from_flags(arguments).over(config.defaults)
    for name, source in map(_named, arguments.models):
        if name in tables:
            raise ValueError(f"two models are called {name}; give one as NAME=MODEL")
        tables[name] = ModelSettings(source)
    if not tables:
        raise ValueError("give a MODEL, or --config with a [models.NAME] table")
    return {name: table.over(common).for_long_conversations() for name, table in tables.items()}


def serve(arguments: argparse.Namespace) -> None:
    from llamapy.server import _command

    from .server_models import recipes_for

    names = _command.Settings.__annotations__
    settings = _command.Settings(**{name: getattr(arguments, name) for name in names})
    by_name = _settings_by_name(arguments)
    _command.serve(recipes_for(by_name), {name: each.api_key for name, each in by_name.items()}, settings)
