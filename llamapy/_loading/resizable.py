"""A context whose size can change. The engine's cannot, so its state is moved into a new one."""

from __future__ import annotations

from contextlib import suppress

from .._safe.batch import BatchedContext
from .._safe.context import ContextHandle, WholeState, Window
from .._safe.context_params import (
    CELLS,
    NO_ROLE,
    CacheOptions,
    DraftRole,
    Params,
    for_generation,
    n_ctx_limit,
)
from .._safe.hooks import Hooks
from .._safe.model import CPU, ModelHandle
from .._util.errors import ContextFullError, DeviceError, as_lack_of_memory
from .._util.wording import worded
from . import measuring


class ResizableContext(BatchedContext):
    """Grows, sleeps and wakes. `handle` and `batch` are new after each move, and closed while it sleeps.

    The old cache is freed before the new one is made, with its state in host memory meanwhile. So a GPU needs
    room only for the larger of the two. That state is kept until a new cache has taken it, so a move that
    runs out of memory loses nothing. One thread at a time may move it.
    """

    def __init__(
        self,
        model: ModelHandle,
        options: CacheOptions,
        hooks: Hooks | None = None,
        size: int | None = None,
        role: DraftRole = NO_ROLE,
    ) -> None:
        self._model, self._options, self._hooks = model.share(), options, hooks
        self._role = role
        self._state: WholeState | None = None
        try:
            self._open(measuring.open_context(self._model, self._params(size)))
        except BaseException:
            self._model.close()
            raise
        self.n_ctx_limit = n_ctx_limit(model, options)
        can_grow = self.handle.n_ctx < self.n_ctx_limit
        self.length_limit = self.n_ctx_limit // self.n_streams if can_grow else self.handle.max_length
        self.is_intact = True  # whether the last move brought every sequence along
        self._least_size = self._waking_size = self.handle.n_ctx

    @property
    def n_streams(self) -> int:
        """The number of separate caches into which the cells are divided."""
        return 1 if self.handle.kv_unified else self.handle.n_seq_max

    @property
    def is_asleep(self) -> bool:
        return self.handle.closed

    def sleep(self, n_cells: int) -> None:
        """Move the sequences, which hold `n_cells`, to host memory, and free the cache and its buffers.

        Raises `DeviceError` if host memory has no room for them, and then stays awake.
        """
        self._state = self.handle.export_all()
        self.free(n_cells)

    def free(self, n_cells: int = 0) -> None:
        """Free the cache, and whatever is only there. It will wake at the least size that has these cells."""
        self._waking_size = min(self._doubled(self._least_size, n_cells), self.handle.n_ctx)
        super().close()
        self.handle.turn.wait_for_cleanups()

    def wake(self) -> None:
        """Come back from sleep. Raises `DeviceError`, and then sleeps on."""
        with as_lack_of_memory("cannot wake the context"):
            self._open(measuring.open_context(self._model, self._params(self._waking_size)))

    def grow(self, n_cells: int) -> None:
        """Make room for these cells, if the memory allows it.

        Raises `DeviceError` if the move fails. If not even the old size can be had again, it is then asleep.
        """
        with measuring.allocating(), as_lack_of_memory("cannot grow the context"):
            old = self.handle
            size = self._affordable_size(n_cells, self._doubled(old.n_ctx, n_cells))
            if size is None:
                return
            params = self._params(size)
            shortens_windows = not (old.has_short_windows or params.swa_full)
            self._state = old.export_all()
            try:
                try:
                    windows = old.take_windows() if shortens_windows and old.kv_unified and old.window else []
                finally:
                    self.free(old.n_ctx)
                with as_lack_of_memory("cannot grow the context"):
                    self._open(ContextHandle(self._model, params), windows)
            except DeviceError:  # there was less than the system said
                self.wake()
                return
            if shortens_windows:  # its windows would not fit back into a smaller cache
                self._least_size = size

    def reachable_length(self) -> int:
        """Return the most tokens of one sequence that the free memory allows. Any thread may call this."""
        with measuring.allocating():
            size = self.handle.n_ctx
            with suppress(DeviceError), as_lack_of_memory("cannot measure the context"):
                if size < self.n_ctx_limit:
                    size = self._affordable_size(size + 1, self.n_ctx_limit) or size
        return min(self.length_limit, size // self.n_streams)

    def too_long(self, n_tokens: int) -> ContextFullError:
        """Make the error for a prompt that the model could take, if there were the memory to grow."""
        handle, reachable = self.handle, self.reachable_length()
        limit = reachable if reachable < n_tokens else handle.max_length
        needed = (
            sum(each.cache for each in handle.memory.values()) * n_tokens * self.n_streams // handle.n_ctx
        )
        advice = worded('`type_k="q8_0"` and `type_v="q8_0"` halve that')
        if handle.on_gpu:
            advice = worded("{}, and `fit_ctx={}` has the model leave room for it", advice, n_tokens)
        message = (
            "the prompt has {} tokens, but the context holds {}, and there is no memory for it to grow "
            "further: its cache would take {:,.0f} MiB. {}."
        )
        wording = worded(message, n_tokens, limit, needed / 2**20, advice)
        return ContextFullError(wording, n_tokens=n_tokens, limit=limit)

    def close(self) -> None:
        super().close()
        self._model.close()
        self._state = None

    def _params(self, size: int | None) -> Params:
        params = for_generation(self._model, self._options, size, self._role)
        if self._hooks:
            self._hooks.install(params)
        return params

    def _doubled(self, size: int, n_cells: int) -> int:
        while size < n_cells:
            size *= 2
        return min(size, self.n_ctx_limit)

    def _affordable_size(self, least: int, wanted: int) -> int | None:
        """Return the size that is wanted, or else the largest from `least` on that fits."""
        handle, held = self.handle, measuring.own_bytes(self.handle)
        state_size = sum(memory.cache for memory in handle.memory.values())
        released = {} if self.is_asleep else held | {CPU: held.get(CPU, 0) - state_size}

        def at_most(size: int) -> dict[str, int]:  # no buffer grows faster than the size
            return {name: each * size // handle.n_ctx for name, each in held.items()}

        if measuring.fits_after(
            at_most(wanted), released, self._model.layout
        ):  # this saves asking the engine
            return wanted
        sizes = [*range(least + -least % CELLS, wanted, CELLS), wanted]
        return measuring.largest_size(self._model, sizes, self._params, released, at_most)

    def _open(self, handle: ContextHandle, windows: list[Window] | None = None) -> None:
        """Take a new context, and move any state into it. If that raises, the new context is freed."""
        opened = BatchedContext(handle)
        try:
            if self._role.feeds_mtp or self._role.is_mtp:
                opened.batch.keep_hidden(of_outputs_only=self._role.is_mtp)
            state = self._state
            is_intact = (
                state is not None and handle.import_all(state) and handle.separate_windows(windows or [])
            )
        except BaseException:
            opened.close()
            handle.turn.wait_for_cleanups()
            raise
        self.handle, self.batch, self.is_intact, self._state = handle, opened.batch, is_intact, None
