"""Command-line flags for the options that the API declares, under llama.cpp's names."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any

import llamapy
from llamapy._util.options import Option, declared
from llamapy._util.wording import Mention, worded, wording_of


def _words(value: str) -> list[str]:
    return [word.strip() for word in value.split(",")]


def _device(value: str) -> str | int:
    return int(value) if re.fullmatch(r"-?\d+", value) else value


def devices(value: str) -> list[str | int] | str:
    if value == "auto":
        return value
    return [] if value == "none" else [_device(word) for word in _words(value)]


def shares(value: str) -> list[float]:
    return [float(word) for word in re.split("[,/]", value)]


def overrides(value: str) -> list[tuple[str, str | int]]:
    """Parse PATTERN=DEVICE, or several with commas between. A pattern may itself hold commas."""
    if not re.fullmatch(r"(?s)(?:[^=]+=[^,=]+)(?:,[^=]+=[^,=]+)*", value):
        raise ValueError(value)
    return [(pattern, _device(name)) for pattern, name in re.findall(r"(?s)([^=]+)=([^,=]+),?", value)]


def _converter(option: Option) -> Callable[[str], Any]:
    def value(word: str) -> Any:
        if word in option.choices:
            return word
        for kind in (float, int):
            if kind in option.kinds:
                return kind(word)
        return word

    return value


class _Merge(argparse.Action):
    """Keeps patterns in the order typed, since the first that matches wins."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        merged = getattr(namespace, self.dest, {})
        for pattern, device in values:
            merged.setdefault(pattern, device)
        setattr(namespace, self.dest, merged)


# Where llama.cpp's flag is not simply the option's name.
_NAMES = {
    "n_gpu_layers": ("-ngl", "--n-gpu-layers", "--gpu-layers"),
    "devices": ("-dev", "--device"),
    "tensor_split": ("-ts", "--tensor-split"),
    "split_mode": ("-sm", "--split-mode"),
    "main_gpu": ("-mg", "--main-gpu"),
    "tensor_overrides": ("-ot", "--override-tensor"),
    "n_cpu_moe": ("-ncmoe", "--n-cpu-moe"),
    "n_ctx": ("-c", "--ctx-size"),
    "n_seq_max": ("-np", "--parallel", "--n-seq-max"),
    "n_threads": ("-t", "--threads"),
    "n_batch": ("-b", "--batch-size"),
    "n_ubatch": ("-ub", "--ubatch-size"),
    "flash_attn": ("-fa", "--flash-attn"),
    "type_k": ("-ctk", "--cache-type-k"),
    "type_v": ("-ctv", "--cache-type-v"),
    "rope_scaling_type": ("--rope-scaling",),
    "max_tokens": ("-n", "--n-predict", "--max-tokens"),
    "temperature": ("--temp", "--temperature"),
    "seed": ("-s", "--seed"),
}
_SPECIAL: dict[str, dict[str, Any]] = {
    "devices": {"type": devices, "metavar": "A,B"},
    "tensor_split": {"type": shares, "metavar": "3,1"},
    "main_gpu": {"type": _device, "metavar": "DEVICE"},
    "tensor_overrides": {"type": overrides, "action": _Merge, "metavar": "PATTERN=DEVICE"},
    "mmproj": {"metavar": "FILE"},
    "mmap": {"action": "store_true"},
    "kv_unified": {"action": "store_true"},
    "cache_dir": {"metavar": "FOLDER"},
    "stop": {"action": "append", "metavar": "TEXT"},
    "regex": {"metavar": "PATTERN"},
}
_TITLES = {
    llamapy.ModelOptions: "model and placement",
    llamapy.ContextOptions: "context",
    llamapy.GenerateOptions: "generation",
    llamapy.EmbedderOptions: "embedding",
}


# What the flag does, for the options that are on unless it is given.
_TURNING_OFF = {
    "mmproj_offload": "Keep the projector on the CPU.",
    "offload_kqv": "Keep the cache in main memory, instead of on each layer's GPU.",
    "op_offload": "Compute the CPU's layers on the CPU, even for a long prompt.",
    "parallel_tool_calls": "End a reply after its first tool call.",
    "cache_prompt": "Evaluate the whole prompt, and keep none of it for later requests.",
}
# Where the option's own help speaks of what only Python can pass.
_HELP = {
    "devices": "The GPUs to use, or none. By default this machine's, and those of --rpc.",
    "kv_unified": "Keep all requests in one cache. By default the load decides.",
    "mmproj": "The projector's file, for images and audio. That of a hub model is found by itself.",
    "fit_ctx": "The context size that -ngl auto leaves room for. By default that of -c.",
    "fit_growth": "Room to grow to, where that costs only experts. A chat or a server leaves 32,768 tokens.",
    "draft": "Speculative decoding: from earlier text, or the model's MTP layers. See also --model-draft.",
    "tensor_overrides": "Put the tensors whose names match a regular expression on a device.",
    "stop": "A string that ends the reply, and is left out. Give it once for each.",
}
# Further flags, each of which stands for one value of its option.
_SHORTHANDS: dict[str, tuple[tuple[str, ...], object, str]] = {
    "mmap": (("--no-mmap",), False, "Read the file into memory, instead of mapping it."),
    "kv_unified": (
        ("--no-kv-unified",),
        False,
        "Give each of the -np requests an equal part of the context.",
    ),
    "mmproj": (("--no-mmproj",), False, "Load no projector."),
    "draft": (("--no-draft",), None, "Generate without speculative decoding."),
    "n_cpu_moe": (("-cmoe", "--cpu-moe"), "all", "Keep all the experts on the CPU."),
}
_NO_FLAG = ("vocab_only", "logprobs", "max_length")


def _names(name: str, option: Option) -> tuple[str, ...]:
    names = _NAMES.get(name, ("--" + name.replace("_", "-"),))
    return ("--no-" + names[-1][2:],) if option.default is True else names


def _settings(name: str, option: Option) -> dict[str, Any] | None:
    """Return the arguments of `add_argument`, or None if no word can express the option."""
    if name in _SPECIAL or name in _NO_FLAG:
        return _SPECIAL.get(name)
    if option.kinds == (bool,):
        return {"action": "store_false" if option.default else "store_true"}
    words = list(option.choices)
    if option.is_numeric:
        words.append("N")
    return {"type": _converter(option), "metavar": "|".join(words)} if words else None


def _help(name: str, option: Option) -> str:
    text = _TURNING_OFF[name] if option.default is True else _HELP.get(name, option.help)
    has_default = option.kinds == (float,) or (option.default is not True and option.default not in (None, 0))
    return in_own_words(worded(text)) + (f" (default: {option.default})" if has_default else "")


def add(parser: argparse.ArgumentParser, options: type) -> None:
    """Add a flag for each option that a word can express."""
    add_flag = functools.partial(
        parser.add_argument_group(_TITLES[options]).add_argument, default=argparse.SUPPRESS
    )
    for name, option in declared(options).items():
        if settings := _settings(name, option):
            add_flag(*_names(name, option), dest=name, help=_help(name, option), **settings)
        if name in _SHORTHANDS:
            names, value, text = _SHORTHANDS[name]
            add_flag(*names, dest=name, action="store_const", const=value, help=text)


@functools.cache
def _flags_by_option() -> dict[str, str]:
    found = {"chat_template": "--chat-template-file", "requantize": "--allow-requantize", "quant": "--quant"}
    found |= {"imatrix": "--imatrix", "base": "--base", "revision": "--revision"}
    for options in _TITLES:
        for name, option in declared(options).items():
            if _settings(name, option):
                found[name] = next(flag for flag in _names(name, option) if flag.startswith("--"))
    return found


def in_own_words(message: object) -> str:
    """Write an error or a warning with flags in place of the options that it names."""
    return wording_of(message).spelled(_as_flag)


def _as_flag(mention: Mention) -> str | None:
    flag, value = _flags_by_option().get(mention.option), (mention.value or "").strip("\"'")
    if flag and value == "False" and not flag.startswith("--no-"):
        return f"--no-{flag[2:]}" if flag in ("--mmproj", "--mmap", "--kv-unified") else f"{flag} off"
    return f"{flag} {value}" if flag and value not in ("", "True", "False") else flag
