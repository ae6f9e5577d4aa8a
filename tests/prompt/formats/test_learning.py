"""What is learned beyond the shape of a call: escaping, odd markers, thinking, and what cannot be learned."""

import re

import pytest
from helpers import ROOT, user
from templates import EVERY, UNSTEERED, VOCABULARIES, calling, rendered, saying, tool, written

import llamapy
from llamapy import ToolCall

pytestmark = pytest.mark.one_engine

POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "tag": {"type": "string"}}}
SAVE = tool(
    "save", ["body"], body={"type": "string"}, rank={"type": "integer"}, at={"type": "array", "items": POINT}
)
EFFORTS = ["none", "minimal", "low", "medium", "high", "max"]


@pytest.fixture
def reply_to(tmp_path):
    def reply(source, text, vocabulary="control", **options):
        prompt = {name: options[name] for name in ("tools", "reasoning_effort") if name in options}
        model = saying(tmp_path / "m.gguf", source, (user("Go."), text), vocabulary=vocabulary, **prompt)
        return model.context().generate(user("Go."), temperature=0, max_tokens=600, **options)

    return reply


@pytest.fixture(scope="module")
def with_template(tiny_file):
    return lambda source: llamapy.Model(
        tiny_file(**VOCABULARIES["control"]), vocab_only=True, chat_template=source
    )


@pytest.mark.parametrize("vocabulary", ["control", "text"])
@pytest.mark.parametrize("name", ["cdata", "entities", "nested_tags", "prefixed_tags", "type_before_key"])
def test_awkward_values_reach_the_tool_bare(reply_to, with_template, name, vocabulary):
    body = "a\n<b> &amp; ]]> c" + ("</p>" if name in ("cdata", "entities") else "")
    arguments = {"body": body, "at": [{"tag": "12", "x": 12}, {}], "rank": 2}
    text = written(with_template(EVERY[name]), calling(("save", arguments)), [SAVE])[1].removesuffix(
        "<|im_end|>"
    )
    reply = reply_to(EVERY[name], text, vocabulary, tools=[SAVE])
    assert (reply.text, reply.tool_calls) == ("", [ToolCall("save", arguments)])


@pytest.mark.parametrize(
    "file", sorted((ROOT.parent / "shared/templates").glob("*.jinja")), ids=lambda file: file.stem
)
@pytest.mark.parametrize("vocabulary", ["control", "text"])
def test_templates_beside_the_checkout(reply_to, file, vocabulary):
    source, text = file.read_text(), file.with_suffix(".reply.txt").read_text()
    reply = reply_to(source, text, vocabulary, tools=[SAVE])
    assert (reply.text, [call.name for call in reply.tool_calls]) == ("", ["save"])
    assert reply.tool_calls[0].arguments in ({"body": "one\ntwo"}, {"body": "Buy oats", "rank": 2})


def test_markers_of_plain_words(reply_to):
    text = 'Thinking it over: Hm.\nFinal answer: Action: none yet.\nAction: save\nAction Input: {"body": "a"}'
    reply = reply_to(UNSTEERED["plain_words"], text, tools=[SAVE])
    assert (reply.reasoning, reply.text) == ("Hm.", "Action: none yet.")
    assert reply.tool_calls == [ToolCall("save", {"body": "a"})]


@pytest.mark.parametrize(("text", "thought"), [("Hm.</think>Rain.", "Hm."), ("Rain.", None)])
def test_a_thought_with_no_opener(reply_to, text, thought):
    reply = reply_to(UNSTEERED["no_opener"], text)
    assert (reply.reasoning, reply.text) == (thought, "Rain.")


def test_calls_that_cannot_be_learned_stay_in_the_text(reply_to, with_template):
    values_only = "{{ f.arguments.values() | join('/') }}"
    source = EVERY["id_before_arguments"].replace("{{ f.arguments | tojson }}", values_only)
    model, text = with_template(source), "[TOOL_CALLS]save[CALL_ID]a[ARGS]oats"
    assert not model.reply_format.reads_tool_calls and "[ARGS]1" in model.reply_format.tool_call
    prompt = rendered(model, [*user("Go."), calling(("save", {"body": "oats"})), *user("And?")], [SAVE])
    assert "[ARGS]oats" in prompt and "<tool_call>" not in prompt
    with pytest.warns(UserWarning, match="could not be learned"):
        reply = reply_to(source, text, tools=[SAVE])
    assert (reply.text, reply.tool_calls) == (text, [])
    with pytest.raises(llamapy.TemplateError, match="tool_choice cannot be honoured"):
        reply_to(source, text, tools=[SAVE], tool_choice="required")


@pytest.mark.parametrize(
    "change",
    ["messages.pop()", "messages[0].update(a=1)", "([messages] | first).clear()", "extra[0].clear()"],
)
def test_a_template_changes_only_what_it_made(with_template, change):
    model = with_template(f"{{{{ messages[0].content }}}}{{{{ {change} }}}}")
    with pytest.raises(llamapy.TemplateError, match="unsafe"):
        rendered(model, user("a"), template_vars={"extra": [{}]})


def test_a_list_that_a_template_makes_has_a_bound(with_template, monkeypatch):
    monkeypatch.setattr("llamapy._prompt.sandbox.MAX_OUTPUT", 2**16)
    source = "{% set a = [messages] %}{% for _ in range(40) %}{{ a.extend(a) or '' }}{% endfor %}"
    with pytest.raises(llamapy.TemplateError, match="more than"):
        rendered(with_template(source), user("a"))


@pytest.mark.parametrize("name", EVERY)
def test_every_template_takes_every_effort_and_an_empty_reply(with_template, name):
    model = with_template(EVERY[name])
    prompts = {effort: rendered(model, user("a"), reasoning_effort=effort) for effort in EFFORTS}
    has_switch = re.search(r"enable_thinking|thinking_mode|reasoning_(effort|strength)", EVERY[name])
    if has_switch and name != "qwen3_instruct_2507_training":  # which names the switch, and never uses it
        assert prompts["none"] != prompts["high"]
        assert rendered(model, user("a"), template_vars={"enable_thinking": False}) == prompts["none"]
    assert "zqx" in rendered(model, [*user("a"), {"role": "assistant", "content": ""}, *user("zqx")])


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "none", {"reasoning_effort": "none"}),
        ("gptoss", "max", {"reasoning_effort": "high"}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("deepseekv3_v5", "low", {"thinking": True}),
        ("deepseekv4_1_flash", "none", {"thinking_mode": "chat"}),
    ],
)
def test_an_effort_is_the_nearest_that_the_template_takes(with_template, name, effort, variables):
    model = with_template(EVERY[name])
    expected = rendered(model, user("a"), template_vars=variables)
    assert rendered(model, user("a"), reasoning_effort=effort) == expected


def test_an_effort_is_a_budget_where_the_template_has_none(reply_to):
    reply = reply_to(
        EVERY["qwen3"], "<think>\n" + "ab " * 150 + "\n</think>\n\nNo.", reasoning_effort="minimal"
    )
    assert 240 < len(reply.reasoning) <= 256


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(tiny_file):
    model = llamapy.Model(tiny_file(n_ctx=2048), chat_template=EVERY["qwen2_5"])
    tools, choice = [SAVE, tool("rest")], {"type": "allowed_tools", "mode": "required", "tools": ["rest"]}
    reply = model.context().generate(
        user("a"), tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=1
    )
    assert reply.tool_calls == [ToolCall("rest", {})]
    assert reply.usage.prompt_tokens == len(model.chat_tokens(user("a"), tools))


def test_a_part_with_further_keys_reaches_a_template_that_needs_them(with_template):
    model = with_template(
        "{% for m in messages %}{% if m.content is string or not m.content[0].target_lang %}"
        "{{ raise_exception('it needs a language') }}{% endif %}"
        "To {{ m.content[0].target_lang }}: {{ m.content[0].text }}{% endfor %}"
    )
    tokens = model.chat_tokens(user([{"type": "text", "text": "Hi", "target_lang": "de"}]))
    assert model.detokenize(tokens) == "To de: Hi"


def test_a_thought_that_a_template_takes_only_as_a_block(reply_to):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }} {% if m.content is string %}{{ m.content }}"
        "{% else %}{% for b in m.content.blocks %}{% if b.type == 'thoughts' %}<inner>{{ b.text }}</inner>"
        "{% else %}{{ b.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
    )
    reply = reply_to(source, "<inner>Hm.</inner>Yes.")
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("vocabulary", ["control", "text"])
def test_calls_with_nothing_between_them_after_an_empty_pair_of_markers(reply_to, vocabulary):
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }} {% if m.tool_calls %}"
        "<tool_call>{{ m.content }}</tool_call>{% for c in m.tool_calls %}"
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}'
        "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
    )
    calls = "".join(f'{{"name": "save", "parameters": {{"body": "{body}"}}}}' for body in "ab")
    reply = reply_to(source, f"<tool_call></tool_call>{calls}", vocabulary, tools=[SAVE])
    assert (reply.text, [call.arguments for call in reply.tool_calls]) == ("", [{"body": "a"}, {"body": "b"}])
