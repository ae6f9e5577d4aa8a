"""Keys, hosts, origins and sizes, and the app inside another."""

import asyncio

import anthropic
import httpx
import openai
import pytest
from helpers import GREEDY, script, user
from serving import Server
from starlette.applications import Starlette
from starlette.routing import Mount

import llamapy
from llamapy.server import create_app

pytestmark = pytest.mark.one_engine

KEY, SECRET = "sk-the-key", "the private words"
WITH_KEY = {"authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def server(path):
    flags = ["--allow-origin", "https://app.example", "--allow-host", "proxy.example", "--max-body", "5000"]
    with Server(path, "-v", *flags, env={"LLAMAPY_API_KEY": KEY}) as server:
        yield server
        assert "is loaded" in server.log and KEY not in server.log and SECRET not in server.log


def test_the_key(server):
    fields = {"model": "a", "messages": user(SECRET), "max_tokens": 1}
    with pytest.raises(openai.AuthenticationError):
        server.openai.chat.completions.create(**fields)
    with pytest.raises(anthropic.AuthenticationError):
        server.anthropic.messages.create(**fields)
    assert server.client(openai.OpenAI, "/v1", api_key=KEY).chat.completions.create(**fields).choices
    assert server.client(anthropic.Anthropic, api_key=KEY).messages.create(**fields).content
    for route in ("/metrics", "/v1/models", "/v1/models/a", f"/v1/models?key={KEY}"):
        assert server.http.get(route, headers={"x-api-key": b"\xff"}).status_code == 401
    assert server.http.get("/health").json() == {"status": "ok"}
    assert "models" in server.http.get("/health", headers=WITH_KEY).json()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "proxy.example"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.rebound.example"}, 403),
        ({"origin": "https://app.example"}, 200),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_hosts_and_origins(server, headers, status):
    reply = server.http.post("/tokenize", json={"content": SECRET}, headers=headers | WITH_KEY)
    assert reply.status_code == server.http.get("/health", headers=headers).status_code == status
    assert ("access-control-allow-origin" in reply.headers) == ("origin" in headers and status == 200)


def test_a_body_has_a_limit(server):
    for content in (b" " * 5001, iter([b" " * 3000] * 2)):
        reply = server.http.post("/v1/messages", content=content, headers=WITH_KEY)
        assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")
    as_saved = b'\xef\xbb\xbf{\r\n"content": "a"}\r\n'.ljust(5000)
    assert server.http.post("/tokenize", content=as_saved, headers=WITH_KEY).status_code == 200


def test_a_warning_when_exposed_without_a_key(path):
    """It listens on loopback all the same, which it is made to take for another address."""
    source = """
        from llamapy import _cli
        from llamapy.server import _command
        async def nothing(*_): pass
        _command.is_loopback, _command._Server.serve = lambda _: False, nothing
        sys.stderr = sys.stdout
        _cli.main(["server", path, "--port", "0", *sys.argv[2:]])
    """
    assert "anyone who can reach" in script(source, path).stdout
    assert "anyone who can reach" not in script(source, path, "--api-key", KEY).stdout


async def test_the_app_inside_another(context, tiny_file):
    embedder = llamapy.Model(tiny_file("bert")).embedder()
    outer = Starlette(routes=[Mount("/llm", create_app(context, embedder=embedder, name="mine"))])
    body = {"messages": user("Go."), "max_tokens": 9, **GREEDY}
    expected = context.generate(user("Go."), max_tokens=9, **GREEDY).text
    async with httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://own/llm") as http:
        replies = await asyncio.gather(*(http.post("/v1/chat/completions", json=body) for _ in range(3)))
        assert {(r.json()["model"], r.json()["choices"][0]["message"]["content"]) for r in replies} == {
            ("mine", expected)
        }
        assert (await http.post("/v1/messages", json=body | {"stream": True})).text.endswith(
            '"message_stop"}\n\n'
        )
        vector = (await http.post("/v1/embeddings", json={"input": "a"})).json()["data"][0]["embedding"]
        assert vector == embedder.embed("a")[0].tolist()
        preflight = {"origin": "https://app.example", "access-control-request-method": "POST"}
        assert (
            "access-control-allow-origin" not in (await http.options("/tokenize", headers=preflight)).headers
        )
        context.close()
        assert (await http.post("/v1/chat/completions", json=body)).status_code == 503
        assert (await http.get("/health")).status_code == 503
