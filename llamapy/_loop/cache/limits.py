"""Reads a context's sizes into the `Limits` by which its cache is managed."""

from __future__ import annotations

from ..._loading.resizable import ResizableContext
from ..._safe.context import ContextHandle
from ..._safe.context_params import SCORED_ROWS
from ..step import Limits


def limits_of(owner: ResizableContext, cache_ram: int = 0, checkpoint_ram: int = 0) -> Limits:
    context = owner.handle
    return Limits(
        n_ctx=context.n_ctx,
        max_length=context.max_length,
        n_seq_max=context.n_seq_max,
        n_batch=context.n_batch,
        n_ubatch=context.n_ubatch,
        n_scored=SCORED_ROWS,
        on_gpu=context.on_gpu,
        can_truncate=context.can_truncate,
        n_rs_seq=context.n_rs_seq,
        window=context.window,
        copies_window=context.copies_window,
        checkpoint_ram=checkpoint_ram if context.needs_checkpoints else 0,
        idle_to_host=_idle_to_host(context, cache_ram),
        n_ctx_limit=owner.n_ctx_limit,
        n_streams=owner.n_streams,
    )


def _idle_to_host(context: ContextHandle, cache_ram: int) -> int:
    """Return how many idle tokens to move out.

    Idle tokens slow a step only in a shared cache without flash attention, which would skip them.
    """
    if context.flash_attn or not context.kv_unified or not context.can_truncate:
        return 0
    cache_bytes = sum(memory.cache for memory in context.memory.values())
    return cache_ram * context.n_ctx // max(1, cache_bytes)
