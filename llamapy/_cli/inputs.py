"""What the commands read: models, and the text files that users type."""

from __future__ import annotations

import argparse
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import llamapy

from . import flags


def add_model(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    nargs = "?" if optional else None
    parser.add_argument("model", metavar="MODEL", nargs=nargs, help="a GGUF file, a folder or a hub name")
    parser.add_argument(
        "-q", "--quant", help="which file of a repository, or what to convert to, such as q8_0"
    )
    parser.add_argument("--revision", help="the repository's branch, tag or commit")
    add_workers(parser)
    flags.add(parser, llamapy.ModelOptions)


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rpc", metavar="HOST:PORT,...", help="workers to use, after this machine's GPUs")


def connect(arguments: argparse.Namespace) -> list[llamapy.Device]:
    addresses = arguments.rpc.split(",") if arguments.rpc else []
    return [device for address in addresses for device in llamapy.connect(address.strip())]


def open_model(arguments: argparse.Namespace, **extra: Any) -> llamapy.Model:
    options = extra | flags.given(arguments, llamapy.ModelOptions)
    if connect(arguments):
        options.setdefault("devices", [device for device in llamapy.devices() if device.kind == "gpu"])
    source, bar = arguments.model, sys.stderr.isatty()
    is_url = re.match(r"\w+://|(hf|huggingface)\.co/", source)
    if is_url or not (Path(source).is_file() or source.lower().endswith(".gguf")):
        return llamapy.Model.from_pretrained(
            source, arguments.quant, revision=arguments.revision, progress=bar, **options
        )
    if arguments.quant or arguments.revision:
        raise ValueError(
            f"--quant and --revision choose among a repository's files, but {source} is one file"
        )
    return llamapy.Model(source, progress=bar, **options)


@contextmanager
def opened(name: str) -> Iterator[TextIO]:
    """A file, or stdin for "-", as UTF-8 with any BOM dropped and any line ending read as a newline."""
    try:
        if name == "-":
            yield io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")
        else:
            with Path(name).open(encoding="utf-8-sig") as file:
                yield file
    except UnicodeDecodeError:
        raise ValueError(
            f"{'the input' if name == '-' else name} is not UTF-8 text; save it as UTF-8"
        ) from None


def read_text(name: str) -> str:
    """Without the blank lines that editors leave at either end."""
    with opened(name) as file:
        return re.sub(r"\A\s*\n", "", file.read().rstrip())


def read_json(value: str) -> Any:
    """JSON given in place, or in a file."""
    inline = value.lstrip().startswith("{")
    try:
        return json.loads(value if inline else read_text(value))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{'the schema' if inline else value} is not valid JSON: {error}") from None
