"""The options of a chat, and from all of a request's options, what its reply may hold."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from typing_extensions import TypedDict

from .._grammar import sources
from .._grammar.form import Format
from .._grammar.schemas.json_rules import blame, json_rule
from .._grammar.schemas.schema import Schema
from .._reply.parser import Syntax
from .._reply.planning import Answer, Demands, guidance
from .._reply.spec import ReplyOptions, ReplySpec, SchemaOption
from .._util.errors import GrammarError, TemplateError
from .._util.options import Option, texts
from .._util.wording import worded
from .chat import Chat
from .encoder import Encoder
from .formats.learn_thinking import Effort
from .tools import Tool

_CONSTRAINTS = ("schema", "regex", "grammar")
_RAW = Format()
_UNREAD = "this chat template writes tool calls in a form that could not be learned"


class ChatOptions(TypedDict, total=False):
    tools: Annotated[
        Sequence[Tool] | None,
        Option(None, "Typed functions, or definitions as OpenAI, Anthropic or MCP write them."),
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any],
        Option("auto", '"auto", "none", "required", or the name of the tool to call.'),
    ]
    parallel_tool_calls: Annotated[bool, Option(True, "Allow several calls in one reply.")]
    prefill: Annotated[bool, Option(False, "Continue the last message, which is the assistant's.")]
    reasoning_effort: Annotated[
        Effort | None,
        Option(None, "How hard a model that can think does so. By default, as its template has it."),
    ]
    template_vars: Annotated[Mapping[str, Any] | None, Option(None, "Variables for the chat template.")]


class PromptOptions(ChatOptions, ReplyOptions, SchemaOption, total=False):
    pass


def reply_spec(
    encoder: Encoder, chat: Chat | None, tokens: list[int], options: PromptOptions, forces: bool
) -> ReplySpec:
    """Plan a reply from its request's options. Raises `ValueError` and `GrammarError`."""
    choice = options["tool_choice"]
    offered, must_call = _tool_choice(chat.tools if chat else [], choice)
    has_unread_calls = bool(chat and offered and not chat.form.calls)
    if has_unread_calls:
        if must_call:
            raise TemplateError(worded("`tool_choice` cannot be honoured: {}", _UNREAD))
        warnings.warn(f"{_UNREAD}, so they will stay in the reply's text", stacklevel=2)
        offered = []
    given = [name for name in _CONSTRAINTS if options.get(name) is not None]
    if offered and given != ["schema"]:
        given.append("tools")
    if len(given) > 1:
        raise ValueError(worded("`{}` and `{}` each decide the form of the reply; give only one", *given))
    schema = None if options["schema"] is None else Schema(options["schema"])
    answer = _answer(encoder, options, schema)
    prefill = chat.prefill if chat else ""
    if prefill and answer and not must_call:
        offered = []  # the answer has begun

    form, start = (chat.form, chat.start_of_reply(tokens)) if chat else (_RAW, "text")
    is_held = bool(answer or must_call)
    if is_held and form.thought and not form.thought.usual and start != "thought":
        form = replace(form, thought=None)
    kind: Literal["free", "json", "exact"] = (
        "free" if must_call or not answer else "json" if schema else "exact"
    )
    syntax = Syntax(
        stops=texts("stop string", () if options["stop"] is None else options["stop"]),
        form=form,
        start=start,
        tools={tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in offered},
        parallel_calls=options["parallel_tool_calls"]
        and (choice in ("auto", "required") or _is_list(choice)),
        answer=kind,
        control=() if has_unread_calls else encoder.vocab.control,
        drop_space=bool(chat) and not is_held and start in ("header", "answer") and encoder.vocab.adds_space,
    )
    budget = options["reasoning_budget"]
    if chat and (budget is None or chat.reasoning_budget == 0):  # a budget never turns thinking on
        budget = chat.reasoning_budget
    demands = Demands(answer, must_call, budget, prefill)
    try:
        return ReplySpec(syntax, guidance(lambda: encoder.lexicon, syntax, demands, forces), schema)
    except GrammarError as error:
        raise GrammarError((schema and blame(schema.enforced)) or str(error)) from None


def _answer(encoder: Encoder, options: PromptOptions, schema: Schema | None) -> Answer | None:
    if schema:
        return partial(json_rule, schema=schema.enforced)
    if options["regex"] is not None:
        return partial(sources.from_regex, pattern=options["regex"])
    if options["grammar"] is not None:
        vocab = encoder.vocab
        return partial(sources.from_gbnf, source=options["grammar"], find_token=vocab.find, ends=vocab.eog)
    return None


def _tool_choice(
    tools: list[dict[str, Any]], choice: str | Mapping[str, Any]
) -> tuple[list[dict[str, Any]], bool]:
    """Return the tools that the reply may call, and whether it must."""
    if choice in ("auto", "none"):
        return tools if choice == "auto" else [], False
    names = [tool["function"]["name"] for tool in tools]
    wanted, must_call = names if choice == "required" else [_name(choice)], True
    if isinstance(choice, Mapping) and _is_list(choice):
        allowed = choice.get("allowed_tools", choice)
        if not isinstance(allowed, Mapping) or allowed.get("mode") not in ("auto", "required"):
            raise ValueError(
                worded('`tool_choice` needs the mode "auto" or "required" beside its allowed tools')
            )
        wanted, must_call = list(map(_name, allowed.get("tools") or ())), allowed["mode"] == "required"
    if (must_call and not wanted) or not all(name in names for name in wanted):
        raise ValueError(worded("`tool_choice` is {!r}, but the tools are {}", choice, names))
    return [tool for tool in tools if tool["function"]["name"] in wanted], must_call


def _is_list(choice: str | Mapping[str, Any]) -> bool:
    """Tell whether it allows some of the tools, as OpenAI writes that. The prompt still shows them all."""
    return isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"


def _name(choice: object) -> object:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
    return function.get("name") if isinstance(function, Mapping) else None
