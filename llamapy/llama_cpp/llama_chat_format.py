"""Chat formats by name, as templates, and the handlers that name a template or a projector."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from . import _hub


@dataclass(frozen=True)
class ChatFormat:
    """A template, and its stop strings.

    None is the file's own template. `stop` ends a reply under a model whose tokens do not.
    """

    template: str | None
    stop: tuple[str, ...] = ()


# So that a system message which has become a user's is joined to the next.
_NO_REPEATS = "{% if not loop.first and loop.previtem.role == m.role %}{{ raise_exception('a repeat') }}"


def _turns(stop: str, start: str = "", **frames: tuple[str, str]) -> ChatFormat:
    """Make a template that puts each role's text between two strings.

    The library folds in a role that it lacks.
    """
    opening = json.dumps(frames["assistant"][0].rstrip(" "))
    first_case = "{% if false %}" if "system" in frames else _NO_REPEATS
    cases = "".join(
        f"{{% elif m.role == '{role}' %}}{{{{ {json.dumps(before)} + m.content + {json.dumps(after)} }}}}"
        for role, (before, after) in frames.items()
    )
    return ChatFormat(
        f"{start}{{% for m in messages %}}{first_case}{cases}"
        "{% else %}{{ raise_exception('this format has no role ' + m.role) }}{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}",
        (stop,),
    )


def _headed(header: str, end: str, start: str = "") -> ChatFormat:
    frames = {role: (header.format(role), end) for role in ("system", "user", "assistant")}
    return _turns(end.strip(), start, **frames)


_BOS = "{{ bos_token }}"
_CHATML = _headed("<|im_start|>{}\n", "<|im_end|>\n")
_LLAMA_2 = (
    "{% for m in messages %}{% if m.role == 'system' %}"
    "{{ bos_token + '[INST] <<SYS>>\\n' + m.content + '\\n<</SYS>>\\n\\n' }}"
    "{% elif m.role == 'user' %}"
    "{% if loop.first or loop.previtem.role != 'system' %}{{ bos_token + '[INST] ' }}{% endif %}"
    "{{ m.content + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content + ' ' + eos_token }}"
    "{% else %}{{ raise_exception('this format has no role ' + m.role) }}{% endif %}{% endfor %}"
)
FORMATS = {
    **dict.fromkeys(("chatml", "chatml-function-calling", "qwen"), _CHATML),
    "llama-2": ChatFormat(_LLAMA_2),
    "llama-3": _headed("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", _BOS),
    "zephyr": _headed("<|{}|>\n", "</s>\n", _BOS),
    "mistral-instruct": _turns("</s>", _BOS, user=("[INST] ", " [/INST]"), assistant=("", "</s>")),
    "gemma": _turns(
        "<end_of_turn>",
        _BOS,
        user=("<start_of_turn>user\n", "<end_of_turn>\n"),
        assistant=("<start_of_turn>model\n", "<end_of_turn>\n"),
    ),
    "vicuna": _turns("</s>", _BOS, system=("", " "), user=("USER: ", " "), assistant=("ASSISTANT: ", "</s>")),
    "alpaca": _turns(
        "### Instruction:",
        _BOS,
        system=("", "\n\n"),
        user=("### Instruction:\n", "\n\n"),
        assistant=("### Response:\n", "\n\n"),
    ),
    "openchat": _turns(
        "<|end_of_turn|>",
        _BOS,
        system=("", "<|end_of_turn|>"),
        user=("GPT4 Correct User: ", "<|end_of_turn|>"),
        assistant=("GPT4 Correct Assistant: ", "<|end_of_turn|>"),
    ),
}


class Jinja2ChatFormatter:
    def __init__(
        self,
        template: str,
        eos_token: str,
        bos_token: str,
        add_generation_prompt: bool = True,
        stop_token_ids: list[int] | None = None,
    ) -> None:
        if not add_generation_prompt:
            raise ValueError("add_generation_prompt=False is not supported")
        self.stop_token_ids = stop_token_ids or []
        names = (
            f"{{% set eos_token = {json.dumps(eos_token)} %}}{{% set bos_token = {json.dumps(bos_token)} %}}"
        )
        self.format = ChatFormat(names + template, (eos_token,) if eos_token else ())

    def to_chat_handler(self) -> Self:
        return self


class Llava15ChatHandler:
    """Names a projector. The prompt comes from the model's own template, whatever the handler's family."""

    def __init__(self, clip_model_path: str, verbose: bool = True, use_gpu: bool = True) -> None:
        if not Path(clip_model_path).exists():
            raise ValueError(f"Clip model path does not exist: {clip_model_path}")
        self.clip_model_path, self.use_gpu = clip_model_path, use_gpu

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str,
        local_dir: str | None = None,
        local_dir_use_symlinks: object = None,
        cache_dir: str | None = None,
        **kwargs: Any,
    ) -> Self:
        return cls(_hub.download(repo_id, filename, local_dir=local_dir, cache_dir=cache_dir), **kwargs)


Llava16ChatHandler = NanoLlavaChatHandler = MoondreamChatHandler = ObsidianChatHandler = Llava15ChatHandler
Llama3VisionAlphaChatHandler = Llama3VisionAlpha = MiniCPMv26ChatHandler = Llava15ChatHandler
Qwen25VLChatHandler = Gemma4ChatHandler = MTMDChatHandler = Llava15ChatHandler
