"""Builds the requests of a context and of its sequences, from a prompt and a call's options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._loop.outputs import GenerationOutput
from .._loop.replicas.router import Requests
from .._loop.requests import GenerateRequest, Logits, Pin
from .._prompt.encoder import Encoder
from .._prompt.prepare import Prompt, Room, prepare
from .._reply.guide import Guide
from .._reply.spec import ReplySpec
from .._safe.sampler import check_sampling, stated_defaults, with_defaults
from .._util.options import INT32_MAX, resolve
from .._util.wording import worded
from .requests import GenerateOptions


def check_reply(reply: ReplySpec, options: GenerateOptions) -> None:
    if reply.guidance and reply.guidance.whole and options["ignore_eos"]:
        raise ValueError(
            worded("a constrained reply ends when it is complete, so it cannot take `ignore_eos`")
        )


class RequestBuilder:
    """Runs on the caller's thread, so that a mistake is raised there before anything is queued."""

    def __init__(self, loop: Requests, encoder: Encoder, metadata: Mapping[str, str], shifts: bool) -> None:
        self.loop, self.encoder = loop, encoder
        self._sampling, self._shifts = stated_defaults(metadata), shifts

    def checked(self, options: Mapping[str, Any]) -> GenerateOptions:
        """Check a call's options, and fill in the defaults.

        Raises `ClosedError`, `TypeError`, `ValueError`.
        """
        self.loop.check_open()
        return resolve(GenerateOptions, with_defaults(options, self._sampling))

    def generation(
        self,
        prompt: Prompt,
        options: GenerateOptions,
        *,
        streaming: bool = False,
        logits: Logits | None = None,
        pin: Pin | None = None,
        is_paced: bool = False,
    ) -> GenerationOutput:
        """Make a request, ready to submit. One with a `pin` continues a sequence, and so never shifts."""
        return self.generations(prompt, options, streaming, logits, pin, is_paced)(options["seed"])

    def generations(
        self,
        prompt: Prompt,
        options: GenerateOptions,
        streaming: bool,
        logits: Logits | None = None,
        pin: Pin | None = None,
        is_paced: bool = False,
    ) -> Callable[[int | None], GenerationOutput]:
        """Prepare the prompt once, and return a function that makes a request of it with a given seed."""
        if is_paced and not options["cache_prompt"]:
            raise ValueError(worded("`run_ahead=False` needs `cache_prompt`, to go on from each token"))
        vocab, limit = self.encoder.vocab, min(self.loop.max_length, options["max_length"] or INT32_MAX)
        shifts = self._shifts and pin is None
        max_tokens = options["max_tokens"]
        if max_tokens is None:  # a context that shifts never fills, so this must end a model that rambles
            max_tokens = limit if shifts else INT32_MAX
        has_logprobs = options["logprobs"] is not None
        room = Room(limit, max_tokens if shifts else None)
        prepared = prepare(self.encoder, prompt, options, room, forces=not has_logprobs)
        reply = prepared.reply
        check_reply(reply, options)
        if not shifts or options["max_length"]:
            max_tokens = min(max_tokens, limit - len(prepared.tokens))
        watched = [*reply.syntax.stops, *(reply.syntax.markers if reply.guidance else ())]

        def with_seed(seed: int | None) -> GenerationOutput:
            sampling = check_sampling(vocab, options | {"seed": seed}, limit, watched, options["logprobs"])
            guide = Guide(reply.guidance, max_tokens) if reply.guidance else None
            opening = guide.opening if guide else []
            request = GenerateRequest(
                tokens=prepared.tokens + opening,
                logits=None if opening else logits,
                cache_prompt=options["cache_prompt"],
                pin=pin,
                max_tokens=max_tokens - len(opening),
                sampling=sampling,
                guide=guide,
                logits_processor=options["logits_processor"],
                n_keep=prepared.n_keep,
                is_paced=is_paced,
            )
            return GenerationOutput(request, reply, vocab, streaming, prepared.n_dropped)

        return with_seed
