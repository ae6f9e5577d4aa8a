"""A model for lm-evaluation-harness. `python -m llamapy.lm_eval` is its command, with the model "llamapy"."""

from __future__ import annotations

import hashlib
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm.auto import tqdm

import llamapy

from ._frameworks import ModelSource, open_model
from ._util.extras import needs

with needs("lm-eval"):
    from lm_eval import utils
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import maybe_truncate, normalize_gen_kwargs

__all__ = ["LlamapyLM"]

_Pair = tuple[list[int], list[int]]  # a prompt, and the continuation to score
_LOADING = {*llamapy.ModelOptions.__annotations__, "revision"}
_GENERATION_NAMES = {"until": "stop", "max_gen_toks": "max_tokens", "repetition_penalty": "repeat_penalty"}


class LlamapyLM(TemplateLM):  # type: ignore[misc]
    """A model for lm-evaluation-harness.

    `model` is a path, a hub name or an open `Model`. `options` are those of `Model` and `Model.context`.

    As in the harness's other models, the start of a prompt that is longer than `max_length` is cut off,
    with a warning. By default that is the model's own length.
    """

    def __init__(
        self,
        model: ModelSource,
        quant: str | None = None,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        # The harness passes these to every model. A context batches by itself, and `devices` places it.
        batch_size: object = None,
        max_batch_size: object = None,
        device: str | None = None,
        trust_remote_code: object = None,  # no model's code is ever run
        **options: Any,
    ) -> None:
        super().__init__()
        loading = {name: options.pop(name) for name in [*options] if name in _LOADING}
        if device == "cpu" and not isinstance(model, llamapy.Model):
            loading.setdefault("n_gpu_layers", 0)
        if max_length:  # the harness does not count the last token, which is scored but not evaluated
            options.setdefault("n_ctx", max_length + 1)
        self.model = open_model(model, quant, loading)
        self.context = self.model.context(**options)
        self.max_length = max_length or self.context.max_length - 1
        self.max_gen_toks = max_gen_toks

    @property
    def eot_token_id(self) -> int | None:
        return self.model.vocab.eos

    @property
    def prefix_token_id(self) -> int | None:
        vocab = self.model.vocab
        return vocab.eos if vocab.bos is None else vocab.bos

    @property
    def tokenizer_name(self) -> str:
        """A name for the harness's cache of rendered requests."""
        template = hashlib.sha256((self.model.chat_template or "").encode()).hexdigest()[:12]
        return f"{self.model.path.stem}-{template}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        tokens = self.model.chat_tokens(chat_history, prefill=not add_generation_prompt)
        return self.model.detokenize(tokens, special=True)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        tokens = self.model.tokenize(string, add_special=add_special_tokens is not False)
        return tokens[1:] if tokens[:2] == [self.model.vocab.bos] * 2 else tokens  # a template wrote one

    def _warn_if_cut(self, n_tokens: int) -> None:
        if n_tokens > self.max_length:
            message = f"some prompts lose their start, since max_length is {self.max_length:,} tokens"
            warnings.warn(message, stacklevel=1)

    def _scores(self, pairs: list[_Pair], disable_tqdm: bool) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether it is the greedy one."""
        by_prompt = defaultdict(list)
        for index, (prompt, ending) in enumerate(pairs):
            if len(ending) > self.max_length:
                raise llamapy.ContextFullError(
                    f"a continuation has {len(ending)} tokens, but max_length is {self.max_length}"
                )
            if ending:
                self._warn_if_cut(len(prompt) + len(ending) - 1)
                by_prompt[tuple(prompt[len(ending) - self.max_length - 1 :])].append(index)

        def score(prompt: tuple[int, ...]) -> list[llamapy.Score]:
            return self.context.score_choices(prompt, [pairs[index][1] for index in by_prompt[prompt]], top=1)

        # In order, so that prompts with the same examples follow each other; and only as many at once as the
        # cache holds, or one's prompt would be evicted before its choices had been scored.
        prompts, found = sorted(by_prompt), [(0.0, True)] * len(pairs)
        longest = max((len(prompt) + len(ending) for prompt, ending in pairs), default=1)
        width = max(1, min(self.context.n_seq_max // 2, self.context.n_ctx // (2 * longest)))
        pool = ThreadPoolExecutor(width)
        try:
            results = tqdm(pool.map(score, prompts), "Scoring", len(prompts), disable=disable_tqdm)
            for shared, scores in zip(prompts, results, strict=True):
                for index, each in zip(by_prompt[shared], scores, strict=True):
                    is_greedy = all(
                        token in top for token, top in zip(each.tokens, each.top or (), strict=True)
                    )
                    found[index] = sum(each.logprobs.tolist()), is_greedy
        finally:
            pool.shutdown(cancel_futures=True)
        return found

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        found = self._scores([(prompt, ending) for _, prompt, ending in requests], disable_tqdm)
        for (texts, _, _), answer in zip(requests, found, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, answer)
        return found

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners, pairs = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0], add_special_tokens=False)
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                pairs.append(utils.make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._scores(pairs, disable_tqdm), strict=True):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def _generation(self, prompt: str, settings: dict[str, Any]) -> llamapy.Request:
        """Make a request, with only the samplers that its task names.

        No sampler is on but those that the task names.
        """
        given = normalize_gen_kwargs(settings, self.max_gen_toks)
        if given.pop("num_beams", 1) != 1:
            raise ValueError("num_beams cannot be honoured above 1: there is no beam search")
        options: Any = {"temperature": 1 if given.pop("do_sample") else 0, "top_k": 0, "top_p": 1, "min_p": 0}
        options |= {"repeat_penalty": 1} | {_GENERATION_NAMES.get(name, name): given[name] for name in given}
        options["stop"] = [stop for stop in options["stop"] if stop]
        tokens: list[Any] = self.tok_encode(prompt) or [self.prefix_token_id]
        if options["max_tokens"] >= self.max_length:
            raise ValueError(f"max_gen_toks is {options['max_tokens']}, but max_length is {self.max_length}")
        self._warn_if_cut(len(tokens) + options["max_tokens"])
        return llamapy.Request(maybe_truncate(tokens, options["max_tokens"], self.max_length)[0], **options)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        replies = self.context.generate_many(
            [self._generation(*each.args) for each in requests], progress=not disable_tqdm
        )
        texts = []
        for request, reply in zip(requests, replies, strict=True):
            texts.append(reply.text)
            self.cache_hook.add_partial("generate_until", request.args, reply.text)
        return texts


register_model("llamapy")(LlamapyLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
