"""Records a release for test_release.py: python tests/release/record.py FOLDER, once on each engine."""

import argparse
import dataclasses
import importlib
import inspect
import json
import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import llamapy
from llamapy import _cli
from llamapy._util.options import declared
from llamapy.server import create_app

PROMPT = [40, 41, 42, 43, 44, 45, 46, 47, 48, 49]  # longer than the tiny sliding window
ARCHITECTURES = ["llama", "gemma2", "mamba", "lfm2"]
PICTURE = (np.arange(24 * 36 * 3) % 251).astype(np.uint8).reshape(24, 36, 3)
CHAT = [{"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": "a"}]}]
PROJECTOR = "gemma3"
ADAPTERS = ["langchain", "llama_index", "lm_eval"]
PROTOCOLS = ["len", "iter", "next", "aiter", "anext", "enter", "exit", "aenter", "aexit", "str"]
MADE_BY_PARENTS = ["Adapter", "AsyncStream", "Context", "Decision", "Embedder", "Sequence", "Stream", "Vocab"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        "awaited": inspect.iscoroutinefunction(function),
        "positional": [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD],
        "required": [each.name for each in parameters if each.default is each.empty],
        "defaults": {each.name: repr(each.default) for each in parameters if each.default is not each.empty},
    }


def options(kind):
    return {
        name: {
            "default": repr(option.default),
            "low": max(option.low, -1e308),
            "high": option.high,
            "choices": list(option.choices),
            "kinds": sorted(each.__name__ for each in option.kinds if each.__name__ != "Literal"),
        }
        for name, option in declared(kind).items()
    }


def members(kind, instance):
    names = [name for name in dir(instance or kind) if not name.startswith("_")]
    names += [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names += [f"__{name}__" for name in PROTOCOLS if inspect.isfunction(getattr(kind, f"__{name}__", None))]
    values = {name: getattr(kind, name, None) for name in sorted(names)}
    routines = (inspect.isfunction, inspect.ismethod)
    return {
        name: signature(value) if any(test(value) for test in routines) else "value"
        for name, value in values.items()
    }


def describe(name, instances):
    value = getattr(llamapy, name)
    if name.endswith("Options"):
        return {"options": options(value)}
    if not isinstance(value, type):
        return {"call": signature(value)} if inspect.isfunction(value) else {}
    if issubclass(value, Exception):
        return {"bases": [base.__name__ for base in value.__mro__]}
    found = {"members": members(value, instances.get(value))}
    return found if name in MADE_BY_PARENTS else found | {"call": signature(value)}


def flags(command):
    """Each flag and positional argument, with the number of words that it takes and its default."""
    parsers = []
    with mock.patch.object(argparse.ArgumentParser, "parse_intermixed_args", lambda p, *_: parsers.append(p)):
        _cli._parse([command])
    return {
        flag: f"{action.nargs} {action.default}"
        for action in parsers[0]._actions
        for flag in action.option_strings or [action.metavar]
    }


def routes(context):
    """Each route's methods, and the fields of its request."""
    found = {}
    for route in create_app(context).routes:
        form = getattr(route.endpoint, "form", None)
        fields = {name: each for name, each in form.model_fields.items() if name != "extras"} if form else {}
        found[route.path] = {
            "methods": sorted(route.methods),
            "fields": sorted(fields),
            "required": sorted(name for name, field in fields.items() if field.is_required()),
        }
    return found


def adapter(kind):
    """What llamapy adds to a framework's class. The inherited members are the framework's to keep."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("llamapy")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    names -= {"model_config", "model_post_init"}  # pydantic's own
    fields = getattr(kind, "model_fields", {})
    found = {
        "members": {name: each for name, each in members(kind, None).items() if name in names},
        "defaults": {name: repr(field.default) for name, field in fields.items() if name in names},
    }
    return found if fields else found | {"call": signature(kind)}


def surface(path):
    """The API, the command line, the server and the adapters, as JSON data. `path` is any language model."""
    modules = [importlib.import_module(f"llamapy.{name}") for name in ADAPTERS]
    model = llamapy.Model(path)
    context = model.context()
    objects = [model, model.vocab, context, context.sequence(), model.embedder(), context.astream("a")]
    instances = {type(each): each for each in objects}
    return {
        "names": {name: describe(name, instances) for name in llamapy.__all__},
        "commands": {command: flags(command) for command in _cli._COMMANDS},
        "server": {"create_app": signature(create_app), **routes(context)},
        "adapters": {name: adapter(getattr(module, name)) for module in modules for name in module.__all__},
    }


def main(folder):
    sys.path.append(str(Path(__file__).parents[2] / "scripts"))
    from generated import tiny_models, tiny_projectors

    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for architecture in ARCHITECTURES:
            path = tiny_models.write(Path(scratch, architecture), architecture)
            sequence = llamapy.Model(path).context().sequence().feed(PROMPT)
            assert math.isfinite(sequence.logits.sum())
            sequence.save(folder / f"{architecture}.{llamapy.engine().route}.seq")
        seeing, projector = tiny_projectors.write_pair(Path(scratch), PROJECTOR)
        sequence = llamapy.Model(seeing, mmproj=projector).context().sequence().feed(CHAT)
        sequence.save(folder / f"image.{llamapy.engine().route}.seq")
        sections = surface(path).items()
        rows = [f'"{title}": {{\n' + lines(entries) + "\n}" for title, entries in sections]
        (folder / "surface.json").write_text("{\n" + ",\n".join(rows) + "\n}\n", "utf-8")


def lines(entries):
    return ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in entries.items())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
