"""Run GGUF models on llama.cpp: many contexts over one copy of the weights, on any devices."""

import logging as _logging

from . import _checkout

__path__ = _checkout.with_built_files(__path__)

from ._api.adapter import Adapter
from ._api.context import Context, ContextOptions
from ._api.devices import connect, devices, serve
from ._api.embedder import Embedder, EmbedderOptions
from ._api.model import Model, ModelOptions, estimate
from ._api.model_tools import convert, quantize
from ._api.placement import Placement
from ._api.requests import GenerateOptions
from ._api.sequence import Sequence
from ._api.streams import AsyncStream, Stream
from ._api.vocab import Vocab
from ._errors import (
    ClosedError,
    ContextFullError,
    DeviceError,
    Error,
    GrammarError,
    LoadError,
    StateError,
    TemplateError,
)
from ._loop.results import Chunk, Completion, Logprob, Score, Timings, Usage
from ._safe.context import Memory
from ._safe.devices import Device, Engine, engine
from ._text.tools import ToolCall

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "AsyncStream",
    "Chunk",
    "ClosedError",
    "Completion",
    "Context",
    "ContextFullError",
    "ContextOptions",
    "Device",
    "DeviceError",
    "Embedder",
    "EmbedderOptions",
    "Engine",
    "Error",
    "GenerateOptions",
    "GrammarError",
    "LoadError",
    "Logprob",
    "Memory",
    "Model",
    "ModelOptions",
    "Placement",
    "Score",
    "Sequence",
    "StateError",
    "Stream",
    "TemplateError",
    "Timings",
    "ToolCall",
    "Usage",
    "Vocab",
    "connect",
    "convert",
    "devices",
    "engine",
    "estimate",
    "quantize",
    "serve",
]

_logging.getLogger(__name__).addHandler(_logging.NullHandler())
