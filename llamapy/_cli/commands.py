"""The commands that list devices, embed, serve and make files.

Each has a function that declares its flags.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import warnings
from contextlib import closing

import llamapy

from . import flags, inputs
from .settings import ModelSettings
from .tables import mib, table

_LINES_AT_ONCE = 1024


def devices(arguments: argparse.Namespace) -> None:
    inputs.connect(arguments.rpc)
    rows = [
        (d.name, d.kind, mib(d.memory_free), mib(d.memory_total), d.description) for d in llamapy.devices()
    ]
    table([("name", "kind", "free", "total", "description"), *rows])
    if advice := llamapy.engine().unused_gpu:
        warnings.warn(advice, stacklevel=1)


def declare_embed(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    parser.add_argument(
        "file", metavar="FILE", nargs="?", default="-", help="one text per line; by default stdin"
    )
    parser.add_argument("--no-normalize", action="store_true", help="do not scale the vectors to length 1")
    flags.add(parser, llamapy.EmbedderOptions)


def embed(arguments: argparse.Namespace) -> None:
    settings = ModelSettings.from_flags(arguments)
    with (
        closing(inputs.lines(arguments.file)) as file,
        settings.open_model() as model,
        model.embedder(**settings.options_of(llamapy.EmbedderOptions)) as embedder,
    ):
        if embedder.pooling == "none":
            raise ValueError("--pooling none cannot be honoured: each line gets one vector")
        lines = ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())
        while batch := dict(itertools.islice(lines, _LINES_AT_ONCE)):
            try:
                vectors = embedder.embed(batch.values(), normalize=not arguments.no_normalize)
            except llamapy.ContextFullError:
                sizes = {
                    number: len(model.tokenize(text, parse_special=False)) for number, text in batch.items()
                }
                number = next(number for number, size in sizes.items() if size > embedder.n_ctx)
                raise llamapy.ContextFullError(
                    f"line {number} has {sizes[number]} tokens, but the limit is {embedder.n_ctx}; "
                    "--truncate cuts it"
                ) from None
            for text, vector in zip(batch.values(), vectors, strict=True):
                values = [float(str(value)) for value in vector]  # float32's own digits, and no more
                print(json.dumps({"text": text, "embedding": values}, ensure_ascii=False))


def declare_worker(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--port", type=int, default=50052, help="0 picks a free one (default: 50052)")
    parser.add_argument("-H", "--host", default="127.0.0.1", help="anyone who can reach it can run code here")
    parser.add_argument(
        "-dev", "--device", type=flags.devices, metavar="A,B", help="by default the GPUs, or the CPU"
    )
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="CPU threads")


def worker(arguments: argparse.Namespace) -> None:
    llamapy.serve(
        arguments.port,
        host=arguments.host,
        devices=arguments.device,
        n_threads=arguments.threads,
        ready=lambda address: print(f"listening on {address}", file=sys.stderr, flush=True),
    )


def declare_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="INPUT", help="a GGUF file")
    parser.add_argument("target", metavar="OUTPUT")
    parser.add_argument("quant", metavar="QUANT", help="such as q8_0 or q4_k_m")
    parser.add_argument(
        "--allow-requantize", action="store_true", help="take weights that are already quantized"
    )
    parser.add_argument("--imatrix", metavar="FILE", help="an importance matrix, from llama-imatrix")


def quantize(arguments: argparse.Namespace) -> None:
    options = {"imatrix": arguments.imatrix, "requantize": arguments.allow_requantize}
    print(llamapy.quantize(arguments.source, arguments.target, arguments.quant, progress=True, **options))


def declare_convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="INPUT",
        help="a folder or hub name of Llama, SmolVLM or BERT safetensors, or of a PEFT adapter",
    )
    parser.add_argument("target", metavar="OUTPUT")
    parser.add_argument("-q", "--quant", default="f16", help="(default: f16)")
    parser.add_argument(
        "--base", metavar="MODEL", help="an adapter's model; by default the one that it names"
    )
    parser.add_argument("--revision", help="the repository's branch, tag or commit")


def convert(arguments: argparse.Namespace) -> None:
    options = {"base": arguments.base, "revision": arguments.revision}
    print(llamapy.convert(arguments.source, arguments.target, arguments.quant, progress=True, **options))
