"""llama.cpp's samplers, and the ranges in which they are safe."""

import ctypes
import hashlib
import math
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from .. import native
from .._util.errors import Error
from .._util.options import Option, declared, number, texts
from .._util.wording import worded
from .handle import Handle
from .tokenizer.vocab import VocabHandle, token_array

if TYPE_CHECKING:
    from .._util.library import Pointer

NO_TOKEN = native.LLAMA_TOKEN_NULL

_MAX_BREAKERS = 64
_MAX_BREAKER_BYTES = 40  # the engine cuts longer ones short
_MAX_BIAS = 1e9
_COLDEST = 1e-6  # below this, dividing by the temperature can overflow; the choice is greedy anyway
_DEFAULTS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "adaptive_target": -1.0}
_MIROSTAT_DEFAULTS = _DEFAULTS | {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
# The keys under general.sampling in a file, and our names for them.
_STATED = {"temp": "temperature", "penalty_last_n": "repeat_last_n", "penalty_repeat": "repeat_penalty"}
_STATED |= {name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")}
_STATED |= {name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")}


class SamplingOptions(TypedDict, total=False):
    seed: Annotated[
        int | None,
        Option(None, "Any 64-bit number makes sampling repeatable, but -1 is random.", -(2**63), 2**64 - 1),
    ]
    temperature: Annotated[float, Option(0.8, "Randomness; 0 always takes the likeliest token.", 0, 1000)]
    top_k: Annotated[int | None, Option(None, "Keep this many tokens; 0 keeps all. By default 40.")]
    top_p: Annotated[
        float | None, Option(None, "Keep the likeliest tokens up to this total. By default 0.95.", 0, 1)
    ]
    min_p: Annotated[
        float | None, Option(None, "Drop tokens below this share of the best. By default 0.05.", 0, 1)
    ]
    typical_p: Annotated[float, Option(1.0, "Locally typical sampling; 1 is off.", 0, 1)]
    top_n_sigma: Annotated[
        float, Option(0.0, "Keep logits within n deviations of the best; 0 is off.", 0, 1000)
    ]
    xtc_probability: Annotated[float, Option(0.0, "How often XTC drops the likeliest tokens.", 0, 1)]
    xtc_threshold: Annotated[float, Option(0.1, "The probability above which XTC drops tokens.", 0, 0.5)]
    dynatemp_range: Annotated[float, Option(0.0, "How far entropy may move the temperature.", 0, 1000)]
    dynatemp_exponent: Annotated[float, Option(1.0, "The curve from entropy to temperature.", 0, 100)]
    repeat_last_n: Annotated[int, Option(64, "How many tokens the next three look back; -1 is all.", -1)]
    repeat_penalty: Annotated[
        float, Option(1.0, "Divides the logits of recent tokens; 1 is off.", 0.001, 1000)
    ]
    frequency_penalty: Annotated[
        float, Option(0.0, "Subtracted for each recent use of a token.", -1000, 1000)
    ]
    presence_penalty: Annotated[float, Option(0.0, "Subtracted once from each recent token.", -1000, 1000)]
    dry_multiplier: Annotated[float, Option(0.0, "The DRY penalty on repeated runs; 0 is off.", 0, 1000)]
    dry_base: Annotated[float, Option(1.75, "How fast that penalty grows with the run.", 1, 1000)]
    dry_allowed_length: Annotated[int, Option(2, "The longest run that repeats freely.", 1)]
    dry_penalty_last_n: Annotated[int, Option(-1, "How many tokens DRY looks back; -1 is all.", -1)]
    dry_sequence_breakers: Annotated[
        Sequence[str], Option(("\n", ":", '"', "*"), "Strings that end a run for DRY.")
    ]
    mirostat: Annotated[
        int,
        Option(0, "Mirostat 1 or 2; 0 is off. Turns off the defaults of `top_k`, `top_p` and `min_p`.", 0, 2),
    ]
    mirostat_tau: Annotated[float, Option(5.0, "Mirostat's target surprise.", 0, 50)]
    mirostat_eta: Annotated[float, Option(0.1, "Mirostat's learning rate.", 0, 1)]
    adaptive_target: Annotated[
        float | None, Option(None, "Adaptive-p: prefer tokens near this probability.", 0, 1)
    ]
    adaptive_decay: Annotated[float, Option(0.9, "How long adaptive-p remembers.", 0, 0.99)]
    infill: Annotated[bool, Option(False, "The sampler for fill-in-the-middle prompts.")]
    logit_bias: Annotated[
        Mapping[int, float] | None, Option(None, "Added to these tokens' logits; -inf forbids a token.")
    ]
    ignore_eos: Annotated[bool, Option(False, "Forbid the tokens that end a generation.")]


def stated_defaults(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that a model's makers recommend in its file.

    One that is out of range is passed over.
    """
    found = {}
    for key, name in _STATED.items():
        option = declared(SamplingOptions)[name]
        with suppress(KeyError, ValueError, OverflowError):
            value = float(metadata[f"general.sampling.{key}"])
            value = max(value, 0) if name == "top_k" else value  # -1 is off too
            found[name] = option.check(name, value if float in option.kinds else int(value))
    return found


def all_defaults(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the value that each sampling option has for this model, when a request gives none."""
    values = {name: option.default for name, option in declared(SamplingOptions).items()}
    stated = stated_defaults(metadata)
    usual = _MIROSTAT_DEFAULTS if stated.get("mirostat") else _DEFAULTS
    return values | usual | {"adaptive_target": None} | stated


def with_defaults(given: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Add a file's defaults to a request's options.

    The user's options win, and so does a way of choosing tokens that the user has asked for.
    """
    unwanted = {*_MIROSTAT_DEFAULTS} if given.get("mirostat") else set()
    if given.get("adaptive_target") is not None:
        unwanted.add("mirostat")
    is_unset = {name: name not in given or (given[name] is None and name in _DEFAULTS) for name in stated}
    return {**given, **{name: stated[name] for name in stated if is_unset[name] and name not in unwanted}}


@dataclass(frozen=True)
class Sampling:
    """Checked options. `values` are the fields of `llamapy_sampling` that are numbers."""

    values: Mapping[str, Any]
    biases: Mapping[int, float]
    breakers: Sequence[bytes]
    stops: Sequence[str] = ()  # a burst ends at these
    n_logprobs: int | None = None


def check_sampling(
    vocab: VocabHandle,
    options: SamplingOptions,
    n_ctx: int,
    stops: Sequence[str] = (),
    n_logprobs: int | None = None,
) -> Sampling:
    """Check the sampling options. Raises `ValueError` and `TypeError` for those that cannot be used."""
    given: dict[str, Any] = dict(options)
    values = {name: given[name] for name in declared(SamplingOptions)}
    if options["mirostat"] and options["adaptive_target"] is not None:
        raise ValueError(worded("`mirostat` and `adaptive_target` each choose the token; give only one"))
    for name, value in (_MIROSTAT_DEFAULTS if options["mirostat"] else _DEFAULTS).items():
        if values[name] is None:
            values[name] = value
    values["seed"] = _engine_seed(options["seed"])
    if options["temperature"] < _COLDEST:
        values["temperature"] = 0.0
    for window in ("repeat_last_n", "dry_penalty_last_n"):  # the engine allocates this many at once
        values[window] = n_ctx if values[window] < 0 else min(values[window], n_ctx)
    biases = _biases(vocab, values.pop("logit_bias") or {}, values.pop("ignore_eos"))
    breakers = _breakers(values.pop("dry_sequence_breakers"))
    return Sampling(values, biases, breakers, stops, n_logprobs and min(n_logprobs, vocab.n_tokens))


def _engine_seed(seed: int | None) -> int:
    """Fold a seed into the engine's range.

    The engine's seeds have 32 bits, and the last of them means "random".
    """
    count = native.LLAMA_DEFAULT_SEED
    if seed is None or seed == -1:
        return secrets.randbelow(count)
    if 0 <= seed < count:
        return seed
    return int.from_bytes(hashlib.sha256(b"%d" % seed).digest(), "little") % count


class SamplerHandle(Handle[native.llamapy_sampler]):
    """One request's samplers."""

    what = "sampler"

    def __init__(self, vocab: VocabHandle, sampling: Sampling) -> None:
        rows = [native.llama_logit_bias(token, bias) for token, bias in sampling.biases.items()]
        params = native.llamapy_sampling(
            **sampling.values,
            biases=(native.llama_logit_bias * len(rows))(*rows),
            n_biases=len(rows),
            breakers=(ctypes.c_char_p * len(sampling.breakers))(*sampling.breakers),
            n_breakers=len(sampling.breakers),
            stops=(ctypes.c_char_p * len(sampling.stops))(*(stop.encode() for stop in sampling.stops)),
            n_stops=len(sampling.stops),
            n_logprobs=-1 if sampling.n_logprobs is None else sampling.n_logprobs,
        )
        new = native.llamapy_sampler_new
        super().__init__(new(vocab.pointer, params), native.llamapy_sampler_free, keep=[vocab.pointer])
        penalized = params.repeat_penalty != 1 or params.frequency_penalty or params.presence_penalty
        self._remembers = bool(penalized or params.dry_multiplier)
        self._width = 1 + params.n_logprobs

    def accept_prompt(self, tokens: Sequence[int]) -> None:
        """Count checked tokens towards the penalties."""
        if self._remembers:
            self.accept(tokens)
            self.take_stop()

    def accept(self, tokens: Sequence[int]) -> None:
        """Add checked tokens that were not sampled to the reply."""
        native.llamapy_sampler_accept(self.pointer, token_array(tokens), len(tokens))

    def start_lookup(self, prompt: Sequence[int], longest: int) -> None:
        """Follow the reply's matches with earlier text from now on, to `guess` up to `longest` tokens."""
        native.llamapy_sampler_start_lookup(self.pointer, token_array(prompt), len(prompt))
        self._guessed, self._chances = (ctypes.c_int32 * longest)(), (ctypes.c_float * longest)()

    def guess(self, most: int) -> tuple[list[int], list[float]]:
        """Return how the earlier text went on, with the chance that the reply follows it to each token."""
        most = min(most, len(self._guessed))
        count = native.llamapy_sampler_guess(self.pointer, most, self._guessed, self._chances)
        return self._guessed[:count], self._chances[:count]

    def take_stop(self) -> bool:
        return native.llamapy_sampler_take_stop(self.pointer)

    def take_logprobs(self, n_sampled: int) -> list[tuple[float, dict[int, float]]]:
        """Return the log-probability of each token since the last call, and those of the likeliest."""
        width = self._width
        tokens, values = (ctypes.c_int32 * (n_sampled * width))(), (ctypes.c_float * (n_sampled * width))()
        count = native.llamapy_sampler_take_logprobs(self.pointer, tokens, values, len(tokens))
        found = []
        for start in range(0, count, width):
            top = dict(zip(tokens[start + 1 : start + width], values[start + 1 : start + width], strict=True))
            top.pop(NO_TOKEN, None)
            found.append((values[start], top))
        return found

    def sample(
        self, logits: NDArray[np.float32], mask: bytes | None, raw: NDArray[np.float32] | None = None
    ) -> int:
        """Choose from a whole row of logits, with `raw`'s log-probabilities. `NO_TOKEN` if none is fit."""
        row = np.array(logits, np.float32)  # it gets changed
        return native.llamapy_sample(
            self.pointer, _floats(row), _words(mask), None if raw is None else _floats(raw)
        )

    def sample_row(self, row: "Pointer[ctypes.c_float]", mask: bytes | None) -> int:
        """Choose from logits in the engine's own memory, and change them on the way."""
        return native.llamapy_sample(self.pointer, row, _words(mask), None)


def logprobs_of(tokens: list[int], logits: NDArray[np.float32]) -> list[float]:
    """Return these tokens' log-probabilities. Raises `Error` for logits that are not numbers."""
    total = native.llamapy_log_total(_floats(logits), len(logits))
    if math.isnan(total):
        raise Error("the model's logits are not numbers")
    return [float(logits[token]) - total for token in tokens]


def _floats(values: NDArray[np.float32]) -> Any:
    return values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))


def _words(mask: bytes | None) -> Any:
    """Point at a mask, which has one bit per token in whole 32-bit words. It must outlive the result."""
    return ctypes.cast(ctypes.c_char_p(mask), ctypes.POINTER(ctypes.c_uint32)) if mask else None


def _biases(vocab: VocabHandle, given: Mapping[int, float], ignore_eos: bool) -> dict[int, float]:
    biases = {
        vocab.check(token): bias if bias == -math.inf else number("a logit bias", bias, -_MAX_BIAS, _MAX_BIAS)
        for token, bias in given.items()
    }
    if ignore_eos:
        biases |= dict.fromkeys(vocab.eog, -math.inf)
    if sum(bias == -math.inf for bias in biases.values()) == vocab.n_tokens:
        raise ValueError(worded("`logit_bias` forbids every token"))
    return biases


def _breakers(given: Sequence[str]) -> list[bytes]:
    breakers = [breaker.encode() for breaker in texts("DRY sequence breaker", given)]
    if len(breakers) > _MAX_BREAKERS or any(not 0 < len(b) <= _MAX_BREAKER_BYTES or 0 in b for b in breakers):
        raise ValueError(
            worded(
                "`dry_sequence_breakers` takes up to {} strings of 1 to {} bytes",
                _MAX_BREAKERS,
                _MAX_BREAKER_BYTES,
            )
        )
    return breakers
