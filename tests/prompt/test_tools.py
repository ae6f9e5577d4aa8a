from typing import Literal

import jsonschema
import pytest
from helpers import TEMPLATES, user

import llamapy
from llamapy import ToolCall

# None of trl's templates writes calls as a list, as Mistral 7B v0.3 and Nemo do.
TEMPLATES = TEMPLATES | {
    "mistral_list": "{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for turn in messages %}"
    "{% if turn.tool_calls %}[TOOL_CALLS] {{ turn.tool_calls | map(attribute='function') | list | tojson }}"
    "{% else %}[INST] {{ turn.content }}[/INST]{% endif %}"
    "{% endfor %}"
}
FAMILIES = {
    "qwen2_5": (
        "<tool_call>",
        b'\n{"name": "weather", ',
        b'"arguments": {"city": "Oslo"}}\n',
        "</tool_call>",
    ),
    "llama3_1": ("<|python_tag|>", b'{"name": "weather", ', b'"parameters": {"city": "Oslo"}}'),
    "mistral_list": ("[TOOL_CALLS]", b'[{"name": "weather", ', b'"arguments": {"city": "Oslo"}}]'),
    "mistral_medium_3_5": ("[TOOL_CALLS]", b"weather", "[ARGS]", b'{"city": "Oslo"}'),
}
MARKERS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>")


def weather(city: Literal["Oslo", "Lima"], metric: bool = True) -> str:
    """Today's weather in a city."""
    return "rain"


def clock() -> str:
    """The time."""
    return "noon"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_parsed_and_goes_back_into_the_conversation(reciting, family):
    context = reciting(*FAMILIES[family], markers=MARKERS, template=TEMPLATES[family], n_ctx=4096)
    options = {"tools": [weather, clock], "temperature": 0}
    reply, chunks = context.generate(user("Rain?"), **options), list(context.stream(user("Rain?"), **options))
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert reply.tool_calls == chunks[-1].tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    assert not any(chunk.text for chunk in chunks)

    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "rain"}
    again = context.generate([*user("Rain?"), reply.message, result], tool_choice="none", **options)
    assert (again.tool_calls, again.finish_reason) == ([], "stop")
    assert again.usage.prompt_tokens > reply.usage.prompt_tokens + len('"city": "Oslo"')


@pytest.mark.parametrize("markers", [(), MARKERS], ids=["text", "control"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_fits_its_schema_even_from_random_weights(tiny_file, family, markers):
    model = llamapy.Model(tiny_file(markers=markers, n_ctx=4096), chat_template=TEMPLATES[family])
    context, tools, names = model.context(), [weather, clock], set()
    schemas = {
        "weather": {"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]},
        "clock": {"const": {}},
    }
    for seed in range(12):
        reply = context.generate(user("a"), tools=tools, tool_choice="required", seed=seed, temperature=9)
        (call,) = reply.tool_calls
        jsonschema.validate(call.arguments, schemas[call.name])
        names.add(call.name)
    assert names == {"weather", "clock"}
    for choice in ("clock", {"type": "function", "function": {"name": "clock"}}):
        assert context.generate(user("a"), tools=tools, tool_choice=choice).tool_calls == [
            ToolCall("clock", {})
        ]
    cut = context.generate(user("a"), tools=tools, tool_choice="weather", max_tokens=5)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")


def test_a_function_is_shown_as_its_definition(path):
    model = llamapy.Model(path, chat_template=TEMPLATES["qwen2_5"])
    properties = {
        "city": {"enum": ["Oslo", "Lima"], "type": "string"},
        "metric": {"default": True, "type": "boolean"},
    }
    parameters = {
        "additionalProperties": False,
        "properties": properties,
        "required": ["city"],
        "type": "object",
    }
    function = {"name": "weather", "description": "Today's weather in a city.", "parameters": parameters}
    forms = (weather, function, {"type": "function", "function": function})
    first, *others = (model.chat_tokens(user("a"), [form]) for form in forms)
    assert others == [first, first]


@pytest.mark.parametrize("markers", [(), MARKERS], ids=["text", "control"])
def test_reasoning_is_separated(reciting, markers):
    opener, closer = ("<think>", "</think>") if markers else (b"<think>", b"</think>")
    context = reciting(opener, b"\nhm\n", closer, b"\n\n", b"42", markers=markers)
    reply, chunks = context.generate(user("a"), temperature=0), list(context.stream(user("a"), temperature=0))
    assert (reply.reasoning, reply.text) == ("hm", "42")
    assert ("".join(c.reasoning for c in chunks), "".join(c.text for c in chunks)) == ("hm", "42")

    # The prompt opens the thought, and the constraint waits for its end.
    template = "{{ messages[0].content }}<think>\n"
    context = reciting(b"hm", closer, b"\n\n", b"42", markers=markers, template=template)
    reply = context.generate(user("a"), temperature=0, schema={"const": 7})
    assert (reply.reasoning, reply.parsed) == ("hm", 7)


@pytest.mark.parametrize(
    ("template", "options", "error", "reason"),
    [
        ("smollm2", {}, llamapy.TemplateError, "ignores tools"),
        ("mistral_v3", {}, llamapy.TemplateError, "ignores tools"),
        ("qwen3_coder", {}, llamapy.TemplateError, "not in the Hermes, Llama 3 or Mistral format"),
        ("qwen2_5", {"tool_choice": "other"}, ValueError, "tools are \\['weather'\\]"),
        ("qwen2_5", {"tools": None, "tool_choice": "required"}, ValueError, "tools are \\[\\]"),
        ("qwen2_5", {"tools": [clock, clock]}, ValueError, "same name"),
        ("qwen2_5", {"tools": [lambda: 1]}, ValueError, "needs a name"),
        ("qwen2_5", {"tools": [5]}, TypeError, "definition or a function"),
        ("qwen2_5", {"regex": "a"}, ValueError, "give only one"),
    ],
)
def test_refusals(path, template, options, error, reason):
    context = llamapy.Model(path, chat_template=TEMPLATES[template]).context(n_ctx=4096)
    with pytest.raises(error, match=reason):
        context.generate(user("a"), **{"tools": [weather]} | options)


def test_tools_need_messages(context):
    with pytest.raises(ValueError, match="prompt of messages"):
        context.generate("a", tools=[weather])
