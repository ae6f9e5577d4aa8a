"""Settles what the option `draft` means for one model, and what that asks of its context."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .._safe.context_params import DraftRole
from .._safe.model import ModelHandle
from .._util.wording import worded

MAX_DRAFT = 31
MAX_MTP_DRAFT = 3  # the layers are trained to look one token ahead, and each further one is less often right
_MAX_ROLLBACK = 7  # of a large recurrent state, which is held once more for each token that it can step back

AskedDraft = Literal["auto", "lookup", "mtp"] | ModelHandle | None


class DraftPlan(NamedTuple):
    """How a context will draft. `weights` are a draft model's, or those that hold the MTP layers."""

    method: Literal["lookup", "model", "mtp"] | None = None
    weights: ModelHandle | None = None
    role: DraftRole = DraftRole()


def plan_draft(asked: AskedDraft, model: ModelHandle, may_use_mtp: bool = True) -> DraftPlan:
    """Choose how to draft.

    Raises `ValueError` for MTP layers that are not there. Only a context shows if it can step back.
    """
    is_recurrent = model.is_recurrent or model.is_hybrid
    if asked == "mtp" and not model.has_mtp:
        raise ValueError(worded('`draft="mtp"` cannot be honoured: {}', _why_no_mtp(model)))
    if isinstance(asked, ModelHandle) and asked.file.is_mtp_only and not asked.has_mtp:
        raise ValueError(worded("`draft` cannot be honoured: {}", _why_no_mtp(asked)))
    if isinstance(asked, ModelHandle) and asked.architecture.endswith("assistant"):
        raise ValueError(
            worded("`draft` cannot be honoured: a {} needs to share its target's cache", asked.architecture)
        )
    weights = asked if isinstance(asked, ModelHandle) else model
    # On a CPU, checking a short draft costs more than it gains, and so would feeding those layers.
    pays = model.has_mtp and may_use_mtp and bool(model.layout.gpus)
    if weights.file.is_mtp_only or asked == "mtp" or (asked == "auto" and pays):
        return DraftPlan("mtp", weights, DraftRole(MAX_MTP_DRAFT if is_recurrent else 0, feeds_mtp=True))

    # A convolution's state is a few vectors, where any other kind is a matrix for each head.
    has_small_state = f"{model.architecture}.shortconv.l_cache" in model.metadata
    if asked is None or (asked == "auto" and is_recurrent and not has_small_state):
        return DraftPlan()
    role = DraftRole((2 * _MAX_ROLLBACK + 1 if has_small_state else _MAX_ROLLBACK) if is_recurrent else 0)
    return (
        DraftPlan("model", asked, role) if isinstance(asked, ModelHandle) else DraftPlan("lookup", None, role)
    )


def _why_no_mtp(model: ModelHandle) -> str:
    if not model.file.has_mtp:
        return "this file has no MTP layers. If they come in a file of their own, pass its Model as the draft"
    if not model.layout.loads_mtp:
        return 'the MTP layers were left out, to save memory. Load the model with fit_ctx={"draft": "mtp"}'
    return "this llama.cpp is too old to draft with MTP layers"
