"""Adapts a sequence's exported state to a cache of another layout.

The engine refuses a state from a cache with another number of streams, though the cells are the same. So this
reads as much of its format as it takes to find them. The engine checks the result, as it does any state.

A state has a section for each of the model's caches: one for full attention, then any for sliding windows,
and then any recurrent state. An attention section has the number of streams, and for each its number of
cells. The one that has cells goes on with a record for each, and then each layer's keys and values.
"""

from __future__ import annotations

import itertools
import math
import sys
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .model import ModelHandle

_MAGIC = (0xAF143CD8).to_bytes(4, sys.byteorder)  # it and a sequence id come first
_RECORD_SIZES = (12, 20, 24)  # a position, a count of 1, any further positions and token, and a sequence id
_HEADER_SIZES = (8, 16)  # whether values are transposed, the number of layers, and any more

Bytes = NDArray[np.uint8]


class StateFormat(NamedTuple):
    """What a model's states hold."""

    has_attention: bool
    window: int
    has_values: bool  # latent attention stores only keys
    type_k: int

    @classmethod
    def of(cls, model: ModelHandle, type_k: int) -> StateFormat:
        is_latent = f"{model.architecture}.attention.key_length_mla" in model.metadata
        return cls(not model.is_recurrent, model.n_swa, not is_latent, type_k)

    def windows(self, is_checkpoint: bool) -> list[int]:
        """List the window of each attention section, or 0 for full attention."""
        full = [] if is_checkpoint or not self.has_attention else [0]
        return full + [self.window] * bool(self.window)


class _Reader:
    """Reads a state as if its records and headers had these sizes, or raises `ValueError`."""

    def __init__(self, data: Bytes, at: int, form: StateFormat, record_size: int, header_size: int) -> None:
        self._data, self._at, self._form = data, at, form
        self._record_size, self._header_size = record_size, header_size

    def section(self, n_streams: int, window: int) -> list[Bytes]:
        """Read an attention section, and return the parts of its stream that has cells."""
        _expect(self._numbers(1) == [n_streams])
        parts = [_packed(0)]
        for _ in range(n_streams):
            if n_cells := self._numbers(1)[0]:
                parts = self._cells(n_cells, window)
        return parts

    def rest(self) -> Bytes:
        return self._data[self._at :]

    def _cells(self, n_cells: int, window: int) -> list[Bytes]:
        records = self._take(n_cells, self._record_size)
        positions, counts = records[:, :8].copy().view(np.int32).T
        is_kept = positions > positions.max() - (window or np.inf)
        kept = slice(None) if is_kept.all() else is_kept
        header = self._numbers(self._header_size // 4)
        is_transposed, n_layers = header[:2]
        _expect((counts == 1).all() and is_transposed <= 1)
        parts = [_packed(int(is_kept.sum())), records[kept], _packed(*header)]
        for index in range(n_layers * (1 + self._form.has_values)):
            # A row's size has 64 bits. Transposed, its halves are an element's size and their number.
            kind, size, width = layer = self._numbers(3)
            _expect(size > 0 and (index >= n_layers or (kind, width) == (self._form.type_k, 0)))
            rows = self._take(width or 1, n_cells, size)
            parts += [_packed(*layer), rows[:, kept]]
        return parts

    def _numbers(self, count: int) -> list[int]:
        return list(map(int, self._take(4 * count).copy().view(np.uint32)))

    def _take(self, *shape: int) -> Bytes:
        start, self._at = self._at, self._at + math.prod(shape)
        return self._data[start : self._at].reshape(shape)


def adapted(
    state: Bytes, form: StateFormat, is_checkpoint: bool, n_streams: int, trims_windows: bool
) -> Bytes:
    """Return the state for a cache of `n_streams`. One that cannot be read is left for the engine to refuse.

    With `trims_windows`, the cells that have left a sliding window are dropped. Older engines export those,
    and then may have no room for them.
    """
    start, windows = 8 * (state[:4].tobytes() == _MAGIC), form.windows(is_checkpoint)
    found = int.from_bytes(state[start : start + 4].tobytes(), sys.byteorder)
    if not windows or (found == n_streams and not trims_windows):
        return state
    empty_streams = _packed(n_streams, *[0] * (n_streams - 1))
    for sizes in itertools.product(_RECORD_SIZES, _HEADER_SIZES):  # they differ by engine and by model
        reader = _Reader(state, start, form, *sizes)
        with suppress(ValueError):
            sections = [
                part for window in windows for part in (empty_streams, *reader.section(found, window))
            ]
            return np.concatenate([state[:start], *sections, reader.rest()], axis=None)
    return state


def _expect(condition: object) -> None:
    if not condition:
        raise ValueError


def _packed(*numbers: int) -> Bytes:
    return np.array(numbers, np.uint32).view(np.uint8)
