"""What cannot be learned from a template, because its model writes it and the template does not.

All that is particular to a family of models is in the tables here.
"""

from __future__ import annotations

import re
from dataclasses import replace

from ..._grammar.form import ARGUMENTS, NAME, PYTHON, CallForm, Format, Pairs, Thought
from ..._grammar.symbols import Symbols

# Thoughts that a template only strips from earlier replies, or asks for in its system prompt.
_THOUGHTS = (
    Thought("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Thought("[THINK]", "[/THINK]"),  # Mistral
    Thought("◁think▷", "◁/think▷"),  # Kimi
)
_THOUGHT_CLOSER = re.compile(r"</((?:\w+:)?(?:think|thought|reason)\w*)>")

GENERIC = CallForm(f'<tool_call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</tool_call>')
RESULT_TAGS = "<tool_response>\n", "\n</tool_response>"

# For templates that show tools but write no calls, by a sign in their source.
_UNWRITTEN = {
    "<tool_call>": GENERIC,
    "List of tools: ": CallForm(  # LFM2
        NAME + ARGUMENTS,
        lead="<|tool_call_start|>[",
        between=", ",
        tail="]<|tool_call_end|>",
        pairs=Pairs("(", "=", "=", ", ", ")", "()", "quoted"),
        notation=PYTHON,
    ),
    "<|tool_call|>": CallForm(  # Granite 3
        f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}', lead="<|tool_call|>[", between=", ", tail="]"
    ),
}

_LLAMA = f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}'
_LLAMA_TYPED = f'{{"type": "function", {_LLAMA[1:]}'
# Further shapes of calls, by the template's own.
_OTHER_SHAPES = {
    _LLAMA: (_LLAMA_TYPED, f"<|python_tag|>{_LLAMA}", f"<|python_tag|>{_LLAMA_TYPED}"),
    f" to=functions.{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}": tuple(  # gpt-oss
        f"{header}{kind}<|message|>{ARGUMENTS}"
        for header in (
            f"<|channel|>commentary to=functions.{NAME}",
            f"<|channel|>analysis to=functions.{NAME}",
            f" to=functions.{NAME}<|channel|>commentary",
        )
        for kind in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
    ),
}
# Further headers of text, by the template's own.
_OTHER_TEXT_OPENERS = {
    "<|channel|>final<|message|>": (  # gpt-oss
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
    )
}

# Every marker above, since the template need not hold it.
MARKERS = repr([_THOUGHTS, "<think></think>", RESULT_TAGS, _UNWRITTEN, _OTHER_SHAPES, _OTHER_TEXT_OPENERS])


def thought(source: str, symbols: Symbols) -> Thought:
    """Guess the markers of a thought, for a template that writes none. Any model may open with <think>."""
    found = next((each for each in _THOUGHTS if each.closer.strip() in source), None)
    if not found:
        closer = _THOUGHT_CLOSER.search(source)
        name = closer[1] if closer else "think"
        found = Thought(f"<{name}>", f"</{name}>", "\n\n", usual=f"{name}>" in source)
    return replace(found, opener=symbols.encode(found.opener), closer=symbols.encode(found.closer))


def unwritten_calls(source: str) -> CallForm | None:
    return next((form for sign, form in _UNWRITTEN.items() if sign in source), None)


def with_calls(form: Format, call: CallForm) -> Format:
    encode = form.symbols.encode
    return replace(
        form, calls=(replace(call, shape=encode(call.shape), lead=encode(call.lead), tail=encode(call.tail)),)
    )


def with_variants(form: Format) -> Format:
    symbols, own = form.symbols, form.calls[0]
    start, _, end = own.shape.partition(ARGUMENTS)
    matching = (
        shapes
        for known, shapes in _OTHER_SHAPES.items()
        if known.startswith(symbols.spell(start) + ARGUMENTS)
    )
    shapes = [symbols.encode(shape).partition(ARGUMENTS)[0] + ARGUMENTS + end for shape in next(matching, ())]
    between = own.between if own.several else "; "  # Llama 3 writes several calls, though its template cannot
    others = [replace(own, shape=shape, between=between) for shape in dict.fromkeys([own.shape, *shapes])]
    openers = [
        other for each in form.text_openers for other in _OTHER_TEXT_OPENERS.get(symbols.spell(each), ())
    ]
    return replace(
        form,
        calls=tuple(others) if others[1:] else form.calls,
        text_openers=(*form.text_openers, *map(symbols.encode, openers)),
    )
