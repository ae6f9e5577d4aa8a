"""llamapy's errors, as the kinds that programs for llama-cpp-python catch."""

from collections.abc import Iterator
from contextlib import contextmanager

import llamapy


@contextmanager
def as_the_peers_errors() -> Iterator[None]:
    """Raise the kinds of error that llama-cpp-python does.

    Programs catch `ValueError` for what is wrong with a file or a request. The rest are `RuntimeError`.
    """
    try:
        yield
    except (
        llamapy.LoadError,
        llamapy.DeviceError,
        llamapy.ContextFullError,
        llamapy.TemplateError,
        llamapy.GrammarError,
        FileNotFoundError,
    ) as error:
        raise ValueError(str(error)) from error
    except llamapy.Error as error:
        raise RuntimeError(str(error)) from error
