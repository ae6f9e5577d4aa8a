"""What the commands read: models, and the text files that users type."""

from __future__ import annotations

import argparse
import json
import os
import re
import stat
import sys
from collections.abc import Generator
from typing import Any

import llamapy

from . import flags


def add_model(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    nargs = "?" if optional else None
    parser.add_argument("model", metavar="MODEL", nargs=nargs, help="a GGUF file, a folder or a hub name")
    add_loading(parser)


def add_loading(parser: argparse.ArgumentParser) -> None:
    add_choice(parser)
    add_workers(parser)
    flags.add(parser, llamapy.ModelOptions)


def add_context(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chat-template-file", metavar="FILE", help="Jinja to use in place of the model's")
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        metavar="ADAPTER",
        help="a LoRA adapter: GGUF, a PEFT folder or a hub name",
    )
    parser.add_argument(
        "--lora-scaled", action="append", default=[], metavar="FILE:SCALE", help="an adapter with its scale"
    )
    parser.add_argument(
        "-md", "--model-draft", metavar="MODEL", help="a smaller model that drafts for this one"
    )
    flags.add(parser, llamapy.ContextOptions)


def add_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-q", "--quant", help="which file of a repository, or what to convert to, such as q8_0"
    )
    parser.add_argument("--revision", help="the repository's branch, tag or commit")


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rpc", metavar="HOST:PORT,...", help="workers to use, after this machine's GPUs")


def workers(rpc: str | None) -> list[str]:
    return [address.strip() for address in rpc.split(",")] if rpc else []


def connect(rpc: str | None) -> list[llamapy.Device]:
    return [device for address in workers(rpc) for device in llamapy.connect(address)]


def lines(name: str) -> Generator[str, None, None]:
    """Yield the lines of a UTF-8 file, or of stdin for "-". Any line ending is read as a newline."""
    refusal = f"{'the input' if name == '-' else name} is not UTF-8 text"
    with open(0 if name == "-" else name, encoding="utf-8", closefd=name != "-") as file:
        try:
            for line in file:
                if "\0" in line:
                    raise ValueError(f"{refusal}: it has NUL characters, as UTF-16 does; save it as UTF-8")
                yield line.replace("\ufeff", "")  # files that were joined each bring a BOM
        except UnicodeDecodeError:
            raise ValueError(f"{refusal}; save it as UTF-8") from None


def read_text(name: str) -> str:
    """Read a file, without the blank lines that editors leave at either end."""
    return re.sub(r"\A\s*\n", "", "".join(lines(name)).rstrip())


def read_piped() -> str:
    """Read what a pipe or a file brings to stdin. A terminal or a socket is not waited for."""
    mode = os.fstat(0).st_mode if sys.stdin else 0
    return read_text("-") if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else ""


def read_json(value: str) -> Any:
    """Read JSON that is given in place, or in a file."""
    inline = value.lstrip().startswith("{")
    try:
        return json.loads(value if inline else read_text(value))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{'the schema' if inline else value} is not valid JSON: {error}") from None
