"""How to open one model, as the flags or the server's file say it."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llamapy
from llamapy._util.options import declared, resolve

from . import inputs

OPTION_SETS = (llamapy.EmbedderOptions, llamapy.ModelOptions, llamapy.ContextOptions, llamapy.GenerateOptions)

_LONG_CONVERSATION = 32_768  # tokens


@dataclass(frozen=True)
class ModelSettings:
    """Holds only what was given, so that one source of settings can be laid over another.

    `options` are the library's own, for the model, its context, its embedder and its requests. Those that
    take an open object are named by their sources instead: `adapters`, and `draft_model`.
    """

    model: str | None = None
    quant: str | None = None
    revision: str | None = None
    rpc: str | None = None
    draft_model: str | None = None
    adapters: Mapping[str, float] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)

    @staticmethod
    def from_flags(arguments: argparse.Namespace) -> ModelSettings:
        """Read and check what can be before a long load. A command need not have all the flags."""
        given = vars(arguments)
        options = {name: given[name] for kind in OPTION_SETS for name in declared(kind) if name in given}
        for name in ("pooling", "truncate"):  # the server's flags have a value even when they are not given
            if not options.get(name):
                options.pop(name, None)
        if given.get("chat_template_file"):
            options["chat_template"] = inputs.read_text(given["chat_template_file"])
        if given.get("model_draft") and "draft" in options:
            raise ValueError("give --draft or --model-draft, not both")
        scales = dict.fromkeys(given.get("lora", ()), 1.0) | dict(map(_scaled, given.get("lora_scaled", ())))
        model, quant, revision, rpc, draft = map(
            given.get, ("model", "quant", "revision", "rpc", "model_draft")
        )
        settings = ModelSettings(model, quant, revision, rpc, draft, scales or None, options)
        for kind in (llamapy.ModelOptions, llamapy.ContextOptions, llamapy.GenerateOptions):
            resolve(kind, settings.options_of(kind))
        return settings

    def over(self, base: ModelSettings) -> ModelSettings:
        """Fill in from `base` what these leave out. A draft of one kind replaces one of the other."""
        has_draft = self.draft_model or "draft" in self.options
        inherited = {
            name: value for name, value in base.options.items() if not (has_draft and name == "draft")
        }
        return ModelSettings(
            model=self.model or base.model,
            quant=self.quant or base.quant,
            revision=self.revision or base.revision,
            rpc=base.rpc if self.rpc is None else self.rpc,
            draft_model=self.draft_model if has_draft else base.draft_model,
            adapters=base.adapters if self.adapters is None else self.adapters,
            options={**inherited, **self.options},
            limits={**base.limits, **self.limits},
            api_key=self.api_key or base.api_key,
        )

    def for_long_conversations(self) -> ModelSettings:
        return self.over(ModelSettings(options={"fit_growth": _LONG_CONVERSATION}))

    def options_of(self, kind: type) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in declared(kind)}

    def pull(self) -> Path:
        assert self.model
        return llamapy.pull(
            self.model, self.quant, revision=self.revision, mmproj="mmproj" not in self.options
        )

    def modalities(self) -> tuple[str, ...]:
        """Say what the model will take, from the headers of what has been pulled."""
        assert self.model
        if isinstance(projector := self.options.get("mmproj"), bool | None):
            own = llamapy.inspect(self.model, self.quant, revision=self.revision).modalities
            return ("text",) if projector is False else own
        return llamapy.inspect(projector).modalities

    def model_options(self) -> dict[str, Any]:
        """Connect to any workers, and return the options for `Model`."""
        options = self.options_of(llamapy.ModelOptions)
        if inputs.connect(self.rpc):
            options.setdefault("devices", "auto")
        return options

    def open_model(self, **more: Any) -> llamapy.Model:
        assert self.model
        options = self.model_options() | more
        return llamapy.Model.from_pretrained(self.model, self.quant, revision=self.revision, **options)

    def open_vocabulary(self) -> llamapy.Model:
        assert self.model
        return llamapy.Model.from_pretrained(
            self.model,
            self.quant,
            revision=self.revision,
            vocab_only=True,
            chat_template=self.options.get("chat_template"),
        )

    def estimates(self) -> Iterator[llamapy.Estimate]:
        assert self.model
        options = self.model_options() | self.options_of(llamapy.ContextOptions)
        return llamapy.estimate_all(self.model, self.quant, revision=self.revision, **options)

    def open_draft(self) -> llamapy.Model | None:
        if not self.draft_model:
            return None
        # On another replica's GPUs, a draft would have to take turns with that replica.
        beside = {
            name: value for name, value in self.model_options().items() if name in ("replicas", "devices")
        }
        options = beside if beside.get("replicas", 1) > 1 else {}
        return llamapy.Model.from_pretrained(self.draft_model, mmproj=False, progress=False, **options)

    def open_adapters(self, model: llamapy.Model) -> dict[llamapy.Adapter, float]:
        return {model.adapter(source): scale for source, scale in (self.adapters or {}).items()}

    def planned_context(self, draft: llamapy.Model | None) -> dict[str, Any]:
        """Return the options of the context that the model must leave room for."""
        size = {"n_ctx": self.options["fit_ctx"]} if "fit_ctx" in self.options else {}
        return self._context_options(draft) | size

    def open_context(self, model: llamapy.Model, draft: llamapy.Model | None) -> llamapy.Context:
        return model.context(**self._context_options(draft), adapters=self.open_adapters(model))

    def _context_options(self, draft: llamapy.Model | None) -> dict[str, Any]:
        return self.options_of(llamapy.ContextOptions) | ({"draft": draft} if draft else {})


def _scaled(value: str) -> tuple[str, float]:
    path, _, scale = value.rpartition(":")
    try:
        return path, float(scale)
    except ValueError:
        raise ValueError(f"--lora-scaled takes FILE:SCALE, not {value!r}") from None
