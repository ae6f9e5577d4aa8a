"""Cuts a text that is full of markers into parts, since the engine's search for them takes quadratic time."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

MARKERS_PER_PART = 512
_FIRST, _REST = "\ud800", "\ud801"  # no checked text holds a lone surrogate


def parts(text: str, markers: Iterable[str]) -> list[str]:
    """Cut a text at its markers. Each part after the first starts with the marker that ends the one before.

    The engine tokenizes what lies between markers separately, but some take the white space beside them.
    So a marker at a cut is in both parts, and has both its neighbours.
    """
    masked = text
    for marker in sorted(filter(None, markers), key=lambda each: -len(each.encode())):  # the engine's order
        masked = masked.replace(marker, _FIRST.ljust(len(marker), _REST))
    found = re.finditer(f"{_FIRST}{_REST}*", masked)
    cuts = [match.span() for match in itertools.islice(found, MARKERS_PER_PART, None, MARKERS_PER_PART)]
    starts = [0, *(start for start, _ in cuts)]
    ends = [*(end for _, end in cuts), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]
