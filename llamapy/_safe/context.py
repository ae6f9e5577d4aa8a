"""A native context: its cache, its outputs and its adapters. One thread at a time may use it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import native
from .._util.errors import DeviceError, Error, as_lack_of_memory
from .._util.options import integer
from .._util.wording import worded
from . import log, log_facts, process
from .adapter import AdapterHandle
from .handle import Handle, borrow, required
from .model import CPU, ModelHandle
from .state_layout import StateFormat, adapted

if TYPE_CHECKING:
    from .._util.library import Line, Pointer

_MAX_BUFFER_TYPES = 64
_REPACKING = ("CPU_REPACK", "CPU_KLEIDIAI", "AMX")  # types of buffer


@dataclass(frozen=True)
class Memory:
    """Bytes on one device: the model's weights, and a context's cache and working buffers."""

    weights: int = 0
    cache: int = 0
    compute: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute


class Window(NamedTuple):
    seq: int
    length: int
    state: bytes | bytearray
    one_cell: bytes | bytearray = b""


EachState = dict[int, tuple[int, bytearray]]  # by sequence, its length and its state
WholeState = bytearray | EachState


def with_more(memory: Mapping[str, Memory], device: str, more: Memory) -> dict[str, Memory]:
    old = memory.get(device, Memory())
    new = Memory(old.weights + more.weights, old.cache + more.cache, old.compute + more.compute)
    return dict(sorted({**memory, device: new}.items()))


def summed(parts: Iterable[Mapping[str, Memory]]) -> dict[str, Memory]:
    total: dict[str, Memory] = {}
    for part in parts:
        for device, more in part.items():
            total = with_more(total, device, more)
    return total


def held_on(device: str) -> int:
    """Return the bytes that this process's open contexts and their models hold on a device."""
    contexts = [each for each in process.open_items() if isinstance(each, ContextHandle) and each.weights]
    held = [(each.weights, each.memory.get(device, Memory())) for each in contexts if not each.closed]
    return sum({key: each.weights for key, each in held}.values()) + sum(
        each.cache + each.compute for _, each in held
    )


class ContextHandle(Handle[native.llama_context]):
    """Owns a native context. Raises `DeviceError` for lack of memory, and `Error` for any other refusal."""

    what = "context"
    weights: object = None  # the identity of its model, once it has memory

    def __init__(self, model: ModelHandle, params: native.llama_context_params) -> None:
        process.claim_compute()
        self._adapters: list[object] = []
        model = model.share()  # the caller's may be closed at any moment
        try:
            self._create(model, params)
        except BaseException:
            self.close()
            raise
        finally:
            model.close()

    def _create(self, model: ModelHandle, params: native.llama_context_params) -> None:
        has_cpu_layers = CPU in model.layer_devices or not params.offload_kqv
        self.attends_in_shim = has_cpu_layers and params.flash_attn_type == native.LLAMA_FLASH_ATTN_TYPE_AUTO
        self.hides_nan = any(gpu.hides_nan for gpu in model.layout.gpus)
        # A worker forgets its last graph when any context frees a buffer there, and then aborts on a repeat.
        has_workers = any(gpu.endpoint for gpu in model.layout.gpus)
        if self.attends_in_shim or self.hides_nan or has_workers:
            native.llamapy_intercept_graphs(params)
        with log.explained(Error, "cannot create the context") as lines, process.setting_up(model.turn):
            super().__init__(
                required(native.llama_init_from_model(model.pointer, params)),
                native.llama_free,
                keep=[model.pointer, params, self._adapters],
                turn=model.turn,
            )

        asked = params.flash_attn_type
        refused = log_facts.FLASH_ATTENTION_OFF.read(lines)
        if refused and asked == native.LLAMA_FLASH_ATTN_TYPE_ENABLED:
            raise Error(worded("`flash_attn=True` cannot be honoured: {}", refused[0][0]))
        self.flash_attn = asked != native.LLAMA_FLASH_ATTN_TYPE_DISABLED and not refused

        # The engine rounds the cache up, but the limit stays what was asked for.
        self.n_ctx = min(params.n_ctx, native.llama_n_ctx(self.pointer))
        self.n_batch = native.llama_n_batch(self.pointer)
        self.n_ubatch = native.llama_n_ubatch(self.pointer)
        self.n_seq_max = native.llama_n_seq_max(self.pointer)
        self.max_outputs = native.llamapy_output_limit(params) or self.n_batch
        self.n_threads = params.n_threads
        self.n_vocab = native.llama_vocab_n_tokens(native.llama_model_get_vocab(model.pointer))
        self.n_embd_out = model.n_embd_out
        # A table of learned positions ends, and reading past it aborts.
        positions = model.file.tensors.get("position_embd.weight")
        self.kv_unified = params.kv_unified
        room = self.n_ctx if self.kv_unified else self.n_ctx // self.n_seq_max
        self.max_length = min(room, positions.shape[0]) if positions else room
        self.on_gpu = bool(model.layout.gpus)
        self.computes_on_cpu = CPU in model.layer_devices or bool(model.layout.overrides)
        # Whether each sequence's attention reads only its own cells of a shared cache, on the GPUs.
        has_gpu_attention = params.offload_kqv and any(device != CPU for device in model.layer_devices[:-1])
        gathers = params.kv_unified and bool(log_facts.GATHERS_CELLS.read(lines))
        self.gathers_on_gpu = has_gpu_attention and gathers
        skips_others = self.flash_attn and (gathers or not has_gpu_attention)
        self.reads_others = params.kv_unified and not model.is_recurrent and not skips_others
        is_mtp = params.ctx_type == native.LLAMA_CONTEXT_TYPE_MTP  # such layers are all attention
        self.can_truncate = is_mtp or not (model.is_recurrent or model.is_hybrid)
        self.n_rs_seq = native.llama_n_rs_seq(self.pointer)  # 0 for an architecture that cannot step back
        self._stepped_back: set[int] = set()
        self.window = model.n_swa if self.can_truncate else 0
        self.has_short_windows = not params.swa_full
        self.copies_window = bool(self.window) and (self.has_short_windows or not self.kv_unified)
        # Even a cache that keeps all of its windows' cells exports only the latest window.
        self.needs_checkpoints = bool(self.window) or not self.can_truncate
        saves_stale_cells = native.llamapy_saves_stale_cells() and self.kv_unified
        has_spare_seq = self.n_seq_max < native.llama_max_parallel_sequences()
        self._isolates_windows = saves_stale_cells and bool(self.window) and has_spare_seq
        self._format = StateFormat.of(model, params.type_k)
        self._trims_windows = native.llamapy_saves_stale_cells() and self.has_short_windows
        self._cache = native.llama_get_memory(self.pointer)
        self.has_cache = bool(self._cache)
        self.repacked = 0  # bytes of weights that the CPU has copied into a layout of its own
        self.memory = self._measure(model, lines)
        self.weights = None if model.is_dry else model.identity

    def _measure(self, model: ModelHandle, lines: list[Line]) -> dict[str, Memory]:
        rows = (native.llamapy_memory * _MAX_BUFFER_TYPES)()
        found: dict[str, Memory] = {}
        logged = {match[1]: float(match[2]) * 2**20 for match in log_facts.COMPUTE_BUFFER.read(lines)}
        with self.turn:
            count = native.llamapy_measure(self.pointer, rows, len(rows))
        for row in rows[:count]:
            name = (native.ggml_backend_buft_name(row.buffer_type) or b"").decode()
            if name.startswith(_REPACKING):
                self.repacked += row.weights
            # A dry run counts a buffer once for each backend that shares it, as BLAS shares the CPU's.
            copies = max(1, round(row.compute / logged[name])) if logged.get(name) else 1
            for device, share in model.shares_of(name).items():  # each device has working buffers in full
                more = Memory(round(share * row.weights), round(share * row.cache), row.compute // copies)
                found = with_more(found, device, more)
        return found

    def close(self) -> None:
        super().close()
        self._adapters = []  # the old list keeps them for as long as the native context lives

    @property
    def _memory(self) -> Pointer[native.llama_memory_i]:
        return borrow(self._cache, self.pointer)

    def check_seq(self, seq: int) -> int:
        """Check a sequence id, since the engine aborts on one out of range."""
        return seq if 0 <= seq < self.n_seq_max else integer("a sequence id", seq, 0, self.n_seq_max - 1)

    def set_threads(self, count: int) -> None:
        if count != self.n_threads:
            native.llama_set_n_threads(self.pointer, count, count)
            self.n_threads = count

    def set_adapters(self, scales: Mapping[AdapterHandle, float]) -> None:
        held = [adapter.pointer for adapter in scales]
        pointers = (ctypes.POINTER(native.llama_adapter_lora) * len(held))(*held)
        values = (ctypes.c_float * len(held))(*scales.values())
        with log.explained(Error, "cannot set the adapters"), self.turn:
            if native.llama_set_adapters_lora(self.pointer, pointers, len(held), values):
                raise Error
        self._adapters[:] = held

    def pooled(self, seq: int, size: int) -> NDArray[np.float32]:
        """Return a copy of a sequence's embedding, from the last batch."""
        out, held = np.empty(size, np.float32), self.pointer
        with self.turn:
            row = native.llama_get_embeddings_seq(held, self.check_seq(seq))
        if not row:
            raise Error("llama.cpp produced no output for this input")
        ctypes.memmove(out.ctypes.data, row, out.nbytes)
        return out

    def token_embeddings(self, start: int, count: int, size: int) -> NDArray[np.float32]:
        """Copy the embeddings of these tokens of the last batch, in a context that does not pool."""
        out, held = np.empty((count, size), np.float32), self.pointer
        with self.turn:
            for index, target in enumerate(out, start):
                row = native.llama_get_embeddings_ith(held, index)
                if not row:
                    raise Error("llama.cpp produced no output for this input")
                ctypes.memmove(target.ctypes.data, row, target.nbytes)
        return out

    def wipe(self) -> None:
        """Empty the cache, and set its memory to zero. Attention reads free cells, so a NaN there spreads."""
        if self.has_cache:
            with self.turn:
                native.llama_memory_clear(self._memory, True)

    def scrub(self) -> bool:
        """Wipe the cache and put its sequences back. False if they could not be, and it is empty instead."""
        with suppress(DeviceError):
            state = self.export_all()
            self.wipe()
            if self.import_all(state):
                return True
        self.wipe()
        return False

    def clear(self, seqs: Iterable[int]) -> None:
        for seq in seqs if self.has_cache else ():
            native.llama_memory_seq_rm(self._memory, self.check_seq(seq), -1, -1)

    def trim(self, seq: int, length: int) -> bool:
        """Keep the first `length` tokens, and say whether the memory could."""
        if self.n_rs_seq and length < self.length(seq):
            self._stepped_back.add(seq)
        return native.llama_memory_seq_rm(self._memory, self.check_seq(seq), length, -1)

    def copy(self, source: int, target: int) -> bool:
        """Let the empty sequence `target` share all of `source`'s cells, or leave it empty and say so."""
        if not self.kv_unified:  # the engine would put the copy off until the next batch, after other edits
            return self.import_state(target, self.export_state(source) or b"", self.length(source))
        if not self._settle(source):
            return False
        native.llama_memory_seq_cp(self._memory, self.check_seq(source), self.check_seq(target), -1, -1)
        if not self.has_short_windows:
            return True
        # The engine never reuses a shared cell, so shared windows would soon fill their small cache.
        length = self.length(source)
        if not length:  # the whole window is gone. The other layers' cells still serve a checkpoint.
            return True
        return self.import_state(target, self.export_state(source, True) or b"", length, is_checkpoint=True)

    def _settle(self, seq: int) -> bool:
        """Carry out a sequence's pending step back.

        The engine only notes a step back, for the sequence's next batch, so a copy would miss it.
        """
        if seq not in self._stepped_back:
            return True
        self._stepped_back.remove(seq)
        return self._set_state(seq, self.export_state(seq, True) or b"", is_checkpoint=True)

    def length(self, seq: int) -> int:
        """Return the position after the sequence's last."""
        return native.llama_memory_seq_pos_max(self._memory, self.check_seq(seq)) + 1

    def window_start(self, seq: int) -> float:
        """Return the oldest position whose cells a sliding window has not given to other tokens."""
        oldest = native.llama_memory_seq_pos_min(self._memory, self.check_seq(seq))
        return oldest if oldest >= 0 else math.inf

    def export_state(
        self, seq: int, is_checkpoint: bool = False, limit: float = math.inf
    ) -> bytearray | None:
        """Copy a sequence's state, unless that takes over `limit` bytes. Raises `DeviceError`.

        A checkpoint has only recurrent state and sliding windows.
        """
        flags = native.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if is_checkpoint else 0
        isolated = self._window_alone(seq) if is_checkpoint and self._isolates_windows else nullcontext()
        with self._copying("cannot copy the cache"), isolated:
            size = native.llama_state_seq_get_size_ext(self.pointer, self.check_seq(seq), flags)
            if size > limit:
                return None
            state = bytearray(size)
            buffer = (ctypes.c_uint8 * size).from_buffer(state)
            if native.llama_state_seq_get_data_ext(self.pointer, buffer, size, seq, flags) != size:
                raise Error
        return state

    def export_all(self) -> WholeState:
        """Copy every sequence's state, and the cells that they share only once. Raises `DeviceError`."""
        if not self.kv_unified:  # they share none, and b9222 would restore only the last one's values
            return self.export_each()
        with self._copying("cannot copy the cache"):
            state = bytearray(native.llama_state_get_size(self.pointer))
            buffer = (ctypes.c_uint8 * len(state)).from_buffer(state)
            if native.llama_state_get_data(self.pointer, buffer, len(state)) != len(state):
                raise Error
        return state

    def export_each(self) -> EachState:
        """Copy each sequence's state by itself, for a cache of any layout. Raises `DeviceError`."""
        lengths = {seq: self.length(seq) for seq in range(self.n_seq_max) if self.length(seq)}
        return {seq: (length, self.export_state(seq) or bytearray()) for seq, length in lengths.items()}

    def import_all(self, state: WholeState, order: Sequence[int] | None = None) -> bool:
        """Fill an empty context, which may be of another size than the state's. False if the engine refuses.

        `order` lists the sequences to take from `export_each`, by their new ids. Raises `DeviceError`.
        """
        if isinstance(state, dict):
            ids = (
                {seq: seq for seq in state} if order is None else {old: new for new, old in enumerate(order)}
            )
            taken = [(ids[seq], each, length) for seq, (length, each) in state.items() if seq in ids]
            return all(self.import_state(*each) for each in taken)
        buffer = (ctypes.c_uint8 * len(state)).from_buffer(state)
        return self._imports(
            lambda: native.llama_state_set_data(self.pointer, buffer, len(state)), len(state)
        )

    @contextmanager
    def _copying(self, what: str) -> Iterator[None]:
        with as_lack_of_memory(what), log.explained(Error, what), self.turn:
            yield

    def _imports(self, read: Callable[[], int], size: int) -> bool:
        """Call the engine to read a state, and return whether it read all. Raises `DeviceError`."""
        try:
            with log.explained(Error, "cannot fill the cache"), self.turn:
                if not 0 < read() == size:
                    raise Error
        except DeviceError:
            raise
        except Error:
            return False
        return True

    def take_windows(self) -> list[Window]:
        """Export each sequence's sliding window, for `separate_windows`. This ruins the cache."""
        lengths = {seq: self.length(seq) for seq in range(self.n_seq_max) if self.length(seq)}
        windows = [
            Window(seq, length, self.export_state(seq, True) or b"") for seq, length in lengths.items()
        ]
        for seq in list(lengths)[:1]:
            self.trim(seq, int(self.window_start(seq)) + 1)
            one_cell = self.export_state(seq, True) or b""
            windows = [window._replace(one_cell=one_cell) for window in windows]
        return windows

    def separate_windows(self, windows: list[Window]) -> bool:
        """Give each sequence a window of its own, after `import_all` from a context where they were shared.

        The engine never reuses a shared cell, and has no call that empties only the windows. Importing a
        window of one cell does that, and so makes room for the real ones.
        """
        for window in windows:
            self._set_state(window.seq, window.one_cell, is_checkpoint=True)
        return all(
            self.import_state(each.seq, each.state, each.length, is_checkpoint=True) for each in windows
        )

    @contextmanager
    def _window_alone(self, seq: int) -> Iterator[None]:
        """Move the cells outside the window to a spare sequence for now, or b9222 would save them."""
        start = max(0, self.length(seq) - self.window)
        spare = self.n_seq_max  # a shared cache takes ids up to the engine's own limit
        native.llama_memory_seq_cp(self._memory, seq, spare, 0, start)
        native.llama_memory_seq_rm(self._memory, seq, 0, start)
        try:
            yield
        finally:
            native.llama_memory_seq_cp(self._memory, spare, seq, 0, start)
            native.llama_memory_seq_rm(self._memory, spare, -1, -1)

    def import_state(
        self, seq: int, state: bytes | bytearray | memoryview, length: int, is_checkpoint: bool = False
    ) -> bool:
        """Make `seq` hold `length` tokens' state, or leave it empty and say so.

        A checkpoint needs those tokens to be in `seq` already, and a whole state needs it to be empty.
        """
        is_whole = self._set_state(seq, state, is_checkpoint) and (
            not is_checkpoint or self.trim(seq, length)
        )
        if is_whole and self.length(seq) == length:
            return True
        self.clear([seq])
        return False

    def _set_state(self, seq: int, state: bytes | bytearray | memoryview, is_checkpoint: bool) -> bool:
        flags = native.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if is_checkpoint else 0
        n_streams, data = 1 if self.kv_unified else self.n_seq_max, np.frombuffer(state, np.uint8)
        with as_lack_of_memory("cannot fill the cache"):
            data = adapted(data, self._format, is_checkpoint, n_streams, self._trims_windows)
        start = data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        size, seq = len(data), self.check_seq(seq)
        return self._imports(
            lambda: native.llama_state_seq_set_data_ext(self.pointer, start, size, seq, flags), size
        )
