"""Tools and reasoning through the real engine, on models that say a given text and on random ones."""

import asyncio
import json
from datetime import date
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from helpers import user
from serving import actor
from templates import EVERY, FAMILIES, VOCABULARIES, calling, rendered, saying, tool, written

import llamapy
from llamapy import ToolCall

ASK = user("Go.")
OSLO, NOON = ToolCall("weather", {"city": "Oslo", "metric": False}), ToolCall("clock", {})
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "metric": false}}\n</tool_call>'
HERMES_CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def weather(city: Literal["Oslo", "Lima"], metric: bool = True) -> str:
    """Today's weather in a city."""
    return "rain"


def clock() -> str:
    """The time."""
    return "noon"


TOOLS = [weather, clock]


@pytest.fixture
def reply(tmp_path):
    """The completion of a model that tries to say `text`, which must be the same when it is streamed."""

    def generate(template, text, messages=ASK, vocabulary="control", **options):
        shaping = {key: options[key] for key in ("tools", "template_vars", "prefill") if key in options}
        model = saying(
            tmp_path / "m.gguf", EVERY[template], (messages, text), vocabulary=vocabulary, **shaping
        )
        options = {"temperature": 0, "max_tokens": 600} | options
        with model, model.context() as context:
            whole, chunks = context.generate(messages, **options), list(context.stream(messages, **options))
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert "".join(chunk.reasoning for chunk in chunks) == (whole.reasoning or "")
        assert chunks[-1].tool_calls == whole.tool_calls
        return whole

    return generate


@pytest.mark.one_engine
@pytest.mark.parametrize("vocabulary", ["control", "added"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_its_result_and_a_second_turn(tmp_path, family, vocabulary):
    source, path = EVERY[family], tmp_path / "model.gguf"
    with saying(path, source, (ASK, "a"), vocabulary=vocabulary) as model:
        calls = [OSLO, NOON] if model.reply_format.parallel_tool_calls else [OSLO]
        first = calling(*((call.name, call.arguments) for call in calls), reasoning_content="Hm.")
        second = {"role": "assistant", "content": "Rain.", "reasoning_content": "So."}
        definitions = llamapy._prompt.tools.definitions(TOOLS)
        texts = [written(model, each, definitions)[1] for each in (first, second)]
    thinks = ["Hm." in texts[0], "So." in texts[1]]
    results = [{"role": "tool", "content": {"sky": "rain " * 30}} for _ in calls]
    history = [*ASK, first | {"reasoning_content": "Hm." if thinks[0] else None}, *results]

    model = saying(path, source, (ASK, texts[0]), (history, texts[1]), vocabulary=vocabulary, tools=TOOLS)
    context, options = model.context(), {"tools": TOOLS, "temperature": 0, "max_tokens": 500}
    with context.stream(ASK, **options) as stream:
        chunks = list(stream)
    made = stream.completion
    assert (made.tool_calls, made.text, made.finish_reason) == (calls, "", "tool_calls")
    assert made.reasoning == ("Hm." if thinks[0] else None)
    deltas = [delta for chunk in chunks for delta in chunk.tool_call_deltas]
    assert [(delta.name, delta.id) for delta in deltas if delta.id] == [
        (c.name, c.id) for c in made.tool_calls
    ]
    assert json.loads("".join(delta.arguments for delta in deltas if delta.index == 0)) == OSLO.arguments
    assert sum(delta.index == 0 for delta in deltas) > 1 or family == "name_last"

    results = [each | {"tool_call_id": call.id} for each, call in zip(results, made.tool_calls, strict=True)]
    answer = context.generate([*ASK, made.message, *results], **options)
    assert (answer.text, answer.reasoning, answer.finish_reason) == (
        "Rain.",
        "So." if thinks[1] else None,
        "stop",
    )
    assert model.chat_tokens([*ASK, made.message, *results, answer.message, *ASK], TOOLS)


SPACES = [*(3 + ord(each) for each in " \t\r\n"), 261]  # the tokens of white space
LIMITED = [
    tool(
        "plan",
        ["day", "code", "size"],
        day={"type": "string", "format": "date"},
        code={"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
        size={"type": "integer", "minimum": 3, "maximum": 9},
        note={
            "anyOf": [
                {"type": "string", "minLength": 5, "maxLength": 6, "pattern": "^[a-c ]*$"},
                {"type": "null"},
            ]
        },
        mode={"enum": ["1", 2, None, "it's"]},
        flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        point={
            "type": "object",
            "properties": {"x": {"enum": [0.5, 1]}, "unit": {"const": "cm"}, "on": {"type": "boolean"}},
            "required": ["unit"],
        },
    ),
    tool("plan_b"),
]


@pytest.mark.one_engine
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("family", [*FAMILIES, "smollm2", "lfm2", "qwen3_coder_v2", "numbered", "attributes"])
def test_required_calls_fit_their_schemas_even_from_random_weights(tiny_file, family, vocabulary):
    model = llamapy.Model(tiny_file(n_ctx=8192, **VOCABULARIES[vocabulary]), chat_template=EVERY[family])
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in LIMITED}
    options = {"tools": LIMITED, "tool_choice": "required", "temperature": 50, "reasoning_budget": 3}
    requests = [llamapy.Request(ASK, seed=seed, parallel_tool_calls=seed > 3) for seed in range(10)]
    requests += [llamapy.Request(ASK, seed=0, tool_choice=name) for name in schemas]  # chance may miss one
    options["logit_bias"] = dict.fromkeys(SPACES, -150)  # or most of a call would be spaces
    replies = list(model.context().generate_many(requests, top_k=0, top_p=1, min_p=0, **options))
    assert all(each.finish_reason == "tool_calls" and not each.text for each in replies)
    assert all(len(each.tool_calls) == 1 for each in replies[:4])
    calls = [call for each in replies for call in each.tool_calls]
    assert {call.name for call in calls} == schemas.keys()
    for call in calls:
        schema = schemas[call.name] | {"additionalProperties": False}
        jsonschema.validate(call.arguments, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen2_5", 'So:<tool_call>\n{"name": "nonesuch", "arguments": {"city": 5}}\n</tool_call>'),
        ("qwen3_coder", "So:\n<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>"),
        ("gptoss", "<|channel|>commentary to=functions.nonesuch <|constrain|>json<|message|>{}"),
        ("llama3_1", '<|python_tag|>{"name": "weather", "parameters": null}'),
    ],
)
def test_a_call_that_starts_is_valid(reply, family, text, vocabulary):
    made = reply(family, text, tools=TOOLS, vocabulary=vocabulary, logit_bias=dict.fromkeys(SPACES, -1))
    (call,) = made.tool_calls
    assert call.run(TOOLS) in ("rain", "noon")
    assert made.text == ("So:" if text.startswith("So:") else "")


def test_prose_between_calls_and_one_call_only(reply):
    text = f"First.\n{HERMES}\nThen.\n{HERMES_CLOCK}\n"
    made = reply("qwen2_5", text, tools=TOOLS)
    assert (made.text, made.tool_calls) == ("First.\n\nThen.", [OSLO, NOON])
    made = reply("qwen2_5", text, tools=TOOLS, parallel_tool_calls=False)
    assert (made.text, made.tool_calls, made.finish_reason) == ("First.", [OSLO], "tool_calls")
    both = f"{HERMES}\n{HERMES_CLOCK}"
    assert reply("qwen2_5", both, tools=TOOLS, tool_choice="required").tool_calls == [OSLO, NOON]
    assert reply("qwen2_5", both, tools=TOOLS, tool_choice="weather").tool_calls == [OSLO]
    choice = {"type": "function", "function": {"name": "clock"}}
    assert reply("qwen2_5", both, tools=TOOLS, tool_choice=choice).tool_calls == [NOON]
    assert reply("qwen2_5", HERMES, tools=TOOLS, tool_choice="none").tool_calls == []


def test_a_call_that_is_cut_short_stays_text(reply):
    made = reply("qwen2_5", HERMES, tools=TOOLS, max_tokens=45)
    assert (made.tool_calls, made.finish_reason) == ([], "length")
    assert len(made.text) > 45 and HERMES.startswith(made.text)


def test_a_call_in_a_thought_counts_only_if_that_is_never_closed(reply):
    made = reply("qwen3", f"<think>\nHm.\n{HERMES}", tools=TOOLS)
    assert (made.reasoning, made.text, made.tool_calls) == ("Hm.", "", [OSLO])
    made = reply("qwen3", f"<think>\nHm. {HERMES} No.\n</think>\n\nRain.", tools=TOOLS)
    assert (made.reasoning, made.text, made.tool_calls) == (f"Hm. {HERMES} No.", "Rain.", [])


def test_a_call_that_the_model_rejects_or_may_yet_reject_never_runs(reply):
    text = f"<think>\nHm. {HERMES} No.\n</think>\n\nRain."
    made = reply("qwen3", text, tools=TOOLS, parallel_tool_calls=False)
    assert (made.text, made.tool_calls) == ("Rain.", [])
    made = reply("qwen3", text, tools=TOOLS, max_tokens=len(HERMES) - 14)
    assert (made.reasoning, made.text, made.tool_calls) == (f"Hm. {HERMES} No", "", [])
    unclosed = f"<think>\nHm.\n{HERMES}\n{HERMES_CLOCK}"
    assert reply("qwen3", unclosed, tools=TOOLS, parallel_tool_calls=False).tool_calls == [OSLO]


@pytest.mark.parametrize("vocabulary", ["added", "text"])
def test_a_marker_in_an_argument_stays_text(reply, vocabulary):
    quoted = "a </tool_call> <tool_call> </think> b"
    text = f'<tool_call>\n{{"name": "say", "arguments": {{"it": "{quoted}"}}}}\n</tool_call>'
    made = reply("qwen3", text, tools=[tool("say", it={"type": "string"})], vocabulary=vocabulary)
    assert (made.text, made.tool_calls) == ("", [ToolCall("say", {"it": quoted})])


THOUGHTS = {
    "qwen3": "<think>\n{}\n</think>\n\n{}",
    "qwen3_5_think": "{}\n</think>\n\n{}",
    "deepseek_r1_distill": "{}</think>\n\n{}",
    "mistral_medium_3_5": "[THINK]{}[/THINK]{}",
    "gemma4": "<|channel>thought\n{}\n<channel|>{}",
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
}


@pytest.mark.one_engine
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("family", THOUGHTS)
def test_stops_and_constraints_apply_to_the_answer(reply, family, vocabulary):
    def said(answer, **options):
        made = reply(family, THOUGHTS[family].format("A.\n\nB.", answer), vocabulary=vocabulary, **options)
        assert made.reasoning == "A.\n\nB."
        return made

    assert said("C.\n\nD.", stop="\n\n").text == "C."
    assert said("[1]", schema={"const": [7]}).parsed == [7]
    assert said(" ab", regex=" [a-b]{2}").text == " ab"


@pytest.mark.one_engine
@pytest.mark.parametrize("logprobs", [None, 1])
@pytest.mark.parametrize("family", THOUGHTS)
def test_the_budget_closes_a_thought(reply, family, logprobs):
    endless = THOUGHTS[family].partition("{}")[0] + "é" * 100
    for budget, options in ((0, {}), (9, {}), (9, {"regex": "é{3}"})):
        made = reply(family, endless, reasoning_budget=budget, logprobs=logprobs, **options)
        assert len((made.reasoning or "").encode()) in (budget - 1, budget, budget + 1)
        assert set(made.reasoning or "") <= {"é"} and "é" in made.text


def test_any_model_may_think(reply):
    made = reply("smollm2", "\n<think> Hm. </think>\n\nSo <think>", vocabulary="text")
    assert (made.reasoning, made.text) == ("Hm.", "So <think>")
    assert reply("smollm2", "<think>a</think>", regex="<think>a", vocabulary="text").text == "<think>a"


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1"])
def test_with_a_schema_the_reply_is_a_call_or_an_answer(reply, family):
    schema = {"type": "object", "properties": {"name": {"enum": ["Bob"]}}, "required": ["name"]}
    made = reply(family, '{"name": "Bob"}', tools=TOOLS, schema=schema)
    assert (made.parsed, made.tool_calls) == ({"name": "Bob"}, [])
    call = HERMES_CLOCK if family == "qwen2_5" else '{"name": "clock", "parameters": {}}'
    made = reply(family, call, tools=TOOLS, schema=schema)
    assert (made.parsed, made.tool_calls, made.text) == (None, [NOON], "")


@pytest.mark.parametrize("family", ["smollm2", "qwen3_5_think", "gptoss", "gemma4"])
def test_prefill_continues_the_last_message(reply, tiny_file, family):
    begun = [*ASK, {"role": "assistant", "content": '{"a": '}]
    model = llamapy.Model(tiny_file(**VOCABULARIES["control"]), chat_template=EVERY[family])
    assert rendered(model, begun, prefill=True).endswith('{"a": ')
    assert reply(family, " <b>2", begun, prefill=True).text == " <b>2"
    made = reply(family, "5}", begun, prefill=True, schema={"properties": {"a": {"enum": [5, 6]}}})
    assert (made.text, made.parsed) == ("5}", {"a": 5})
    with pytest.raises(llamapy.GrammarError, match="prefill"):
        reply(family, "5", begun, prefill=True, schema={"type": "array"})
    empty = [*ASK, {"role": "assistant", "content": ""}]
    assert model.chat_tokens(empty, prefill=True) == model.chat_tokens(ASK)


@pytest.mark.parametrize("family", THOUGHTS)
def test_prefill_continues_a_thought(reply, family):
    begun = [*ASK, {"role": "assistant", "content": "", "reasoning_content": "Well, </think>"}]
    made = reply(family, "so" + THOUGHTS[family].partition("{}")[2].format("Yes."), begun, prefill=True)
    assert (made.reasoning, made.text) == ("so", "Yes.")


def test_every_way_to_define_a_tool_gives_the_same_prompt(path):
    model = llamapy.Model(path, chat_template=EVERY["qwen2_5"])
    properties = {
        "city": {"enum": ["Oslo", "Lima"], "type": "string"},
        "metric": {"default": True, "type": "boolean"},
    }
    schema = {"additionalProperties": False, "properties": properties, "required": ["city"], "type": "object"}
    named = {"name": "weather", "description": "Today's weather in a city."}
    forms = [
        {"type": "function", "function": named | {"parameters": schema}},
        named | {"parameters": schema},
        {"type": "function", **named, "parameters": schema, "strict": None},
        named | {"inputSchema": schema, "annotations": {"readOnlyHint": True}},
        named | {"input_schema": schema, "cache_control": {"type": "ephemeral"}},
    ]
    assert all(model.chat_tokens(ASK, [form]) == model.chat_tokens(ASK, [weather]) for form in forms)


def test_a_function_gets_typed_arguments_and_its_descriptions(model):
    def book(day: date, seats: int = 1):
        """Book a table.

        Args:
            day: When the guests
                come.
            seats: How many.
        """
        return day.year, seats

    shown = rendered(model, ASK, [book])
    assert '"description": "Book a table."' in shown and '"description": "When the guests come."' in shown
    assert ToolCall("book", {"day": "2027-01-05"}).run([{"name": "other"}, book]) == (2027, 1)
    with pytest.raises(ValueError, match="day"):
        ToolCall("book", {"day": "soon"}).run([book])
    with pytest.raises(LookupError, match="cancel"):
        ToolCall("cancel", {}).run([book])


class Forecast(pydantic.BaseModel):
    day: date


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (date(2027, 1, 5), "2027-01-05"),
        (Forecast(day=date(2027, 1, 5)), '{"day": "2027-01-05"}'),
        (
            [{"rain": np.float32(0.5), "hours": np.arange(2), "where": {"é"}}],
            '[{"rain": 0.5, "hours": [0, 1], "where": ["é"]}]',
        ),
    ],
    ids=range(3),
)
def test_a_result_may_be_any_value_that_has_a_json_form(model, result, text):
    def history(content):
        return [*ASK, calling(("clock", {})), {"role": "tool", "content": content}]

    assert model.chat_tokens(history(result), TOOLS) == model.chat_tokens(history(text), TOOLS)
    with pytest.raises(TypeError, match="message 2 cannot be written as JSON"):
        model.chat_tokens(history(object()), TOOLS)


def test_async_tools():
    async def later(day: date) -> int:
        await asyncio.sleep(0)
        return day.year

    call = ToolCall("later", {"day": "2027-01-05"})
    assert call.run([later]) == 2027

    async def in_a_loop():
        with pytest.raises(TypeError, match=r"await call\.arun"):
            call.run([later])
        return await call.arun([later]), await NOON.arun(TOOLS)

    assert asyncio.run(in_a_loop()) == (2027, "noon")


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_coder", "gemma4"])
def test_a_keyword_that_cannot_be_enforced_is_a_warning(tiny_file, family):
    context = llamapy.Model(tiny_file(n_ctx=4096), chat_template=EVERY[family]).context()
    odd = {"type": "string", "pattern": "^(?!x)", "format": "unheard-of", "maxLength": 2}
    with pytest.warns(UserWarning, match="tool odd cannot be held to the pattern of a"):
        made = context.generate(ASK, tools=[tool("odd", ["a"], a=odd)], tool_choice="odd", seed=1)
    assert len(made.tool_calls[0].arguments["a"]) <= 2


@pytest.mark.one_engine
@pytest.mark.filterwarnings("error")
def test_more_keys_than_a_rule_has_bits(tiny_file):
    context = llamapy.Model(tiny_file(n_ctx=16384), chat_template=EVERY["glm4_7"]).context(n_ctx=16384)
    keys = [f"k{number}" for number in range(140)]
    wide = tool("wide", keys[:70], **{key: {"const": 1} for key in keys})
    made = context.generate(ASK, tools=[wide], tool_choice="wide", seed=1, reasoning_budget=0)
    assert set(keys[:70]) <= made.tool_calls[0].arguments.keys() <= set(keys)


@pytest.mark.parametrize(
    ("options", "error", "reason"),
    [
        ({"tool_choice": "other"}, ValueError, "tools are \\['weather'\\]"),
        ({"tools": None, "tool_choice": "required"}, ValueError, "tools are \\[\\]"),
        ({"tools": [clock, clock]}, ValueError, "same name"),
        ({"tools": [lambda: 1]}, ValueError, "needs a name"),
        ({"tools": [5]}, TypeError, "definition or a function"),
        ({"tools": [{"name": "f", "parameters": [1]}]}, TypeError, "parameters of the tool f"),
        ({"regex": "a"}, ValueError, "give only one"),
        ({"prefill": True}, ValueError, "end in one of the assistant's"),
    ],
)
def test_refusals(model, options, error, reason):
    with pytest.raises(error, match=reason):
        model.context(n_ctx=4096).generate(ASK, **{"tools": [weather]} | options)


@pytest.mark.parametrize(
    "options", [{"tools": [weather]}, {"prefill": True}, {"reasoning_budget": 0}], ids=range(3)
)
def test_what_needs_messages(context, options):
    with pytest.raises(ValueError, match="prompt of messages"):
        context.generate("a", **options)


VARIED = {
    "text": {"type": "string", "maxLength": 20},
    "count": {"type": "integer", "minimum": 1, "maximum": 50},
    "ratio": {"type": "number", "minimum": 0, "maximum": 1},
    "unit": {"enum": ["cm", "inch"]},
    "urgent": {"type": "boolean"},
    "day": {"type": "string", "format": "date"},
    "code": {"type": "string", "pattern": "^[A-Z]{3}[0-9]{2}$"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 8}, "maxItems": 2},
    "place": {"type": "object", "properties": {"lat": {"type": "integer", "minimum": -90, "maximum": 90}}},
    "limit": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"type": "null"}]},
}


@pytest.mark.one_engine
@pytest.mark.parametrize("n_seeds", [1, pytest.param(10, marks=pytest.mark.before_release)])
def test_required_calls_of_a_real_model_validate(smol_q8, n_seeds):
    keys = list(VARIED)
    pairs = [(keys[n % 10], keys[(n + 1 + n // 10) % 10]) for n in range(20)]
    tools = [tool(f"set_{a}_{b}", [a], **{a: VARIED[a], b: VARIED[b]}) for a, b in pairs]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    requests = [
        llamapy.Request(user(f"Call {name}."), seed=seed, tools=tools[index // 4 * 4 :][:4])
        for index, name in enumerate(schemas)
        for seed in range(n_seeds)
    ]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    calls = [
        call for made in smol_q8.context().generate_many(requests, **options) for call in made.tool_calls
    ]
    assert len(calls) == 20 * n_seeds and len({call.name for call in calls}) >= 15
    for call in calls:
        jsonschema.validate(call.arguments, schemas[call.name], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("keywords", [{"uniqueItems": True}, {"not": {"const": [1, 1]}}], ids=str)
@pytest.mark.filterwarnings("ignore:calls of the tool")
def test_what_the_grammar_cannot_enforce_of_a_call_is_checked_afterwards(tmp_path, keywords):
    tools = [tool("pick", ["ids"], ids={"type": "array", "items": {"type": "integer"}, **keywords})]
    sound, repeating = (
        llamapy.Model(actor(tmp_path / f"{ids[1]}.gguf", "pick", {"ids": ids})).context()
        for ids in ([1, 2], [1, 1])
    )
    options = {"tools": tools, "temperature": 0}
    assert sound.generate(user("Go."), **options).tool_calls == [llamapy.ToolCall("pick", {"ids": [1, 2]})]
    with pytest.raises(
        llamapy.GrammarError, match=rf"call of pick .*\$\.ids breaks {next(iter(keywords))}"
    ) as refusal:
        repeating.generate(user("Go."), **options)
    assert refusal.value.completion.tool_calls == []
    with pytest.raises(llamapy.GrammarError, match="call of pick"):
        assert not any(chunk.tool_calls for chunk in repeating.stream(user("Go."), **options))
