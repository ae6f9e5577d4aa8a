"""A context whose size and layout can change. The engine's cannot, so its state is moved into a new one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._safe.batch import BatchedContext
from .._safe.context import ContextHandle, WholeState, Window
from .._safe.context_params import (
    CELLS,
    NO_ROLE,
    CacheOptions,
    DraftRole,
    Params,
    for_generation,
    least_length,
    n_ctx_limit,
    prompt_step,
)
from .._safe.hooks import Hooks
from .._safe.model import CPU, ModelHandle
from .._util.errors import ContextFullError, DeviceError, as_lack_of_memory
from .._util.wording import worded
from . import measuring
from .step_cost import StepCost


class _Shape(NamedTuple):
    """What differs from one of its contexts to the next, apart from the size."""

    n_streams: int = 1  # above 1, it takes the place of `n_seq_max` and `kv_unified`
    may_draft: bool = True


class _RefusedState(Exception):
    """The engine would not take the sequences in another layout."""


class ResizableContext(BatchedContext):
    """Grows, changes layout, sleeps and wakes.

    `handle` and `batch` are new after each move, and closed while it sleeps. The old cache is freed before
    the new one is made, with its state in host memory meanwhile. So a GPU needs room only for the larger of
    the two. That state is kept until a new cache has taken it, so a move that runs out of memory loses
    nothing. One thread at a time may move it.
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
        self._role, self._shape = role, _Shape()
        self._state: WholeState | None = None
        try:
            self._open(measuring.open_context(self._model, self._params(self._shape, size)), self._shape)
        except BaseException:
            self._model.close()
            raise
        handle = self.handle
        self.n_seq_max, self.n_ctx_limit = handle.n_seq_max, n_ctx_limit(model, options)
        self._fixed_streams = self.n_streams
        can_grow = handle.n_ctx < self.n_ctx_limit
        self.length_limit = self.n_ctx_limit // self.n_streams if can_grow else handle.max_length
        self.step_cost = StepCost.of(model)
        self.least_length = least_length(model, self.length_limit)
        # The most streams that it may be divided into, as the load asks.
        self.most_streams = self.n_seq_max if options["kv_unified"] is None and handle.reads_others else 1
        self.is_intact = True  # whether the last move brought every sequence along
        self._least_size = self._waking_size = self._size_with_drafts = handle.n_ctx

    @property
    def n_streams(self) -> int:
        """The number of separate caches into which the cells are divided."""
        return 1 if self.handle.kv_unified else self.handle.n_seq_max

    @property
    def n_prompt_step(self) -> int:
        return prompt_step(self._model, self._options, self.handle.n_ubatch, self.handle.n_batch)

    @property
    def may_draft(self) -> bool:
        """False once the memory that drafts need has gone to a long request."""
        return self._shape.may_draft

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
        n_cells = max(n_cells, self.n_streams * self.least_length)
        self._waking_size = min(self._doubled(self._least_size, n_cells), self.handle.n_ctx)
        super().close()
        self.handle.turn.wait_for_cleanups()

    def wake(self) -> None:
        """Come back, with drafts if it is small again. Raises `DeviceError`, and then sleeps on."""
        if not self.may_draft and self._waking_size <= self._size_with_drafts:
            with suppress(DeviceError):
                self._wake_as(self._shape._replace(may_draft=True))
                return
        self._wake_as(self._shape)

    def _wake_as(self, shape: _Shape) -> None:
        with as_lack_of_memory("cannot wake the context"):
            self._open(measuring.open_context(self._model, self._params(shape, self._waking_size)), shape)

    def grow(self, n_cells: int, without_drafts: bool = False) -> bool:
        """Make room for these cells, and return whether the memory allowed it.

        Raises `DeviceError` if the move fails. If not even the old size can be had again, it is then asleep.
        """
        shape = self._shape._replace(may_draft=False) if without_drafts else self._shape
        return self._move(shape, n_cells, self._doubled(self.handle.n_ctx, n_cells))

    def rearrange(self, n_streams: int, n_cells: int, order: Sequence[int] | None) -> bool:
        """Move to a cache of these streams. It returns and raises as `grow` does.

        `order` lists the sequences to bring, by their new ids. With None, they stay in a shared cache.
        """
        n_cells = max(n_cells, self._least_size)
        wanted = n_cells if order is None else self._doubled(self._least_size, n_cells)
        return self._move(self._shape._replace(n_streams=n_streams), n_cells, wanted, order)

    def _move(self, shape: _Shape, least: int, wanted: int, order: Sequence[int] | None = None) -> bool:
        with measuring.allocating(), as_lack_of_memory("cannot grow the context"):
            if (size := self._affordable_size(shape, least, wanted)) is None:
                return False
            old, params = self.handle, self._params(shape, size)
            shortens_windows = not (old.has_short_windows or params.swa_full)
            self._state = old.export_all() if order is None else old.export_each()
            try:
                try:
                    shares_windows = order is None and old.kv_unified and old.window
                    windows = old.take_windows() if shortens_windows and shares_windows else []
                finally:
                    self.free(old.n_ctx)
                with as_lack_of_memory("cannot grow the context"):
                    self._open(ContextHandle(self._model, params), shape, windows, order)
            except (DeviceError, _RefusedState) as failure:  # there may be less memory than the system said
                if isinstance(failure, _RefusedState):
                    self.most_streams = 1
                self._wake_as(self._shape)
                return False
            if shape.may_draft:
                self._size_with_drafts = size
            if params.kv_unified and not params.swa_full and self._params(shape, self._least_size).swa_full:
                self._least_size = size  # its windows would not fit back into a smaller cache
            return True

    def reachable_length(self, drafts: Mapping[str, int]) -> int:
        """Return the most tokens of one sequence that the free memory allows. Any thread may call this.

        `drafts` are the bytes that a drafter would give up.
        """
        with measuring.allocating():
            size = self.handle.n_ctx
            with suppress(DeviceError), as_lack_of_memory("cannot measure the context"):
                if size < self.n_ctx_limit:
                    shape = _Shape(may_draft=self._role == NO_ROLE)
                    size = self._affordable_size(shape, size + 1, self.n_ctx_limit, drafts) or size
        return min(self.length_limit, size // self._fixed_streams)

    def too_long(self, n_tokens: int, drafts: Mapping[str, int]) -> ContextFullError:
        """Make the error for a prompt that the model could take, if there were the memory to grow."""
        handle, reachable = self.handle, self.reachable_length(drafts)
        limit = reachable if reachable < n_tokens else handle.max_length
        cache = sum(each.cache for each in handle.memory.values())
        needed = cache * n_tokens * self._fixed_streams // handle.n_ctx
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

    def _params(self, shape: _Shape, size: int | None) -> Params:
        options = self._options
        if shape.n_streams > 1:
            options = {**options, "kv_unified": False, "n_seq_max": shape.n_streams}
        params = for_generation(self._model, options, size, self._role if shape.may_draft else NO_ROLE)
        if self._hooks:
            self._hooks.install(params)
        return params

    def _doubled(self, size: int, n_cells: int) -> int:
        while size < n_cells:
            size *= 2
        return min(size, self.n_ctx_limit)

    def _affordable_size(
        self, shape: _Shape, least: int, wanted: int, also_freed: Mapping[str, int] | None = None
    ) -> int | None:
        """Return the size that is wanted, or else the largest from `least` on that fits."""
        handle, held = self.handle, measuring.own_bytes(self.handle)
        state_size = sum(memory.cache for memory in handle.memory.values())
        released = {} if self.is_asleep else held | {CPU: held.get(CPU, 0) - state_size}
        for name, size in (also_freed or {}).items():
            released[name] = released.get(name, 0) + size
        # No buffer grows faster than the size, or than the length of one stream.
        factor = -(-self._shape.n_streams // shape.n_streams)

        def at_most(size: int) -> dict[str, int]:
            return {
                name: each * max(size * factor, handle.n_ctx) // handle.n_ctx for name, each in held.items()
            }

        if measuring.fits_after(at_most(wanted), released, self._model.layout):
            return wanted  # without asking the engine
        sizes = [*range(least + -least % CELLS, wanted, CELLS), wanted]
        return measuring.largest_size(self._model, sizes, partial(self._params, shape), released, at_most)

    def _open(
        self,
        handle: ContextHandle,
        shape: _Shape,
        windows: list[Window] | None = None,
        order: Sequence[int] | None = None,
    ) -> None:
        """Take a new context, and move any state into it. If that raises, the new context is freed."""
        opened, state = BatchedContext(handle), self._state
        try:
            if shape.may_draft and (self._role.feeds_mtp or self._role.is_mtp):
                opened.batch.keep_hidden(of_outputs_only=self._role.is_mtp)
            is_intact = (
                state is not None
                and handle.import_all(state, order)
                and handle.separate_windows(windows or [])
            )
            if order is not None and not is_intact:
                raise _RefusedState
        except BaseException:
            opened.close()
            handle.turn.wait_for_cleanups()
            raise
        self.handle, self.batch, self.is_intact, self._state = handle, opened.batch, is_intact, None
        self._shape = shape
