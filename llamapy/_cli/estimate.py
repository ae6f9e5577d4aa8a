"""`llamapy estimate`: what each quantization of a model would take here, before it is downloaded."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

import llamapy

from . import flags, inputs
from .settings import ModelSettings
from .tables import mib, table


def declare(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    flags.add(parser, llamapy.ContextOptions)
    parser.add_argument("--json", action="store_true", help="print a JSON object for each file")


def estimate(arguments: argparse.Namespace) -> None:
    settings = ModelSettings.from_flags(arguments).for_long_conversations()
    found = sorted(settings.estimates(), key=lambda each: each.size)
    if arguments.json:
        for each in found:
            facts = {"quant": each.quant, "file": str(each.file.path), "size": each.size}
            placement = asdict(each.placement) if each.placement else None
            print(json.dumps(facts | {"placement": placement, "max_length": each.max_length}))
    else:
        table([("quant", "size", "longest context", "layers"), *map(_row, found)])


def _row(each: llamapy.Estimate) -> tuple[str, ...]:
    longest = f"{each.max_length:,} tokens" if each.max_length else "does not fit"
    where = each.placement.summary if each.placement else "-"
    return each.quant or each.file.path.name, mib(each.size), longest, where
