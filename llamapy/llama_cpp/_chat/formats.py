"""The chat formats that have names.

Each spaces a prompt as llama-cpp-python does, so that a program's replies stay the same. But none drops a
message, and none adds long instructions of its own.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jinja2

from .._llama.sampling import stops_of
from .formatters import Jinja2ChatFormatter
from .handlers import ChatFormatterResponse, TemplateHandler

Frame = tuple[str, str]  # what comes before a message's text, and after it


@dataclass(frozen=True)
class _Format:
    """A format, which is also its own formatter."""

    system: Frame
    user: Frame
    assistant: Frame
    stop: str | None = None
    no_system: str = ""  # what a chat with no system message starts with
    after_system: Frame | None = None  # for a user's message that shares the system's turn
    opening: str | None = None  # of the reply, if that is not as for earlier ones

    @functools.cached_property
    def template(self) -> str:
        """The format as Jinja. llamapy folds in a role that a template refuses."""

        def case(condition: str, frame: Frame) -> str:
            before, after = map(json.dumps, frame)
            return f"{{% elif {condition} %}}{{{{ {before} + m.content + {after} }}}}"

        follows_system = "m.role == 'user' and not loop.first and loop.previtem.role == 'system'"
        cases = case(follows_system, self.after_system or self.user) + "".join(
            case(f"m.role == '{role}'", getattr(self, role)) for role in ("system", "user", "assistant")
        )
        opening = self.assistant[0].rstrip(" ") if self.opening is None else self.opening
        return (
            f"{{% if messages[0].role != 'system' %}}{{{{ {json.dumps(self.no_system)} }}}}{{% endif %}}"
            f"{{% for m in messages %}}{{% if false %}}{cases}"
            "{% else %}{{ raise_exception('this format has no role ' + m.role) }}{% endif %}{% endfor %}"
            f"{{% if add_generation_prompt %}}{{{{ {json.dumps(opening)} }}}}{{% endif %}}"
        )

    @property
    def handler(self) -> TemplateHandler:
        return TemplateHandler(self.template, tuple(stops_of(self.stop)))

    def __call__(self, messages: list[Any], **kwargs: Any) -> ChatFormatterResponse:
        prompt = Jinja2ChatFormatter(self.template, "", "")(messages=list(map(_as_text, messages))).prompt
        return ChatFormatterResponse(prompt, self.stop)


def _as_text(message: Mapping[str, Any]) -> dict[str, str]:
    content, role = message.get("content") or "", message["role"]
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    return {"role": role if role in ("system", "assistant") else "user", "content": text}


def _headed(header: str, end: str, **others: Any) -> _Format:
    system, user, assistant = ((header.format(role), end) for role in ("system", "user", "assistant"))
    return _Format(system, user, assistant, **others)


def _plain(user: str, assistant: str, end: str, **others: Any) -> _Format:
    return _Format(others.pop("system", ("", end)), (user, end), (assistant, end), **others)


_chatml = functools.partial(_headed, "<|im_start|>{}\n", "<|im_end|>\n", stop="<|im_end|>")
_TURN = "<|end_of_turn|>"

FORMATS = {
    "llama-2": _Format(
        ("[INST] <<SYS>>\n", "\n<</SYS>> "),
        ("<s>[INST]", "  [/INST]"),
        ("", " </s>"),
        no_system=" ",
        after_system=("", " [/INST]"),
    ),
    "llama-3": _headed("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", stop="<|eot_id|>"),
    "alpaca": _Format(
        ("", "\n\n"), ("### Instruction: ", "\n\n"), ("### Response: ", "</s>"), no_system="\n\n"
    ),
    "qwen": _chatml(
        stop="<|endoftext|>", no_system="<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    ),
    "vicuna": _Format(("", " "), ("USER: ", " "), ("ASSISTANT: ", "</s>")),
    "oasst_llama": _plain(
        "<|prompter|>",
        "<|assistant|>",
        "</s>",
        system=("[INST] <<SYS>>\n", "\n<</SYS>>\n\n"),
        no_system="[INST] <<SYS>>\n\n<</SYS>>\n\n",
    ),
    "baichuan-2": _plain("<reserved_106>", "<reserved_107>", ""),
    "baichuan": _plain("<reserved_102>", "<reserved_103>", ""),
    "openbuddy": _plain("User: ", "Assistant: ", "\n", system=("", "\n\n")),
    "redpajama-incite": _plain("<human>: ", "<bot>: ", "\n", stop="<human>", no_system="\n"),
    "snoozy": _plain("### Prompt: ", "### Response: ", "\n", stop="###"),
    "phind": _plain("### User Message: ", "### Assistant: ", "\n\n", system=("### System Prompt\n", "\n\n")),
    "intel": _plain("### User:\n", "### Assistant:\n", "\n", system=("### System:\n", "\n")),
    "open-orca": _plain("User: ", "Assistant: ", f"{_TURN}\n", stop=_TURN),
    "mistrallite": _Format(
        ("<|system|>", "</s>"),
        ("<|prompter|>", " </s>\n"),
        ("<|assistant|>", " "),
        no_system="<|system|></s>",
    ),
    "zephyr": _plain(
        "<|user|>\n\n",
        "<|assistant|>\n\n",
        "</s>\n",
        system=("<|system|>\n", "</s>\n"),
        stop="</s>",
        no_system="<|system|>\n</s>\n",
    ),
    "pygmalion": _plain(
        "<|user|>\n",
        "<|model|>\n",
        "\n\n",
        system=("<|system|>", "\n\n"),
        stop="\n",
        no_system="<|system|>\n\n",
    ),
    "chatml": _chatml(no_system="<|im_start|>system\n<|im_end|>\n"),
    "mistral-instruct": _Format(
        ("[INST] ", "\n\n"), ("[INST] ", " [/INST]"), ("", "</s>"), "</s>", after_system=("", " [/INST]")
    ),
    "chatglm3": _plain(
        "<|user|>\n ",
        "<|assistant|>\n ",
        "",
        system=("<|system|>\n", ""),
        stop="</s>",
        no_system="<|system|>\n",
        opening="<|assistant|>",
    ),
    "openchat": _plain(
        "GPT4 Correct User: \n",
        f"{_TURN}GPT4 Correct Assistant: \n",
        f"{_TURN}\n",
        system=("", f"{_TURN}{_TURN}\n"),
        stop=_TURN,
        no_system=f"{_TURN}{_TURN}\n",
    ),
    "saiga": _plain("<s>user\n", "<s>bot\n", "</s>", system=("<s>system\n", "</s>"), opening="<s>bot"),
    "gemma": _plain(
        "<start_of_turn>user\n",
        "<start_of_turn>model\n",
        "<end_of_turn>\n",
        system=("<start_of_turn>user\n", "\n\n"),
        stop="<end_of_turn>\n",
        after_system=("", "<end_of_turn>\n"),
    ),
}

format_llama2, format_llama3, format_alpaca = FORMATS["llama-2"], FORMATS["llama-3"], FORMATS["alpaca"]
format_qwen, format, format_oasst_llama = FORMATS["qwen"], FORMATS["vicuna"], FORMATS["oasst_llama"]
format_baichuan2, format_baichuan, format_phind = FORMATS["baichuan-2"], FORMATS["baichuan"], FORMATS["phind"]
format_openbuddy, format_redpajama_incite = FORMATS["openbuddy"], FORMATS["redpajama-incite"]
format_snoozy, format_intel, format_open_orca = FORMATS["snoozy"], FORMATS["intel"], FORMATS["open-orca"]
format_mistrallite, format_zephyr, format_gemma = FORMATS["mistrallite"], FORMATS["zephyr"], FORMATS["gemma"]
format_pygmalion, format_chatml, format_saiga = FORMATS["pygmalion"], FORMATS["chatml"], FORMATS["saiga"]
format_chatglm3, format_openchat = FORMATS["chatglm3"], FORMATS["openchat"]
format_mistral_instruct = FORMATS["mistral-instruct"]

CHATML_BOS_TOKEN, CHATML_EOS_TOKEN = "<s>", "<|im_end|>"
MISTRAL_INSTRUCT_BOS_TOKEN, MISTRAL_INSTRUCT_EOS_TOKEN = "<s>", "</s>"
CHATML_CHAT_TEMPLATE = _chatml().template
LLAMA3_INSTRUCT_CHAT_TEMPLATE = "{{ bos_token }}" + format_llama3.template
MISTRAL_INSTRUCT_CHAT_TEMPLATE = "{{ bos_token }}" + format_mistral_instruct.template
MIXTRAL_INSTRUCT_CHAT_TEMPLATE = MISTRAL_INSTRUCT_CHAT_TEMPLATE

chatml_function_calling = _chatml().handler
# Tools work under any template, so these need only the model's own.
functionary_chat_handler = functionary_v1_v2_chat_handler = TemplateHandler(
    None, fallback=CHATML_CHAT_TEMPLATE
)


def guess_chat_format_from_gguf_metadata(metadata: Mapping[str, str]) -> str | None:
    """Name the format that writes a sample chat as the file's template does, among the three commonest."""

    def sample(template: str) -> str:
        chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
        return Jinja2ChatFormatter(template, "</s>", "")(messages=chat).prompt

    known = {
        sample(CHATML_CHAT_TEMPLATE): "chatml",
        sample(MISTRAL_INSTRUCT_CHAT_TEMPLATE): "mistral-instruct",
        sample(LLAMA3_INSTRUCT_CHAT_TEMPLATE): "llama-3",
    }
    try:
        return known.get(sample(metadata.get("tokenizer.chat_template", "")))
    except (jinja2.TemplateError, ValueError):
        return None


__all__ = ["chatml_function_calling", "guess_chat_format_from_gguf_metadata"]
__all__ += [
    name
    for name in list(globals())
    if name.startswith(("format", "functionary")) or name.endswith(("_CHAT_TEMPLATE", "OS_TOKEN"))
]
