"""What becomes of each field of a request. These need no server."""

import typing

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from helpers import user
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params

from llamapy._wire.chat import ChatRequest
from llamapy._wire.completions import CompletionRequest
from llamapy._wire.messages import CountRequest, MessageRequest
from llamapy._wire.policy import Policy
from llamapy._wire.refusal import Refusal
from llamapy._wire.responses import ResponseCountRequest, ResponseRequest
from llamapy._wire.store import ResponseStore
from llamapy._wire.vectors import EmbeddingRequest

pytestmark = pytest.mark.one_engine

ASK = {"messages": user("Go.")}
LEAST = {
    ChatRequest: ASK,
    CompletionRequest: {"prompt": "Go."},
    ResponseRequest: {"input": "Go."},
    ResponseCountRequest: {"input": "Go."},
    MessageRequest: ASK | {"max_tokens": 1},
    CountRequest: ASK,
    EmbeddingRequest: {"input": "Go."},
}


def job(form=ChatRequest, **fields):
    request = form.of(LEAST[form] | fields)
    request.use_store(ResponseStore(), "model")
    return request.job()


@pytest.mark.parametrize(
    ("form", "official"),
    [
        (ChatRequest, chat_params.CompletionCreateParamsStreaming),
        (CompletionRequest, completion_create_params.CompletionCreateParamsStreaming),
        (ResponseRequest, response_create_params.ResponseCreateParamsStreaming),
        (ResponseCountRequest, input_token_count_params.InputTokenCountParams),
        (EmbeddingRequest, embedding_create_params.EmbeddingCreateParams),
        (MessageRequest, message_create_params.MessageCreateParamsStreaming),
        (MessageRequest, beta_params.MessageCreateParamsStreaming),
        (CountRequest, message_count_tokens_params.MessageCountTokensParams),
    ],
)
def test_no_field_of_either_protocol_is_unclassified(form, official):
    names, unclassified = typing.get_type_hints(official), []
    assert "model" in names
    for name in names:
        try:
            unclassified += form.of(LEAST[form] | {name: "something"}).ignored
        except Refusal as refusal:
            assert name in refusal.message and "did you mean" not in refusal.message
    assert unclassified == []


def test_an_unknown_field_is_ignored_unless_it_is_a_misspelling():
    assert ChatRequest.of(ASK | {"trace_id": 1, "x_session": {}}).ignored == ["trace_id", "x_session"]
    for wrong, meant in [("temprature", "temperature"), ("max_token", "max_tokens"), ("topP", "top_p")]:
        with pytest.raises(Refusal, match=f"did you mean {meant}"):
            job(**{wrong: 1})
    with pytest.raises(Refusal, match="over 64 unknown fields"):
        job(**{f"x{number}": 1 for number in range(65)})


def test_so_is_one_inside_an_object():
    messages = [{"role": "user", "content": "Go.", "trace": 1, "annotations": []}] * 99
    inside = {"messages": messages, "reasoning": {"depth": 1}, "stream_options": {"ping": 1}}
    assert sorted(ChatRequest.of(inside).ignored) == [
        "messages.trace",
        "reasoning.depth",
        "stream_options.ping",
    ]
    for form, fields, wrong in [
        (ChatRequest, {"messages": [{"role": "user", "contnet": "Go."}]}, "messages.contnet"),
        (ChatRequest, {"reasoning": {"efort": "low"}}, "reasoning.efort"),
        (MessageRequest, {"thinking": {"type": "enabled", "budgetTokens": 9}}, "thinking.budgetTokens"),
        (ResponseRequest, {"text": {"formt": {}}}, "text.formt"),
    ]:
        with pytest.raises(Refusal, match=f"{wrong} is not supported: did you mean"):
            job(form, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 4},
        {"stop_token_ids": [1]},
        {"skip_special_tokens": False},
        {"samplers": ["top_k"]},
        {"lora": [{"id": 0}]},
        {"web_search_options": {}},
        {"stop_sequences": ["another protocol's"]},
        {"structured_outputs": {"structural_tag": "x"}},
    ],
)
def test_what_would_change_a_reply_is_refused_by_name(fields):
    with pytest.raises(Refusal, match=f"{next(iter(fields))}.* is not supported"):
        job(**fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"guided_json": '{"type": "integer"}'}, {"schema": {"type": "integer"}}),
        ({"structured_outputs": {"json": {"type": "integer"}}}, {"schema": {"type": "integer"}}),
        ({"guided_choice": ["a.b", "c"]}, {"regex": r"a\.b|c"}),
        ({"structured_outputs": {"regex": "a+", "json": None}}, {"regex": "a+"}),
        ({"n_predict": 7, "typ_p": 0.5}, {"max_tokens": 7, "typical_p": 0.5}),
        ({"max_tokens": 1.0, "repeat_last_n": 8.0}, {"max_tokens": 1, "repeat_last_n": 8}),
        ({"stop": ["", "x"]}, {"stop": ["x"]}),
        ({"min_tokens": 0, "skip_special_tokens": True, "verbosity": "low"}, {}),
        ({"reasoning_effort": "xhigh"}, {"reasoning_effort": "max"}),
        (
            {"reasoning": {"effort": "low", "max_tokens": 9}},
            {"reasoning_effort": "low", "reasoning_budget": 9},
        ),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"enable_thinking": True}, {"reasoning_effort": "high"}),
        ({"think": "low"}, {"reasoning_effort": "low"}),
        ({"thinking_token_budget": 5}, {"reasoning_budget": 5}),
    ],
)
def test_other_servers_spellings(fields, expected):
    options = job(**fields).options
    assert options == expected and all(type(options[name]) is type(expected[name]) for name in expected)


def test_parts_and_blocks_that_agents_send():
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    sound = {
        "role": "user",
        "content": [{"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,QQ=="}}],
    }
    assert [message["content"] for message in job(messages=[refusal, sound]).prompts[0]] == [
        [{"type": "text", "text": "No."}],
        [{"type": "input_audio", "input_audio": {"data": "QQ=="}}],
    ]
    found = {
        "type": "search_result",
        "source": "a.txt",
        "title": "A",
        "content": [{"type": "text", "text": "Hay."}],
    }
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "tool_reference", "tool_name": "grep"}],
    }
    asked = job(
        MessageRequest,
        messages=[{"role": "user", "content": [result, found]}],
        thinking={"type": "between_tools"},
    )
    assert [message["content"] for message in asked.prompts[0]] == [
        "The tool grep is available.\n",
        "A (a.txt)\nHay.\n",
    ]
    assert asked.options["reasoning_effort"] == "high"


def test_a_hosted_tool_is_left_out_unless_it_is_forced():
    assert "tools" not in job(ResponseRequest, tools=[{"type": "web_search"}]).options
    search = [{"type": "web_search_20250305", "name": "web_search"}]
    assert "tools" not in job(MessageRequest, tools=search).options
    for form, tools, choice in [
        (ResponseRequest, [{"type": "web_search"}], {"type": "web_search"}),
        (ResponseRequest, [{"type": "web_search"}], "required"),
        (MessageRequest, search, {"type": "tool", "name": "web_search"}),
        (MessageRequest, search, {"type": "any"}),
    ]:
        with pytest.raises(Refusal, match="not web_search"):
            job(form, tools=tools, tool_choice=choice)


def test_a_body_of_countless_values_is_refused_unread():
    with pytest.raises(Refusal, match="over 1,048,576 values"):
        ChatRequest.read(b'{"messages": [' + b"[]," * 2**20 + b"not even JSON")


def test_the_store_is_bounded_in_bytes_and_age():
    def response(number):
        return {"id": f"resp_{number}", "output": [{"id": "x" * 1000}]}

    store = ResponseStore(max_bytes=20_000, max_idle=100)
    for number in range(50):
        store.add("a", response(number), [])
        assert store.output("resp_0", "a"), "what is in use stays"
    assert store.response("resp_1") is None and store.response("resp_49") == response(49)
    assert store.conversation("resp_49", "b") is None
    store.add("a", response("huge"), [{"content": "x" * 30_000}])
    assert store.conversation("resp_huge", "a") is None and store.conversation("resp_49", "a")
    store._entries.expire(store._entries.timer() + 101)
    assert store.response("resp_49") is None


def test_an_operators_defaults_and_limits():
    defaults = {"temperature": 0.2, "max_tokens": 50, "reasoning_effort": "low", "regex": "a"}
    policy = Policy(defaults, {"max_tokens": (0, 100), "temperature": (0, 1)})
    assert policy.applied({}, {"max_tokens": 16}, is_chat=True) == defaults
    asked = {"max_tokens": 32_000, "temperature": 1, "schema": {}}
    assert policy.applied(asked, {}, is_chat=False) == asked | {"max_tokens": 100}
    with pytest.raises(Refusal, match="temperature must be from 0 to 1"):
        policy.applied({"temperature": 1.5}, {}, is_chat=True)
