"""The `progress` argument: a function to call, or True for a bar on stderr."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._safe.threads.background import ProgressCallback

ProgressOption = ProgressCallback | bool | None

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def bar_class(is_wanted: bool = True) -> Any:
    """Return a kind of tqdm that shows at a terminal and in a notebook, and never in a log file."""
    from tqdm import tqdm

    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    is_notebook = is_wanted and hasattr(shell, "kernel")
    base: Any = tqdm
    if is_notebook and importlib.util.find_spec("ipywidgets"):
        from tqdm.notebook import tqdm as base

    class Bar(base):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            keywords["disable"] = False if is_notebook else None if is_wanted else True
            super().__init__(*arguments, **keywords)

    return Bar


@contextmanager
def reporting(progress: ProgressOption, title: str, delay: float = 0) -> Iterator[ProgressCallback | None]:
    """Yield a function that reports progress. A bar appears after `delay` seconds."""
    if progress is True:
        with bar_class()(total=1000, desc=title, bar_format=_BAR, delay=delay, leave=False) as bar:
            yield lambda fraction: bar.update(round(1000 * fraction) - bar.n) or None
    elif progress is None or progress is False:
        yield None
    elif callable(progress):
        yield progress
    else:
        raise TypeError(f"progress must be a function, True or False, not {type(progress).__name__}")
