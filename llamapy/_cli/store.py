"""`llamapy pull`, `list` and `rm`."""

from __future__ import annotations

import argparse
import sys

import llamapy

from . import inputs
from .tables import mib, table


def declare_pull(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="a hub name, or a folder to convert")
    inputs.add_choice(parser)
    parser.add_argument("--no-mmproj", action="store_true", help="leave out any projector")


def pull(arguments: argparse.Namespace) -> None:
    for name in arguments.models:
        print(
            llamapy.pull(name, arguments.quant, revision=arguments.revision, mmproj=not arguments.no_mmproj)
        )


def declare_list(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", nargs="?", help="only this repository")


def list_models(arguments: argparse.Namespace) -> None:
    rows = [(each.name, each.kind, mib(each.size)) for each in llamapy.stored_models(arguments.name)]
    table([("name", "kind", "size"), *rows])


def declare_remove(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="MODEL", nargs="+", help="user/repo, or only user/repo:QUANT")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")


def remove(arguments: argparse.Namespace) -> None:
    chosen: dict[llamapy.StoredModel, None] = {}
    for name in arguments.names:
        if not (found := llamapy.stored_models(name)):
            raise ValueError(f"no stored model is named {name}; see llamapy list")
        chosen |= dict.fromkeys(found)
    for each in chosen:
        shared = "" if "converted" in each.kind else ", which other programs may use too"
        print(f"{each.name} ({each.kind}, {mib(each.size)}){shared}", *each.files, sep="\n  ", flush=True)
    if not arguments.yes:
        print("Delete these files? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ValueError("nothing was deleted; answer y, or pass --yes")
    for each in chosen:
        each.remove()
