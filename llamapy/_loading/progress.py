"""The `progress` argument: a function to call, or True for a bar on stderr."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._safe.threads.background import ProgressCallback

ProgressOption = ProgressCallback | bool | None

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@contextmanager
def reporting(progress: ProgressOption, title: str, delay: float = 0) -> Iterator[ProgressCallback | None]:
    """Yield a function that reports progress.

    A bar appears after `delay` seconds, at a terminal or in a notebook, and never in a log file.
    """
    if progress is True:
        from tqdm.auto import tqdm

        with tqdm(total=1000, desc=title, bar_format=_BAR, delay=delay, leave=False, disable=None) as bar:
            yield lambda fraction: bar.update(round(1000 * fraction) - bar.n) or None
    elif progress is None or progress is False:
        yield None
    elif callable(progress):
        yield progress
    else:
        raise TypeError(f"progress must be a function, True or False, not {type(progress).__name__}")
