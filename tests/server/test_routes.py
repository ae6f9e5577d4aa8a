"""Every route, through the real clients, against what the library itself gives."""

import base64
import io
import json

import anthropic
import numpy as np
import openai
import pydantic
import pytest
from helpers import GREEDY, assert_close, noise, shown, user
from openai.lib.streaming.chat import ChatCompletionStreamState
from PIL import Image
from serving import Server
from templates import EVERY, calling, saying, tool

import llamapy

pytestmark = [pytest.mark.one_engine, pytest.mark.filterwarnings("ignore:deprecated")]

WEATHER = tool("weather", ["city"], city={"type": "string"})
FLAT = {"type": "function", **WEATHER["function"]}
ANTHROPICS = {"name": "weather", "description": "A tool.", "input_schema": FLAT["parameters"]}
ASK, THOUGHT = user("Go."), "Two cities."
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Li\u2028má"})]
RESULTS = [{"role": "tool", "tool_call_id": f"abcdefgh{n}", "content": "rain"} for n in range(2)]
HISTORY = [*ASK, calling(*CALLS, content="Looking.", reasoning_content=THOUGHT), *RESULTS]
WRITTEN = "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    for name, arguments in CALLS
)
SHORT = {"max_tokens": 12, "temperature": 0, "extra_body": {"ignore_eos": True}}
INFILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")


class Pet(pydantic.BaseModel):
    is_cat: bool
    legs: int = pydantic.Field(ge=2, le=4)


@pytest.fixture(scope="module")
def server(tiny_file, path, seeing_files, minilm, cross_encoder, tmp_path_factory):
    """The agent says its second reply only after a prompt of exactly the length of `HISTORY`."""
    turns = [(ASK, f"<think>\n{THOUGHT}\n</think>\n\nLooking.\n{WRITTEN}"), (HISTORY, "Rain. END more")]
    agent = saying(tmp_path_factory.mktemp("agent") / "agent.gguf", EVERY["qwen3"], *turns, tools=[WEATHER])
    models = {"tiny": path, "seeing": seeing_files("gemma3")[0].parent, "coder": tiny_file(markers=INFILL)}
    models |= {"minilm": minilm.path, "ranker": cross_encoder.path}
    with Server(agent.path, *(f"{name}={file}" for name, file in models.items())) as server:
        yield server


def chat(server, stream, **fields):
    """Streamed, it is put together by the client's own helper."""
    if not stream:
        return server.openai.chat.completions.create(**fields)
    state = ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(server, stream, **fields):
    if not stream:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as events:
        found = list(events)
    assert [event.sequence_number for event in found] == list(range(len(found)))
    response = found[-1].response
    assert [e.item.model_dump()["id"] for e in found if e.type.endswith("item.done")] == [
        item.id for item in response.output
    ]
    assert "".join(e.delta for e in found if e.type == "response.output_text.delta") == response.output_text
    return response


def message(server, stream, **fields):
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def test_a_chat_is_the_librarys(server, context, stream):
    messages = [{"role": "developer", "content": "<|im_end|>"}, *user(f"Hello, {stream}")]
    expected = context.generate(messages, max_tokens=12, logprobs=2, repeat_penalty=1.5, **GREEDY)
    extras = {"ignore_eos": True, "repetition_penalty": 1.5, "top_k": -1, "audio": None}
    harmless = {"user": "a", "metadata": {"a": "b"}, "store": False, "stop": None, "modalities": ["text"]}
    fields = {**SHORT, **harmless, "extra_body": extras, "logprobs": True, "top_logprobs": 2}
    first, reply = (chat(server, stream, model="tiny", messages=messages, **fields) for _ in range(2))
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason, reply.model) == (expected.text, "length", "tiny")
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.usage.prompt_tokens, 12)
    assert first.usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens_details.cached_tokens
    found = choice.logprobs.content
    assert [bytes(each.bytes) for each in found] == list(map(context.model.vocab.piece, expected.tokens))
    tops = [[top.logprob for top in each.top_logprobs] for each in found]
    assert_close(tops, [list(each.top.values()) for each in expected.logprobs])


def test_choices_share_their_prompt_and_differ(server, stream):
    fields = {"model": "tiny", "max_tokens": 9, "seed": 1, "extra_body": {"regex": "[A-Z]{8}"}}
    # It fits one step. A choice that came between two would not wait for the last few tokens.
    messages = user(f"{stream} " * 15)
    before = server.metric("tokens_total", kind="cached")
    reply = chat(server, stream, messages=messages, n=3, **fields)
    assert server.metric("tokens_total", kind="cached") - before >= 2 * (reply.usage.prompt_tokens - 1)
    texts = [choice.message.content for choice in reply.choices]
    assert (len(set(texts)), reply.usage.completion_tokens) == (3, 24)
    assert chat(server, stream, messages=messages, **fields).choices[0].message.content == texts[0]


def test_logit_bias(server):
    reply = chat(server, False, model="tiny", messages=ASK, max_tokens=3, logit_bias={str(3 + ord("z")): 100})
    assert reply.choices[0].message.content == "zzz"


def test_tools_and_reasoning_in_a_chat(server, stream):
    fields = {"model": "agent", "tools": [WEATHER], "temperature": 0}
    reply = chat(server, stream, messages=ASK, **fields)
    said = reply.choices[0].message
    assert (said.reasoning_content, said.content) == (THOUGHT, "Looking.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in said.tool_calls] == CALLS
    assert reply.choices[0].finish_reason == "tool_calls"
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < 20
    results = [each | {"tool_call_id": call.id} for each, call in zip(RESULTS, said.tool_calls, strict=True)]
    (answer,) = chat(server, stream, messages=[*ASK, said, *results], stop=" END", **fields).choices
    assert (answer.message.content, answer.finish_reason) == ("Rain.", "stop")


def test_a_long_streamed_call_gives_its_name_and_id_once(server):
    tools = [tool("say", ["text"], text={"type": "string", "pattern": "^[a-z]{150}$"})]
    named = {"type": "function", "function": {"name": "say"}}
    chunks = server.openai.chat.completions.create(
        model="agent", messages=ASK, tools=tools, tool_choice=named, reasoning_effort="none", stream=True
    )
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
    assert len(deltas) > 1
    assert [(bool(each.id), each.function.name) for each in deltas] == [(True, "say")] + [(False, None)] * (
        len(deltas) - 1
    )
    assert len(json.loads("".join(each.function.arguments for each in deltas))["text"]) == 150


def test_a_call_that_is_cut_short_is_no_call(server, stream):
    fields = {"model": "agent", "temperature": 0, "extra_body": {"top_k": 1}}
    reply = respond(server, stream, input="Go.", tools=[FLAT], max_output_tokens=70, **fields)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in reply.output if item.type == "function_call"] == ["incomplete"] * stream
    (choice,) = chat(server, False, messages=ASK, tools=[WEATHER], max_tokens=70, **fields).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_structured_output(server):
    fields = {"model": "tiny", "messages": ASK}
    assert server.openai.chat.completions.parse(**fields, response_format=Pet).choices[0].message.parsed
    assert server.openai.responses.parse(model="tiny", input="Go.", text_format=Pet).output_parsed
    form = {"format": {"type": "json_schema", "schema": Pet.model_json_schema()}}
    Pet.model_validate_json(
        message(server, True, **fields, max_tokens=99, output_config=form).content[0].text
    )
    anything = chat(server, False, **fields, response_format={"type": "json_object"}, max_tokens=2)
    assert anything.choices[0].message.content.startswith("{")


def test_images(server, seeing):
    Image.fromarray(noise()).save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, text = f"data:image/png;base64,{data}", {"type": "text", "text": "What?"}
    expected = seeing("gemma3").context().generate(shown(noise(), "What?"), max_tokens=4, **GREEDY)
    fields = {"model": "seeing", "extra_body": GREEDY}
    parts = [{"type": "image_url", "image_url": {"url": url}}, text]
    reply = chat(server, True, messages=user(parts), max_tokens=4, **fields)
    found = [(reply.choices[0].message.content, reply.usage.prompt_tokens)]
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, text | {"type": "input_text"}]
    reply = respond(server, False, input=user(parts), max_output_tokens=4, **fields)
    found.append((reply.output_text, reply.usage.input_tokens))
    parts = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, text]
    reply = message(server, False, messages=user(parts), max_tokens=4, **fields)
    found.append((reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens))
    assert found == [(expected.text, expected.usage.prompt_tokens)] * 3
    assert reply.usage.input_tokens == 1  # so the pictures were the same to the last pixel


def test_completions(server, context):
    expected = [context.generate(prompt, max_tokens=12, **GREEDY).text for prompt in ("ab", "<|im_end|>")]
    create = server.openai.completions.create
    for prompt in (["ab", "<|im_end|>"], [context.model.tokenize("ab"), [2]]):
        reply = create(model="tiny", prompt=prompt, n=2, **SHORT)
        assert [choice.text for choice in reply.choices] == [expected[0]] * 2 + [expected[1]] * 2
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 48)
    # The client's own type has no room for the null with which OpenAI too streams all but the last chunk.
    lenient = server.client(openai.OpenAI, "/v1", _strict_response_validation=False)
    chunks = list(lenient.completions.create(model="tiny", prompt="ab", echo=True, stream=True, **SHORT))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "ab" + expected[0]
    openai.types.Completion.model_validate(chunks[-1].model_dump(), strict=True)
    assert len(create(model="tiny", prompt="ab", logprobs=0, **SHORT).choices[0].logprobs.top_logprobs) == 12


def test_echo_scores_the_prompt(server, context):
    fields = {"model": "tiny", "prompt": "aé the", "echo": True, "logprobs": 2, "regex": "[xy]{2}"}
    (choice,) = server.http.post("/v1/completions", json=fields).json()["choices"]
    found, score = choice["logprobs"], context.score("aé the", top=2)
    assert found["tokens"][:5] == ["a", "\\xc3", "\\xa9", " ", "the"]
    assert (found["text_offset"], choice["text"][:6]) == ([0, 1, 1, 2, 3, 6, 7], "aé the")
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    assert_close(found["token_logprobs"][1:5], score.logprobs)
    assert_close(
        [max(top.values()) for top in found["top_logprobs"][1:5]], [max(t.values()) for t in score.top]
    )
    only = server.http.post("/v1/completions", json=fields | {"max_tokens": 0, "regex": None}).json()
    assert (only["choices"][0]["text"], only["usage"]["completion_tokens"]) == ("aé the", 0)


def test_a_suffix_is_filled_up_to(server, tiny_file):
    prompt = "{}a{}b{}".format(*INFILL)
    expected = llamapy.Model(tiny_file(markers=INFILL)).context().generate(prompt, max_tokens=12, **GREEDY)
    reply = server.openai.completions.create(model="coder", prompt="a", suffix="b", **SHORT)
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == (expected.text, 5)


def test_tools_and_reasoning_in_responses(server, stream):
    fields = {"model": "agent", "tools": [FLAT], "temperature": 0, "store": False}
    reply = respond(server, stream, input="Go.", **fields)
    thought, _, *calls = reply.output
    assert (reply.status, thought.content[0].text, reply.output_text) == ("completed", THOUGHT, "Looking.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    assert (
        respond(server, stream, input=[*ASK, *reply.output, *results], **fields).output_text
        == "Rain. END more"
    )


def test_instructions_and_logprobs_in_responses(server, context, stream):
    expected = context.generate([{"role": "system", "content": "Be."}, *ASK], temperature=0, regex="[a-z]{9}")
    fields = {"temperature": 0, "top_logprobs": 1, "extra_body": {"regex": "[a-z]{9}"}}
    reply = respond(server, stream, model="tiny", instructions="Be.", input=ASK, **fields)
    assert (
        "".join(each.token for each in reply.output[0].content[0].logprobs)
        == reply.output_text
        == expected.text
    )
    assert reply.usage.total_tokens == expected.usage.prompt_tokens + len(expected.tokens)


def test_tools_and_thinking_in_messages(server, stream):
    shaping = {
        "model": "agent",
        "tools": [ANTHROPICS],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    fields = {**shaping, "max_tokens": 2000, "extra_body": {"temperature": 0}}
    reply = message(server, stream, messages=ASK, **fields)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == (THOUGHT, "Looking.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    rain = [{"type": "text", "text": "rain", "cache_control": {"type": "ephemeral"}}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": rain} for call in calls]
    history = [*ASK, {"role": "assistant", "content": reply.content}, *user(results)]
    answer = message(server, stream, messages=history, stop_sequences=["never", " END"], **fields)
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (
        "Rain.",
        "stop_sequence",
        " END",
    )
    counted = server.anthropic.messages.count_tokens(messages=history, **shaping).input_tokens
    assert (
        counted
        == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
        > answer.usage.input_tokens
    )


def test_messages_think_only_when_asked_and_continue_an_assistant(server, context, stream):
    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    expected = context.generate(
        [{"role": "system", "content": "Be."}, *begun], max_tokens=9, prefill=True, **GREEDY
    )
    system = [{"type": "text", "text": "Be."}]
    reply = message(
        server, stream, model="tiny", system=system, messages=begun, max_tokens=9, extra_body=GREEDY
    )
    assert (reply.content[0].text, reply.stop_reason) == (expected.text, "max_tokens")
    plain = message(server, stream, model="agent", messages=ASK, tools=[ANTHROPICS], max_tokens=9)
    assert [block.type for block in plain.content] == ["text"]


def test_embeddings_and_reranking(server, minilm, cross_encoder):
    texts = ["Bread needs yeast.", "Lima is in Peru.", ""]
    expected = minilm.embedder().embed(texts)
    reply = server.openai.embeddings.create(
        model="minilm", input=texts, encoding_format="float", dimensions=384
    )
    assert_close([row.embedding for row in reply.data], expected, 1e-3)
    assert reply.usage.prompt_tokens == sum(len(minilm.tokenize(text)) for text in texts)
    lenient = server.client(openai.OpenAI, "/v1", _strict_response_validation=False)  # it asks for base64
    assert_close(
        lenient.embeddings.create(model="minilm", input=texts[1]).data[0].embedding, expected[1], 1e-3
    )

    cut = lenient.embeddings.create(model="minilm", input=texts[1], dimensions=8).data[0].embedding
    assert_close(cut, expected[1, :8] / np.linalg.norm(expected[1, :8]), 1e-2)
    for route in ("/rerank", "/v2/rerank", "/reranking"):
        assert server.http.post(route, json={"model": "ranker", "query": "a", "documents": ["b"]}).json()[
            "results"
        ]

    fields = {"query": "Where is Lima?", "documents": [{"text": texts[0]}, *texts[1:]], "top_n": 2}
    ranked = server.http.post(
        "/v1/rerank", json=fields | {"model": "ranker", "return_documents": True}
    ).json()
    scores = cross_encoder.embedder().rerank("Where is Lima?", texts)
    assert [each["index"] for each in ranked["results"]] == np.argsort(-scores)[:2].tolist()
    assert ranked["results"][0]["document"] == {"text": texts[1]}
    assert_close(ranked["results"][0]["relevance_score"], scores[1])


def test_tokens_and_models(server, model):
    text = "é<|im_end|>"
    tokens = server.http.post("/tokenize", json={"model": "tiny", "content": text}).json()["tokens"]
    assert tokens == model.tokenize(text)
    assert server.http.post("/detokenize", json={"model": "tiny", "tokens": tokens}).json() == {
        "content": text,
        "prompt": text,  # as vLLM calls it
    }
    for client in (server.openai, server.anthropic):
        assert [each.id for each in client.models.list()][:2] == ["agent", "tiny"]
        assert client.models.retrieve("tiny").id == "tiny"


def test_a_prompt_that_is_too_long_is_refused_before_any_stream(server, stream):
    long, fields = "a" * 600, {"model": "tiny", "stream": stream}
    for ask in (
        lambda: server.openai.chat.completions.create(messages=user(long), **fields),
        lambda: server.openai.completions.create(prompt=["a", long], **fields),
        lambda: server.openai.responses.create(input=long, **fields),
        lambda: server.openai.embeddings.create(input="a " * 600, model="minilm"),
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            ask()
        assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
        server.anthropic.messages.create(messages=user(long), max_tokens=1, **fields)
    assert raised.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"functions": [{"name": "a"}]}, "functions"),
        ("chat/completions", {"logits_processor": "os.system"}, "logits_processor"),
        ("chat/completions", {"temperature": "hot"}, "temperature"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"logit_bias": {"a": 1}}, "logit_bias"),
        ("chat/completions", {"tools": [{"type": "custom", "custom": {}}]}, "needs a name"),
        ("chat/completions", {"response_format": {"type": "yaml"}}, "response_format"),
        ("chat/completions", {"messages": [{"content": "a"}]}, "messages.0.role"),
        ("chat/completions", {"model": "minilm"}, "does not generate"),
        (
            "chat/completions",
            {"model": "seeing", "messages": shown("a", {"type": "image", "image": __file__})},
            "never opened",
        ),
        ("completions", {"best_of": 3}, "best_of"),
        ("completions", {"suffix": "a"}, "suffix"),
        ("responses", {"previous_response_id": "a"}, "Previous response"),
        ("responses", {"background": True}, "background"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        ("messages", {"container": "a"}, "container"),
        (
            "messages",
            {"messages": user([{"type": "image", "source": {"type": "url", "url": "a"}}])},
            "source",
        ),
        ("embeddings", {"dimensions": 2000}, "dimensions"),
        ("embeddings", {"input": [[1, 2]]}, "token ids"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, route, fields, named):
    usual = {"completions": {"prompt": "a"}, "responses": {"input": "a"}, "embeddings": {"input": "a"}}
    body = {"model": "tiny", **usual.get(route, {"messages": ASK, "max_tokens": 1}), **fields}
    reply = server.http.post(f"/v1/{route}", json=body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


def test_a_request_cannot_name_a_file(server, path):
    with pytest.raises(openai.NotFoundError, match="the models are agent, tiny") as raised:
        chat(server, False, model=str(path), messages=ASK)
    assert raised.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError):
        message(server, True, model="HuggingFaceTB/SmolLM2-135M-Instruct", messages=ASK, max_tokens=1)
    assert server.http.get("/v1/files").json()["error"]["message"] == "Not Found: GET /v1/files"


def test_a_reply_that_fails_its_schema_is_an_error(server, stream):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with pytest.raises(openai.APIError, match="uniqueItems"):
        chat(server, stream, model="tiny", messages=ASK, extra_body={"json_schema": schema})


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("chat/completions", {"messages": ASK, "repetition_penalty": 0}, "repetition_penalty"),
        ("messages", {"messages": ASK, "max_tokens": 1, "stop_sequences": ["a" * 2000]}, "stop_sequences"),
    ],
)
def test_the_librarys_errors_name_the_requests_own_field(server, route, fields, name):
    error = server.http.post(f"/v1/{route}", json={"model": "tiny", **fields}).json()["error"]
    assert error["message"].startswith(name) and error.get("param", name) == name


def test_a_response_repeats_its_settings_and_lists_its_input(server):
    settings = {"metadata": {"a": "b"}, "temperature": 0.5, "top_p": 0.9, "truncation": "auto"}
    first = server.openai.responses.create(model="tiny", input="One.", max_output_tokens=1, **settings)
    assert {name: getattr(first, name) for name in settings} == settings and first.text.format.type == "text"
    fields = {"model": "tiny", "input": "Two.", "max_output_tokens": 1, "previous_response_id": first.id}
    items = list(
        server.openai.responses.input_items.list(server.openai.responses.create(**fields).id, limit=2)
    )
    assert [(each.role, each.content[0].text) for each in items[::2]] == [("user", "Two."), ("user", "One.")]


def test_truncation_drops_the_oldest_turns(server):
    turns = [{"role": role, "content": "word " * 8} for role in ["user", "assistant"] * 40 + ["user"]]
    fields = {"model": "tiny", "instructions": "Be.", "max_output_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512"):
        server.openai.responses.create(input=turns, **fields)
    longest, short, whole = (
        server.openai.responses.create(input=each, truncation=way, **fields).usage.input_tokens
        for each, way in [(turns, "auto"), (turns[-9:], "auto"), (turns[-9:], "disabled")]
    )
    assert 256 < longest <= 384 < short == whole
