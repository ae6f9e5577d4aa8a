"""The exceptions that llamapy raises, besides `ValueError`, `TypeError` and `OSError`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """The base of llamapy's exceptions. Raised itself when the engine fails for another reason."""


class ClosedError(Error):
    """The object was closed, before or during the call."""


class LoadError(Error):
    """A model, an adapter or the engine cannot be fetched, converted or loaded."""


class DeviceError(Error):
    """The devices cannot do what was asked, or lack the memory for it."""


class DeviceMemoryError(DeviceError):
    """The devices lack the memory, so freeing some could help."""


class NeedsConversionError(LoadError):
    """A model has only safetensors, so there is no GGUF header to read."""


class ContextFullError(Error):
    """The input can never fit the context.

    Where they are known, `n_tokens` is its length and `limit` the most.
    """

    def __init__(self, *args: object, n_tokens: int | None = None, limit: int | None = None) -> None:
        super().__init__(*args)
        self.n_tokens, self.limit = n_tokens, limit


class QueueFullError(Error):
    """Too many requests are waiting. The same request may be taken later."""


class NonFiniteError(Error):
    """The model computed NaN or infinity."""


class TemplateError(Error):
    """The chat template is missing, is broken, or cannot express these messages or tools."""


class GrammarError(Error):
    """A schema, regular expression or grammar cannot be enforced.

    If a reply was made and then refused, by a validator for one, `completion` is that `Completion`.
    """

    completion: Any = None


class StateError(Error):
    """A saved sequence is damaged, or belongs to another model."""


@contextmanager
def as_lack_of_memory(what: str) -> Iterator[None]:
    """Raise `DeviceError` for a failure of work that has succeeded before, with only more memory free.

    The engine reports some failed allocations as failed assertions, and Python as `MemoryError`.
    """
    try:
        yield
    except (ClosedError, DeviceError):
        raise
    except (Error, MemoryError) as error:
        raise DeviceMemoryError(f"{what}: {str(error) or 'out of memory'}") from None


for _public in Error, *Error.__subclasses__():
    _public.__module__ = __name__ if _public is NonFiniteError else "llamapy"  # the name that tracebacks show
