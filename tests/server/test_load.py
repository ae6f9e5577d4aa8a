"""Many clients, clients that leave, and requests that no client should send."""

import asyncio
import collections
import copy
import json
import random
import socket
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
from helpers import user, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import ENDLESS, Server
from templates import calling, tool

pytestmark = [pytest.mark.one_engine, pytest.mark.filterwarnings("ignore:deprecated")]


def connect(server, route, body):
    """A client that sends its request, and reads nothing."""
    data = json.dumps(body).encode()
    client = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    client.sendall(
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return client


def test_a_full_queue_and_clients_that_leave_it(path):
    with Server(f"a={path}", "--context-shift", "-np", "1", "--max-requests", "4", "--preload") as server:
        body = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True}
        clients = [
            connect(server, "/v1/completions", body | {"stream": n % 2 == 0, "n": 2}) for n in range(4)
        ]
        wait_until(lambda: server.health("a", "requests") == 4)
        with pytest.raises(openai.RateLimitError) as raised:
            server.openai.completions.create(model="a", prompt="a", **ENDLESS)
        assert raised.value.response.headers["retry-after"] == "1"
        for client in clients:
            client.close()
        server.wait_until_at_rest()
        assert (
            server.metric("requests_total", status="499"),
            server.metric("requests_total", status="429"),
        ) == (4, 1)
        assert server.openai.completions.create(model="a", prompt="a").choices


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"echo": True, "logprobs": 1}])
def test_a_client_that_leaves_in_its_prompt(smol_q8, fields):
    """The whole prompt takes minutes on one thread."""
    with Server(f"a={smol_q8.path}", "-c", "30000", "--preload") as server:
        (child,) = server.children
        before = child.cpu_times().user
        with connect(server, "/v1/completions", {"prompt": list(range(1000, 30000)), **fields}):
            wait_until(lambda: child.cpu_times().user > before + 0.5)
        server.wait_until_at_rest()


async def test_a_soak(path):
    outcomes, numbers = collections.Counter(), iter(range(2000))

    async def request(http, number):
        dice = random.Random(number)
        leaves, streams = number % 5 == 0, dice.random() < 0.6
        route = dice.choice(["/v1/chat/completions", "/v1/messages"])
        body = {"messages": user(f"{number} " * dice.randrange(1, 30)), "stream": streams, "ignore_eos": True}
        body["max_tokens"] = 10**9 if leaves else dice.randrange(1, 20)
        try:
            reply = await asyncio.wait_for(http.post(route, json=body), dice.random() / 4 if leaves else 120)
        except asyncio.TimeoutError:
            return "left" if leaves else "hung"
        if reply.status_code == 429:
            await asyncio.sleep(0.2)
        elif reply.status_code == 200:
            assert ('"length"' if "chat" in route else '"max_tokens"') in reply.text
        return reply.status_code

    async def client():
        async with httpx.AsyncClient(
            base_url=server.url, timeout=None, trust_env=False, verify=False
        ) as http:
            for number in numbers:
                outcomes[await request(http, number)] += 1

    def resident():
        return sum(each.memory_info().rss for each in [psutil.Process(server.process.pid), *server.children])

    with Server(
        f"a={path}", "--context-shift", "--max-requests", "56", "--cache-ram", "0", "--preload"
    ) as server:
        clients, sizes = asyncio.gather(*(client() for _ in range(64))), {}
        while not clients.done():
            assert (await asyncio.to_thread(server.http.get, "/health", timeout=10)).status_code == 200
            sizes.setdefault(outcomes.total() // 500, resident())
            await asyncio.wait([clients], timeout=0.1)
        await clients
        server.wait_until_at_rest()
        assert (outcomes.keys(), outcomes.total()) == ({200, 429, "left"}, 2000)
        assert outcomes[200] > 1000 and outcomes["left"] > 250
        assert resident() - sizes[1] < 10 * 2**20
        assert server.health("a", "restarts") == 0


TOOL = tool("f", ["a"], a={"type": "integer"})
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}}
FORM = {"type": "json_schema", "name": "a", "schema": SCHEMA}
PICTURE = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
SAMPLERS = {"temperature": 1, "top_k": 1, "top_p": 1, "seed": 1, "logit_bias": {"5": 1}, "stream": False}
SAMPLERS |= {"stop": ["a"], "mirostat": 0, "dry_multiplier": 1, "dry_sequence_breakers": ["a"], "min_p": 0}
SAMPLERS |= {"repeat_penalty": 1, "chat_template_kwargs": {"a": 1}, "reasoning_budget": 1, "prefill": False}
BLOCKS = [
    {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "a"}]},
    {"type": "image", "source": {"type": "base64", "data": PICTURE}},
]
ITEMS = [
    *user(
        [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": f"data:;base64,{PICTURE}"}]
    ),
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
    {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "a"},
]
ANTHROPICS = {
    "system": "a",
    "messages": [
        *user("a"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        *user(BLOCKS),
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
}
SOUND = {
    "/v1/chat/completions": {
        "messages": [
            *user(
                [
                    {"type": "text", "text": "a"},
                    {"type": "image_url", "image_url": {"url": f"data:;base64,{PICTURE}"}},
                ]
            ),
            calling(("f", {"a": 1})),
            {"role": "tool", "tool_call_id": "abcdefgh0", "content": "a"},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": FORM},
        "max_tokens": 3,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 1,
        "reasoning_effort": "low",
        **SAMPLERS,
    },
    "/v1/completions": {
        "prompt": [[5, 6]],
        "echo": True,
        "logprobs": 1,
        "max_tokens": 3,
        "grammar": 'root ::= "a"+',
        "stream": True,
        "seed": 1,
        "n": 2,
    },
    "/v1/responses": {
        "input": ITEMS,
        "tools": [{"type": "function", **TOOL["function"]}],
        "text": {"format": FORM},
    }
    | {"max_output_tokens": 3, "reasoning": {"effort": "low"}, "include": ["a"], **SAMPLERS, "stream": True},
    "/v1/messages": {
        **ANTHROPICS,
        "max_tokens": 3,
        "stop_sequences": ["a"],
        "output_config": {"format": FORM},
    },
    "/v1/messages/count_tokens": ANTHROPICS,
    "/v1/embeddings": {"input": ["a"], "encoding_format": "base64", "dimensions": 64, "truncate": True},
    "/v1/rerank": {"model": "ranker", "query": "a", "documents": ["a", {"text": "b"}], "top_n": 1},
    "/tokenize": {"content": "a", "add_special": True},
    "/detokenize": {"tokens": [5]},
}
ODD = [
    None,
    True,
    0,
    -1,
    2,
    1000,
    2**31,
    2**64,
    10**400,
    1e-300,
    1e308,
    -0.5,
    float("nan"),
    "",
    "\0",
    "\ud800",
]
ODD += ["a" * 70_000, "<|im_end|>", "<__media__>", "{{ 1 }}", "(", "function", "text", "assistant", "$ref"]
ODD += [[], {}, [[]], [None], [{}], [""], {"": None}, {"type": []}, {"$ref": "#"}, [0] * 3000]
ODD += [json.loads("[" * 150 + "]" * 150), json.loads('{"a":' * 900 + "1" + "}" * 900)]


def places(value):
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.fixture(scope="module")
def tolerant(seeing_files, cross_encoder):
    with Server(
        f"a={seeing_files('gemma3', n_ctx=1024)[0].parent}", f"ranker={cross_encoder.path}"
    ) as server:
        yield server
        assert server.metric("model_restarts") == 0


@pytest.mark.parametrize("route", SOUND)
def test_malformed_and_extreme_requests(tolerant, route):
    """Each value of a sound request is replaced in turn, and then several at once."""
    sound = {"model": "a", **SOUND[route]}
    assert tolerant.http.post(route, json=sound).status_code == 200

    def send(*changes):
        body = copy.deepcopy(sound)
        found = list(places(body))
        for place, odd in changes:
            holder, key = found[place]
            holder[key] = odd
        reply = tolerant.http.post(route, content=json.dumps(body))
        assert reply.status_code in (200, 400, 404), (reply.text, [found[place][1] for place, _ in changes])
        assert "server_error" not in reply.text and "api_error" not in reply.text

    n_places = len(list(places(sound)))
    for place in range(n_places):
        for odd in random.Random(place).sample(ODD, 12):
            send((place, odd))

    @settings(max_examples=60)
    @given(
        st.lists(st.tuples(st.integers(0, n_places - 1), st.integers(0, len(ODD) - 1)), max_size=3),
        st.binary(),
    )
    def several(changes, junk):
        send(*((place, ODD[number]) for place, number in changes))
        assert tolerant.http.post(route, content=junk).status_code == 400

    several()
