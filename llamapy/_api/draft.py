"""From the option `draft` to a context with its drafter, or to the reason why there can be none."""

from __future__ import annotations

from typing import Any

from .._loading.drafts import AskedDraft, DraftPlan, plan_draft
from .._loading.resizable import ResizableContext
from .._loop.speculation.draft_model import ModelDrafter
from .._loop.speculation.drafter import Drafter
from .._loop.speculation.lookup import LookupDrafter
from .._loop.speculation.mtp import MTPDrafter
from .._prompt.encoder import Encoder
from .._safe.context_params import CacheOptions, DraftRole, for_draft, for_mtp
from .._safe.hooks import Hooks
from .._safe.model import ModelHandle
from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import Error
from .._util.wording import worded
from .closing import Closing

_PADDING = 256  # tokens. The models of one family pad one vocabulary to different sizes.


class LoadedModel(Closing):
    """The part of a `Model` that its contexts use, and those that it drafts for."""

    _replicas: list[ModelHandle]
    _encoder: Encoder

    @property
    def _handle(self) -> ModelHandle:
        """The first copy of the weights, which speaks for all."""
        return self._replicas[0]


def asked_draft(draft: Any, has_hooks: bool, replica: int) -> AskedDraft:
    """Read `draft` for a replica. A hook would see the drafted tokens too, so it gets none unasked."""
    if isinstance(draft, LoadedModel):
        return draft._replicas[replica % len(draft._replicas)]
    asked: AskedDraft = None if draft == "auto" and has_hooks else draft
    return asked


def open_with_drafter(
    parent: LoadedModel, replica: int, options: CacheOptions, hooks: Hooks | None, draft: Any
) -> tuple[ResizableContext, Drafter | None]:
    """Open a replica's context and its drafter.

    Under "auto", a draft that cannot be had is left out. Raises `ValueError` and `DeviceError`.
    """
    model, vocab = parent._replicas[replica], parent._encoder.vocab
    asked = asked_draft(draft, hooks is not None, replica)
    model.check_open()
    if isinstance(draft, LoadedModel):
        draft._handle.check_open()
        _check_vocabulary(draft._encoder.vocab, vocab)
        vocab = draft._encoder.vocab
    plan = plan_draft(asked, model)
    try:
        return _open(model, options, hooks, plan, vocab, is_required=asked != "auto")
    except Error as error:
        if plan.method != "mtp":
            raise
        if asked != "auto":
            raise type(error)(
                worded("cannot draft with the MTP layers of this {}: {}", model.architecture, error)
            ) from None
    return _open(model, options, hooks, plan_draft(asked, model, may_use_mtp=False), vocab, is_required=False)


def _open(
    model: ModelHandle,
    options: CacheOptions,
    hooks: Hooks | None,
    plan: DraftPlan,
    vocab: VocabHandle,
    is_required: bool,
) -> tuple[ResizableContext, Drafter | None]:
    target = ResizableContext(model, options, hooks, role=plan.role)
    try:
        if plan.method is None or target.handle.can_truncate or target.handle.n_rs_seq:
            return target, _drafter(plan, vocab, model, options, target)
        if is_required:
            raise ValueError(
                worded(
                    "`draft` cannot be honoured: llama.cpp cannot step {}'s recurrent state back",
                    model.architecture,
                )
            )
        if plan.method == "mtp":
            raise Error("MTP layers are of no use without a step back")
        return target, None
    except BaseException:
        target.close()
        raise


def _drafter(
    plan: DraftPlan, vocab: VocabHandle, model: ModelHandle, options: CacheOptions, target: ResizableContext
) -> Drafter | None:
    if not plan.weights:
        return LookupDrafter() if plan.method else None
    handle, weights = target.handle, plan.weights
    sized: CacheOptions = {
        **options,
        "n_ctx": target.n_ctx_limit,
        "n_seq_max": handle.n_seq_max,
        "n_ubatch": handle.n_ubatch,
    }
    if plan.method == "mtp":
        if weights.n_embd_out != model.n_embd_out:
            raise ValueError(
                f"these MTP layers are another model's, of width {weights.n_embd_out}, not {model.n_embd_out}"
            )
        context = ResizableContext(weights, for_mtp(sized), size=handle.n_ctx, role=DraftRole(is_mtp=True))
        return MTPDrafter(context, vocab, target, _mtp_cost(model))
    context = ResizableContext(weights, for_draft(sized), size=handle.n_ctx)
    # A step's time goes by the size of the weights. The cap keeps a large draft model from never being used.
    return ModelDrafter(context, vocab, target, min(weights.size / model.size, 0.3))


def _mtp_cost(model: ModelHandle) -> float:
    """Estimate a drafted token's cost, as a share of a step.

    A drafted token takes about one layer, and the output matrix.
    """
    tensors = model.file.tensors
    output = tensors.get("output.weight") or tensors["token_embd.weight"]
    return min(1 / model.n_layer + output.size / model.size, 0.3)


def _check_vocabulary(other: VocabHandle, vocab: VocabHandle) -> None:
    if abs(other.n_tokens - vocab.n_tokens) > _PADDING:
        raise ValueError(
            f"the draft model has another vocabulary: {other.n_tokens:,} tokens, not {vocab.n_tokens:,}"
        )
    for token in range(min(other.n_tokens, vocab.n_tokens)):
        if other.text(token) != vocab.text(token):
            raise ValueError(
                f"the draft model has another vocabulary: token {token} is {other.text(token)!r}, "
                f"not {vocab.text(token)!r}"
            )
