"""A helper that programs import from this private module of llama-cpp-python."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout


@contextmanager
def suppress_stdout_stderr(disable: bool = True) -> Iterator[None]:
    """Drop what Python prints meanwhile, unless `disable`. The engine itself prints nothing."""
    if disable:
        yield
    else:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
