"""Run GGUF models on llama.cpp: many contexts over one copy of the weights, on any devices."""

import logging as _logging

from ._util import checkout as _checkout

__path__ = _checkout.with_built_files(__path__)

from ._api.adapter import Adapter
from ._api.context import Context
from ._api.decisions import Answer, Decision
from ._api.devices import connect, serve
from ._api.embedder import Embedder, EmbedderOptions
from ._api.estimates import Estimate, estimate, estimate_all
from ._api.inspection import FileInfo, TensorInfo, inspect
from ._api.model import Model, ModelOptions
from ._api.model_tools import convert, quantize
from ._api.opening import ContextOptions
from ._api.requests import GenerateOptions, Request
from ._api.sequence import Sequence
from ._api.store import StoredModel, pull, pull_adapter, stored_models
from ._api.streams import AsyncStream, Stream
from ._api.vocab import Vocab
from ._loading.devices import devices
from ._loading.placement_report import Placement
from ._loop.results import CacheUsage, Chunk, Completion, FinishReason, Logprob, Score, Timings, Usage
from ._prompt.decisions.questions import Question
from ._prompt.formats.reply_format import ReplyFormat
from ._prompt.messages import Message
from ._prompt.prepare import Prompt
from ._prompt.tools import Tool
from ._reply.calls import ToolCall, ToolCallDelta
from ._safe.context import Memory
from ._safe.devices import Device, Engine, engine
from ._util.errors import (
    ClosedError,
    ContextFullError,
    DeviceError,
    Error,
    GrammarError,
    LoadError,
    QueueFullError,
    StateError,
    TemplateError,
)

__version__ = "0.4.0"

__all__ = [
    "Adapter",
    "Answer",
    "AsyncStream",
    "CacheUsage",
    "Chunk",
    "ClosedError",
    "Completion",
    "Context",
    "ContextFullError",
    "ContextOptions",
    "Decision",
    "Device",
    "DeviceError",
    "Embedder",
    "EmbedderOptions",
    "Engine",
    "Error",
    "Estimate",
    "FileInfo",
    "FinishReason",
    "GenerateOptions",
    "GrammarError",
    "LoadError",
    "Logprob",
    "Memory",
    "Message",
    "Model",
    "ModelOptions",
    "Placement",
    "Prompt",
    "Question",
    "QueueFullError",
    "ReplyFormat",
    "Request",
    "Score",
    "Sequence",
    "StateError",
    "StoredModel",
    "Stream",
    "TemplateError",
    "TensorInfo",
    "Timings",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "Vocab",
    "connect",
    "convert",
    "devices",
    "engine",
    "estimate",
    "estimate_all",
    "inspect",
    "pull",
    "pull_adapter",
    "quantize",
    "serve",
    "stored_models",
]

_logging.getLogger(__name__).addHandler(_logging.NullHandler())
