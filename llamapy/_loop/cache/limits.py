"""Reads a context's sizes into the `Limits` by which its cache is managed."""

from __future__ import annotations

from ..._loading.resizable import ResizableContext
from ..._safe.context_params import SCORED_ROWS
from ..step import Limits


def limits_of(owner: ResizableContext, checkpoint_ram: int = 0) -> Limits:
    context = owner.handle
    return Limits(
        n_ctx=context.n_ctx,
        max_length=context.max_length,
        n_seq_max=context.n_seq_max,
        n_batch=context.n_batch,
        n_ubatch=context.n_ubatch,
        n_scored=SCORED_ROWS,
        n_prompt_step=owner.n_prompt_step,
        on_gpu=context.on_gpu,
        can_truncate=context.can_truncate,
        n_rs_seq=context.n_rs_seq,
        window=context.window,
        copies_window=context.copies_window,
        checkpoint_ram=checkpoint_ram if context.needs_checkpoints else 0,
        cell_bytes=sum(memory.cache for memory in context.memory.values()) // context.n_ctx,
        reads_others=context.reads_others,
        gathers_on_gpu=context.gathers_on_gpu,
        n_ctx_limit=owner.n_ctx_limit,
        n_streams=owner.n_streams,
        most_streams=owner.most_streams,
        least_length=owner.least_length,
        may_draft=owner.may_draft,
    )
