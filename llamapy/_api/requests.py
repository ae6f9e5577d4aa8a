"""The options of a generation, and the checks that make a request of them and a prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from .._errors import ContextFullError
from .._loop.generation import Request
from .._options import INT32_MAX, Option, texts
from .._safe.sampler import SamplerHandle, SamplingOptions
from .._text import grammar, schema
from .._text.reply import THINK, Syntax
from .._text.tools import Tool
from .prompts import Chat, Prompts

if TYPE_CHECKING:
    from .._loop.constraint import Constraint

_CONSTRAINTS = ("schema", "regex", "grammar")
_PROMPT_TAIL = 8  # tokens, enough to hold "<think>" and the white space after it


class GenerateOptions(SamplingOptions, total=False):
    """The keyword arguments of `Context.generate` and its relatives."""

    max_tokens: Annotated[
        int | None,
        Option(None, "The longest reply. By default, until the model stops or the context is full."),
    ]
    stop: Annotated[str | Sequence[str] | None, Option(None, "Strings that end the reply, and are left out.")]
    logprobs: Annotated[
        int | None, Option(None, "Report each token's log-probability, and this many of the likeliest.")
    ]
    cache_prompt: Annotated[
        bool, Option(True, "Start from cached tokens, and leave these for later requests.")
    ]
    schema: Annotated[
        Mapping[str, Any] | type | None,
        Option(None, "A JSON Schema or pydantic class that the reply must fit."),
    ]
    regex: Annotated[str | None, Option(None, "A regular expression that the whole reply must match.")]
    grammar: Annotated[str | None, Option(None, "A GBNF grammar that the reply must follow.")]
    tools: Annotated[Sequence[Tool] | None, Option(None, "OpenAI-style definitions, or typed functions.")]
    tool_choice: Annotated[
        str | Mapping[str, Any],
        Option("auto", '"auto", "none", "required", or the name of the tool to call.'),
    ]
    template_vars: Annotated[
        Mapping[str, Any] | None, Option(None, "Variables for the chat template, such as enable_thinking.")
    ]


def check_fits(tokens: int, limit: int, what: str = "prompt") -> None:
    if tokens > limit:
        raise ContextFullError(f"the {what} has {tokens} tokens, but the context holds {limit}")


def make_request(
    prompts: Prompts, prompt: list[int] | Chat, options: GenerateOptions, limit: int, shift: bool
) -> Request:
    """`limit` is the longest sequence. Raises `ContextFullError`, `TemplateError` and `GrammarError`."""
    chat = prompt if isinstance(prompt, Chat) else None
    if chat:
        chat.offer(options["tools"], options["template_vars"])
    elif options["tools"] or options["template_vars"]:
        raise ValueError("tools and template_vars need a prompt of messages, for the template to render")
    offered, required = _tool_choice(chat.tools if chat else [], options["tool_choice"])
    form = chat.template.tool_format() if chat and offered else None

    max_tokens = options["max_tokens"]
    if shift:
        tokens, keep = _shifted(prompts, prompt, limit, max_tokens)
    else:
        tokens, keep = prompt.tokens() if isinstance(prompt, Chat) else prompt, None
    if not tokens:
        raise ValueError("the prompt is empty")
    check_fits(len(tokens), limit)

    tail = b"".join(map(prompts.vocab.piece, tokens[-_PROMPT_TAIL:]))
    thinking = bool(chat) and tail.rstrip().endswith(THINK.encode())
    rules, parse = _rules(prompts, options, bool(offered))
    if form and required:
        controls = {marker: prompts.controls[marker] for marker in form.markers if marker in prompts.controls}
        rules = grammar.from_tools(offered, form, controls)
    stops = texts("stop", () if options["stop"] is None else options["stop"])
    if rules and (stops or options["ignore_eos"]):
        raise ValueError(
            "a constrained reply ends when it is complete, so it takes neither stop nor ignore_eos"
        )
    free_chat = bool(chat) and not rules
    names = {tool["function"]["name"] for tool in offered}
    return Request(
        prompt=tokens,
        # A context that shifts never fills, so something else must end a model that rambles.
        max_tokens=(limit if shift else INT32_MAX) if max_tokens is None else max_tokens,
        syntax=Syntax(stops, free_chat, thinking, form, names, free_chat and prompts.vocab.adds_space),
        constraint=_constraint(prompts, rules, thinking) if rules else None,
        parse=parse,
        logprobs=options["logprobs"],
        cache_prompt=options["cache_prompt"],
        keep=keep,
        sampler=SamplerHandle(prompts.vocab, options, limit),
    )


def _shifted(
    prompts: Prompts, prompt: list[int] | Chat, limit: int, max_tokens: int | None
) -> tuple[list[int], int]:
    """The prompt, cut to leave room for a reply, and how many of its leading tokens must always stay."""
    room = limit - min(limit // 4, limit if max_tokens is None else max_tokens)
    if isinstance(prompt, Chat):
        tokens, keep = prompt.shifted(room)
    else:
        tokens, keep = prompt, int(prompt[:1] == [prompts.vocab.special["bos"]])
        if len(tokens) > limit:
            tokens = tokens[:keep] + tokens[len(tokens) - (room - keep) :]
    check_fits(keep + 2, limit, "system prompt, with the least room to shift,")
    return tokens, keep


def _tool_choice(
    tools: list[dict[str, Any]], choice: str | Mapping[str, Any]
) -> tuple[list[dict[str, Any]], bool]:
    """The tools that the reply may call, and whether it must."""
    if choice in ("auto", "none"):
        return tools if choice == "auto" else [], False
    function = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
    name = function.get("name") if isinstance(function, Mapping) else None
    chosen = tools if choice == "required" else [tool for tool in tools if tool["function"]["name"] == name]
    if not chosen:
        raise ValueError(
            f"tool_choice is {choice!r}, but the tools are {[t['function']['name'] for t in tools]}"
        )
    return chosen, True


def _rules(
    prompts: Prompts, options: GenerateOptions, with_tools: bool
) -> tuple[str | None, Callable[[str], Any] | None]:
    given = [name for name in _CONSTRAINTS if dict(options)[name] is not None] + ["tools"] * with_tools
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} each decide the form of the reply; give only one")
    if options["schema"] is not None:
        checked, parse = schema.resolve(options["schema"])
        return grammar.from_schema(checked), parse
    if options["regex"] is not None:
        return grammar.from_regex(options["regex"]), None
    return (
        None
        if options["grammar"] is None
        else grammar.from_gbnf(options["grammar"], prompts.vocab.find, prompts.vocab.eog)
    ), None


def _constraint(prompts: Prompts, rules: str, thinking: bool) -> "Constraint":
    from .._loop.constraint import Constraint  # llguidance is loaded only by those who use it

    return Constraint(prompts.lexicon, grammar.whole(rules, thinking, prompts.controls))
