"""`llamapy info`: the facts about the engine, a model or an adapter, as tables or as JSON."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import llamapy

from . import commands, inputs
from .settings import ModelSettings
from .tables import mib, table

Facts = dict[str, Any]

_ROUTES = {
    "source": "built from source",
    "prefix": "installed separately",
    "conda-forge": "conda-forge's build, the slow fallback: no vector instructions and no RPC",
}
_OF_A_MODEL = (
    "description",
    "n_params",
    "size",
    "n_layer",
    "n_embd",
    "n_head",
    "n_head_kv",
    "n_ctx_train",
    "n_vocab",
    "modalities",
    "chat_template",
)


def declare(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser, optional=True)
    parser.add_argument("--metadata", action="store_true", help="also print all of the model's metadata")
    parser.add_argument("--tensors", action="store_true", help="also print each tensor's type and shape")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, with the metadata and tensors"
    )


def info(arguments: argparse.Namespace) -> None:
    facts: Facts = {"llamapy": llamapy.__version__, "engine": asdict(llamapy.engine())}
    if arguments.model is None and arguments.json:
        inputs.connect(arguments.rpc)
        names = ("name", "kind", "description", "memory_free", "memory_total")
        facts["devices"] = [{name: getattr(device, name) for name in names} for device in llamapy.devices()]
    elif arguments.model is not None:
        facts |= _facts_of(arguments)
    if arguments.json:
        print(json.dumps(facts, default=_plain, indent=2))
        return
    if arguments.model is None:
        _print_engine()
        print()
        commands.devices(arguments)
    else:
        _print_file(facts, arguments)


def _plain(value: Any) -> Any:
    return asdict(value) if isinstance(value, llamapy.Placement | llamapy.TensorInfo) else str(value)


def _facts_of(arguments: argparse.Namespace) -> Facts:
    source = Path(arguments.model)
    if (source / "adapter_config.json").is_file():
        config = inputs.read_json(str(source / "adapter_config.json"))
        adapter = {"base": config.get("base_model_name_or_path"), "ranks": [config.get("r")]}
        adapter |= {"alpha": config.get("lora_alpha"), "targets": config.get("target_modules")}
        return {"file": source, "kind": "PEFT adapter", "adapter": adapter, "metadata": config}
    if source.is_file() and (file := llamapy.inspect(source)).kind != "model":
        return _of_file(file) | ({"adapter": _of_adapter(file)} if file.kind == "adapter" else {})
    settings = ModelSettings.from_flags(arguments)
    if not source.exists():
        with settings.open_vocabulary() as model:
            if not model.path.is_file():
                return _of_header(model, next(settings.estimates()))
    with settings.open_model() as model:
        return _of_model(model, llamapy.inspect(model.path))


def _of_model(model: llamapy.Model, file: llamapy.FileInfo) -> Facts:
    facts = _of_file(file) | {name: getattr(model, name) for name in _OF_A_MODEL}
    facts |= {"tokenizer": model.vocab.type, "placement": model.placement, "metadata": dict(model.metadata)}
    try:
        facts["reply_format"] = asdict(model.reply_format) if model.chat_template else None
    except llamapy.TemplateError as error:
        facts |= {"reply_format": None, "template_error": str(error)}
    return facts


def _of_header(vocabulary: llamapy.Model, estimate: llamapy.Estimate) -> Facts:
    """Describe a model that has not been downloaded, and where it would go."""
    placement = estimate.placement or llamapy.Placement((), {})
    return _of_model(vocabulary, estimate.file) | {
        "description": f"{vocabulary.architecture} {estimate.quant or ''}".strip(),
        "modalities": ("text", "media") if placement.projector else ("text",),
        "placement": placement,
        "max_length": estimate.max_length,
    }


def _of_file(file: llamapy.FileInfo) -> Facts:
    counts, sizes = Counter[str](), Counter[str]()
    for tensor in file.tensors.values():
        counts[tensor.type] += 1
        sizes[tensor.type] += tensor.size
    types = {kind: {"count": counts[kind], "size": size} for kind, size in sizes.most_common()}
    facts = {"file": file.path, "kind": file.kind, "architecture": file.architecture, "tensor_types": types}
    return facts | {"metadata": dict(file.metadata), "tensors": dict(file.tensors)}


def _of_adapter(file: llamapy.FileInfo) -> Facts:
    ups = {name: tensor for name, tensor in file.tensors.items() if name.endswith(".weight.lora_b")}
    return {
        "base": file.metadata.get("general.base_model.0.name"),
        "ranks": sorted({tensor.shape[1] if len(tensor.shape) > 1 else 1 for tensor in ups.values()}),
        "alpha": file.metadata.get("adapter.lora.alpha") or None,
        "targets": sorted({name.split(".")[-3] for name in ups}),
    }


def _print_file(facts: Facts, arguments: argparse.Namespace) -> None:
    rows = [("file", facts["file"]), *(_model_rows(facts) if "placement" in facts else _other_rows(facts))]
    if types := facts.get("tensor_types"):
        rows.append(
            (
                "tensors",
                ", ".join(f"{each['count']} {kind} ({mib(each['size'])})" for kind, each in types.items()),
            )
        )
    table(rows)
    if "placement" in facts:
        print(f"\n{facts['placement']}\n")
        _print_engine()
    if arguments.metadata:
        print()
        table(
            (key, json.dumps(value, ensure_ascii=False)) for key, value in sorted(facts["metadata"].items())
        )
    if arguments.tensors and "tensors" in facts:
        print()
        table((name, each.type, " x ".join(map(str, each.shape))) for name, each in facts["tensors"].items())


def _other_rows(facts: Facts) -> list[tuple[str, Any]]:
    found = {"kind": facts["kind"], "architecture": facts.get("architecture"), **facts.get("adapter", {})}
    return [
        (key, ", ".join(map(str, value)) if isinstance(value, list) else value)
        for key, value in found.items()
        if value
    ]


def _model_rows(facts: Facts) -> list[tuple[str, Any]]:
    return [
        ("model", facts["description"]),
        ("parameters", f"{facts['n_params']:,}"),
        ("size", mib(facts["size"])),
        ("layers", facts["n_layer"]),
        ("embedding", facts["n_embd"]),
        ("heads", f"{facts['n_head']} ({facts['n_head_kv']} for keys and values)"),
        ("trained context", f"{facts['n_ctx_train']:,} tokens"),
        *([("would hold here", f"{facts['max_length']:,} tokens")] if "max_length" in facts else []),
        ("vocabulary", f"{facts['n_vocab']:,} tokens ({facts['tokenizer']})"),
        ("takes", ", ".join(facts["modalities"])),
        ("chat template", "yes" if facts["chat_template"] else "no"),
        *_reply_rows(facts),
    ]


def _reply_rows(facts: Facts) -> list[tuple[str, str]]:
    if not (form := facts["reply_format"]):
        return [("tools", facts["template_error"])] if "template_error" in facts else []
    shown = "described in the system message" if form["generic_tools"] else "shown by the template"
    count = "several calls" if form["parallel_tool_calls"] else "one call"
    how = (
        f"{count} in a reply"
        if form["reads_tool_calls"]
        else "its calls cannot be read, and stay in the text"
    )
    return [
        ("reasoning", (form["reasoning"] or "none").replace("\n", "\\n")),
        ("tools", f"{shown}; {how}"),
        ("tool call", form["tool_call"].replace("\n", "\\n")),
    ]


def _print_engine() -> None:
    engine = llamapy.engine()
    table(
        [
            ("llamapy", llamapy.__version__),
            ("llama.cpp", f"{engine.version}, {_ROUTES[engine.route]}"),
            ("prefix", engine.prefix),
            ("backends", ", ".join(engine.backends)),
            ("CPU features", " ".join(engine.cpu_features) or "none"),
        ]
    )
