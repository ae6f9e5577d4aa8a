"""Says how to install what a front end needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Name the missing extra if a front end's imports fail. Raises `ModuleNotFoundError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        # Not "llamapy[extra]", which on the public index is another project.
        raise ModuleNotFoundError(
            f"this needs llamapy's {extra} extra, since {error.name} is not installed. "
            f'In a clone of llamapy, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
