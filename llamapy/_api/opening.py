"""A context's options, and the opening of its loops: one for each replica, over one store."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Annotated, Literal

from .._loop.cache.limits import limits_of
from .._loop.generation import GenerationLoop
from .._loop.outputs import EvaluationOutput
from .._loop.requests import EvaluateRequest
from .._loop.store.opening import open_store
from .._loop.store.options import StorageOptions
from .._loop.store.store import ConversationStore
from .._safe.context_params import CacheOptions, warn_if_past_training
from .._safe.hooks import Hook, Hooks
from .._safe.state_key import StateKey
from .._util.options import Option, options_of
from .adapter import Adapter
from .draft import LoadedModel, open_with_drafter


@options_of("model.context")
class ContextOptions(CacheOptions, StorageOptions, total=False):
    """The keyword arguments of `Model.context`."""

    context_shift: Annotated[
        bool,
        Option(False, "When a request outgrows the context, drop its oldest turns, not its system prompt."),
    ]
    adapters: Annotated[
        Mapping[Adapter, float] | Sequence[Adapter] | None,
        Option(None, "LoRA adapters, with or without scales."),
    ]
    draft: Annotated[
        Literal["auto", "lookup", "mtp"] | LoadedModel | None,
        Option(
            "auto",
            "Speculative decoding: from earlier text, the MTP layers, or a small Model. None is off.",
        ),
    ]
    hooks: Annotated[
        Mapping[str, Hook] | None,
        Option(
            None, "Patterns such as l_out-*, and functions to call with each such tensor's name and values."
        ),
    ]


def open_loops(
    parent: LoadedModel, options: ContextOptions
) -> tuple[list[GenerationLoop], ConversationStore, StateKey]:
    """Open a loop on each replica. If one fails, all are closed."""
    model, encoder, loops = parent._handle, parent._encoder, list[GenerationLoop]()
    with ExitStack() as opened:
        for number in range(len(parent._replicas)):
            hooks = Hooks(options["hooks"]) if options["hooks"] else None
            owner, drafter = open_with_drafter(parent, number, options, hooks, options["draft"])
            opened.callback(owner.close)
            if drafter:
                opened.callback(drafter.close)
            if number == 0:
                warn_if_past_training(model, options, owner.length_limit)
                projector = encoder.projection.projector if encoder.projection else None
                key = StateKey(model, options, owner.handle.flash_attn, owner.length_limit, projector)
                store = open_store(options, limits_of(owner), key.for_cache)
            loop = GenerationLoop(
                owner,
                store,
                options["checkpoint_ram"],
                encoder.vocab,
                options["n_threads"],
                hooks,
                drafter,
                encoder.embeddings,
            )
            opened.callback(loop.close)
            loops.append(loop)
            if hooks:
                loop.complete(EvaluationOutput(EvaluateRequest(tokens=[0], cache_prompt=False)))
                hooks.check_patterns()
                hooks.enabled = True
        opened.pop_all()
    return loops, store, key
