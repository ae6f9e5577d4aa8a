"""Conversations as agents send them. Every real template takes them, and none drops a message silently."""

import re

import pytest
from helpers import user
from templates import EVERY, MARKERS, calling, rendered, tool

import llamapy

TOOLS = [tool("find", ["what"], what={"type": "string"})]


def said(role, text):
    return {"role": role, "content": text}


def result(content, call_id=None):
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def with_ids(message, *ids):
    return message | {
        "tool_calls": [call | {"id": id} for call, id in zip(message["tool_calls"], ids, strict=True)]
    }


TWO = calling(("find", {"what": "w2"}), ("find", {"what": "w3"}))
NO_ARGUMENTS = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": {"name": "find", "arguments": ""}}],
}
CHATS = {
    "two systems": [said("system", "w1"), said("system", "w2"), *user("w3")],
    "late system": [*user("w1"), said("assistant", "w2"), said("system", "w3"), *user("w4")],
    "two users": [*user("w1"), *user("w2")],
    "assistant first": [said("system", "w1"), said("assistant", "w2"), *user("w3")],
    "developer": [said("developer", "w1"), *user("w2")],
    "null ids": [*user("w1"), with_ids(TWO, None, None), result({"a": "w4"}), result(["w5"])],
    "long ids": [
        *user("w1"),
        with_ids(TWO, "call_a-1", "call_b-2"),
        result("w4", "call_b-2"),
        result("w5", "call_a-1"),
    ],
    "text and thought": [
        *user("w1"),
        TWO | {"content": "So.", "reasoning": "Hm."},
        result("w4"),
        result(5),
        *user("w5"),
    ],
    "no arguments": [*user("w1"), NO_ARGUMENTS, result(None), said("assistant", "w2"), *user("w3")],
}


@pytest.fixture(scope="module")
def with_template(tiny_file):
    return lambda source: llamapy.Model(tiny_file(markers=MARKERS), vocab_only=True, chat_template=source)


@pytest.mark.one_engine
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EVERY)
def test_every_template_takes_what_agents_send(with_template, name):
    model = with_template(EVERY[name])
    for kind, messages in CHATS.items():
        has_calls = any("tool_calls" in message for message in messages)
        prompt = rendered(model, messages, TOOLS if has_calls else None)
        assert set(re.findall(r"w\d", prompt)) >= set(re.findall(r"w\d", str(messages))), kind
        assert not has_calls or "A tool." in prompt


STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('no') }}{% endif %}{{ m.role }}: {{ m.content }}|{% endfor %}"
)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("two systems", "user: w1\n\nw2\n\nw3|"),
        ("late system", "user: w1|assistant: w2|user: w3\n\nw4|"),
        ("assistant first", "user: w1|assistant: w2|user: w3|"),
    ],
)
def test_messages_are_merged_in_place(with_template, kind, expected):
    assert rendered(with_template(STRICT), CHATS[kind]) == expected


def test_a_template_that_takes_a_conversation_gets_it_unchanged(model):
    roles = re.findall(r"<.im_start.>(\w+)", rendered(model, CHATS["late system"]))
    assert roles == ["user", "assistant", "system", "user", "assistant"]
    assert rendered(model, CHATS["developer"]) == rendered(model, [said("system", "w1"), *user("w2")])


def test_ids_that_a_template_refuses_are_replaced_alike_on_each_turn(with_template):
    check = "{% for c in m.tool_calls if c.id | length != 9 %}{{ raise_exception('nine') }}{% endfor %}"
    source = EVERY["list_with_ids"].replace(
        "{% if m.tool_calls %}", check + "{{ m.tool_call_id }}{% if m.tool_calls %}"
    )
    model = with_template(source)
    for kind in ("null ids", "long ids"):
        first = rendered(model, CHATS[kind], TOOLS)
        ids = re.findall(r'"id": "(\w{9})"', first)
        assert len(set(ids)) == 2 and all(first.count(each) == 2 for each in ids)
        assert rendered(model, [*CHATS[kind], said("assistant", "a"), *user("b")], TOOLS).startswith(first)


def test_what_is_dropped_even_so_is_reported(with_template):
    model = with_template("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(llamapy.TemplateError, match="whose role is 'critic'"):
        model.chat_tokens([said("critic", "a"), *user("b")])
    for role in ("user", "system"):
        with pytest.raises(llamapy.TemplateError, match=f"whose role is '{role}'"):
            with_template("{{ messages[-1].content }}").chat_tokens(
                [said(role, "a"), said("assistant", "b"), *user("c")]
            )
    with pytest.warns(UserWarning, match="leaves out a message of the assistant"):
        model.chat_tokens([*user("a"), said("assistant", "b"), *user("c")])


def test_the_generic_way(model):
    prompt = rendered(model, [said("system", "Be brief."), *user("a"), TWO, result("b"), result(1)], TOOLS)
    assert re.findall(r"<.im_start.>(\w+)", prompt) == ["system", "user", "assistant", "user", "assistant"]
    assert 'Be brief.\n\nYou can call these tools:\n{"name": "find"' in prompt
    assert '<tool_call>\n{"name": "find", "arguments": {"what": "w3"}}\n</tool_call><|im_end|>' in prompt
    assert "<tool_response>\nb\n</tool_response>\n<tool_response>\n1\n</tool_response>" in prompt
    assert model.reply_format.generic_tools


def test_a_context_that_shifts_drops_the_oldest_rounds(tiny_file):
    model = llamapy.Model(tiny_file(n_ctx=2048), chat_template=EVERY["qwen2_5"])
    context, chat = model.context(context_shift=True), user("The task.")
    for number in range(30):
        chat += [calling(("find", {"what": f"q{number}."})), result(f"r{number}.")]
    stream = context.stream(chat, tools=TOOLS, max_tokens=1)
    prompt = model.detokenize(stream._output.request.tokens)
    calls, results = (re.findall(rf"\b{letter}(\d+)\.", prompt) for letter in "qr")
    assert "The task." in prompt
    assert calls == results == [str(number) for number in range(30 - len(calls), 30)]
    assert 1 < len(calls) < 30
