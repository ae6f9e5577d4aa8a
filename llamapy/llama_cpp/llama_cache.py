"""Caches of states, keyed by their tokens.

A context reuses prefixes by itself, so the two that are built in only tell it how many bytes to keep, and
where. They hold the states that a program puts there. Any other cache gets a state after each completion.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._util.atomic import atomic
from .._util.prefixes import common_prefix
from ._state import LlamaState

__all__ = ["BaseLlamaCache", "LlamaCache", "LlamaDiskCache", "LlamaRAMCache"]

Key = tuple[int, ...]
_CAPACITY = 2**31


class BaseLlamaCache(ABC):
    def __init__(self, capacity_bytes: int = _CAPACITY) -> None:
        self.capacity_bytes = capacity_bytes

    @property
    @abstractmethod
    def cache_size(self) -> int:
        """The bytes of the states that it holds."""

    @abstractmethod
    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        """Return the state whose key has the longest start in common with this. Raises `KeyError`."""

    @abstractmethod
    def __contains__(self, key: Sequence[int]) -> bool: ...

    @abstractmethod
    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None: ...


class _PrefixCache(BaseLlamaCache):
    """Drops the least recently used states first."""

    @property
    @abstractmethod
    def states(self) -> MutableMapping[Key, LlamaState]:
        """The states, oldest first."""

    @abstractmethod
    def _renew(self, key: Key) -> None: ...

    def _find_longest_prefix_key(self, key: Iterable[int]) -> Key | None:
        tokens = list(key)
        best = max(self.states, key=lambda each: common_prefix(list(each), tokens), default=())
        return best if common_prefix(list(best), tokens) else None

    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        if (found := self._find_longest_prefix_key(key)) is None:
            raise KeyError("no state starts with these tokens")
        self._renew(found)
        return self.states[found]

    def __contains__(self, key: Sequence[int]) -> bool:
        return self._find_longest_prefix_key(key) is not None

    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None:
        tokens = tuple(map(int, key))
        self.states[tokens] = value
        self._renew(tokens)
        while self.states and self.cache_size > self.capacity_bytes:
            del self.states[next(iter(self.states))]


class LlamaRAMCache(_PrefixCache):
    def __init__(self, capacity_bytes: int = _CAPACITY) -> None:
        super().__init__(capacity_bytes)
        self.cache_state: OrderedDict[Key, LlamaState] = OrderedDict()

    @property
    def states(self) -> MutableMapping[Key, LlamaState]:
        return self.cache_state

    @property
    def cache_size(self) -> int:
        return sum(state.llama_state_size for state in self.cache_state.values())

    def _renew(self, key: Key) -> None:
        self.cache_state.move_to_end(key)


class _StateFiles(MutableMapping[Key, LlamaState]):
    """A file of arrays for each state. Unlike a pickle, it runs no code when it is read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def file_of(self, key: Key) -> Path:
        return self._folder / f"{hashlib.sha256(np.array(key, np.int32).tobytes()).hexdigest()}.npz"

    def files(self) -> list[Path]:
        return sorted(self._folder.glob("*.npz"), key=lambda file: file.stat().st_mtime_ns)

    def __len__(self) -> int:
        return len(self.files())

    def __iter__(self) -> Iterator[Key]:
        for file in self.files():
            with np.load(file) as arrays:
                key = tuple(arrays["key"].tolist())
            yield key

    def __getitem__(self, key: Key) -> LlamaState:
        if not self.file_of(key).exists():
            raise KeyError(key)
        with np.load(self.file_of(key)) as arrays:
            data, (n_tokens, seed) = arrays["data"].tobytes(), arrays["numbers"].tolist()
            return LlamaState(arrays["input_ids"], arrays["scores"], n_tokens, data, len(data), seed)

    def __setitem__(self, key: Key, state: LlamaState) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        data, numbers = np.frombuffer(state.llama_state, np.uint8), [state.n_tokens, state.seed]
        with atomic(self.file_of(key)) as scratch, scratch.open("wb") as file:
            np.savez(
                file, key=key, input_ids=state.input_ids, scores=state.scores, data=data, numbers=numbers
            )

    def __delitem__(self, key: Key) -> None:
        self.file_of(key).unlink(missing_ok=True)


class LlamaDiskCache(_PrefixCache):
    def __init__(self, cache_dir: str = ".cache/llama_cache", capacity_bytes: int = _CAPACITY) -> None:
        super().__init__(capacity_bytes)
        self.cache_dir, self.cache = cache_dir, _StateFiles(Path(cache_dir).expanduser() / "states")

    @property
    def states(self) -> MutableMapping[Key, LlamaState]:
        return self.cache

    @property
    def cache_size(self) -> int:
        return sum(file.stat().st_size for file in self.cache.files())

    def _renew(self, key: Key) -> None:
        self.cache.file_of(key).touch()


LlamaCache = LlamaRAMCache


def context_options_of(cache: BaseLlamaCache | None) -> dict[str, Any]:
    """Return the options with which a context does a built-in cache's job, or none for any other."""
    if type(cache) is LlamaDiskCache:
        return {"cache_dir": cache.cache_dir, "cache_disk": int(cache.capacity_bytes)}
    return {"cache_ram": int(cache.capacity_bytes)} if type(cache) is LlamaRAMCache else {}
