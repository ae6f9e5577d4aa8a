"""An operator's defaults give way to the client, and the limits hold for what the client leaves out."""

import httpx
import numpy as np
import pytest
from generated import tiny_models
from helpers import user
from serving import Server, running

import llamapy
from llamapy._loading import measuring
from llamapy.server import create_app

pytestmark = pytest.mark.one_engine

_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }} {% if m.reasoning_content %}<think>"
_TURNS += "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
_TURNS += "{% if add_generation_prompt %}<|im_start|>assistant "
SWITCHED = _TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
ALWAYS = _TURNS + "{% endif %}"


@pytest.fixture(scope="module")
def server(tmp_path_factory, path, adapter_paths):
    folder = tmp_path_factory.mktemp("policy")
    script = ["<think>", b"Hmm.", "</think>", b"Yes."]
    for name, template in {"switched": SWITCHED, "always": ALWAYS}.items():
        tiny_models.write(folder / f"{name}.gguf", template=template, script=script, added=script[::2])
    (folder / "server.toml").write_text(f"""
        [models]
        off_by_variable = {{model = "switched.gguf", template_vars = {{enable_thinking = false}}}}
        off_by_effort = {{model = "switched.gguf", reasoning_effort = "none"}}
        off_by_budget = {{model = "switched.gguf", reasoning_budget = 0}}
        limited = {{model = "always.gguf", limits = {{reasoning_budget = 40}}}}
        budgeted = {{model = "always.gguf", reasoning_budget = 40}}
        cold = {{model = "{path}", limits = {{temperature = [0, 0.001]}}}}
        narrow = {{model = "{path}", top_k = 5, limits = {{top_k = [1, 1.5]}}}}
        adapted = {{model = "{path}", adapters = ["{adapter_paths[0]}"]}}
    """)
    with Server("--config", folder / "server.toml") as server:
        yield server


def reply(server, model, **fields):
    body = {"model": model, "messages": user("Go."), "max_tokens": 12} | fields
    return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]


def thinks(server, model, **fields):
    return bool(reply(server, model, temperature=0, **fields).get("reasoning_content"))


@pytest.mark.parametrize("model", ["off_by_variable", "off_by_effort", "off_by_budget"])
@pytest.mark.parametrize(
    "asked",
    [
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"reasoning_budget": 9},
    ],
    ids=str,
)
def test_a_client_that_asks_for_thinking_wins_over_a_default(server, model, asked):
    assert thinks(server, model, **asked) and not thinks(server, model)


@pytest.mark.parametrize("model", ["limited", "budgeted"])
def test_a_budget_does_not_turn_thinking_on(server, model):
    assert thinks(server, model) and not thinks(server, model, reasoning_effort="none")


@pytest.mark.parametrize("name", ["cold", "narrow"])
def test_what_a_request_leaves_out_is_within_the_limits(server, name):
    greedy = reply(server, "cold", temperature=0, ignore_eos=True)
    assert [reply(server, name, seed=seed, ignore_eos=True) for seed in range(3)] == [greedy] * 3


def test_a_name_with_an_adapter_embeds_with_it(server, model, adapter_paths):
    served = (
        server.openai.embeddings.create(model="adapted", input="a b", encoding_format="float")
        .data[0]
        .embedding
    )
    assert abs(served - model.embedder().embed("a b")[0]).max() > 0.02
    expected = model.embedder(adapters=[model.adapter(adapter_paths[0])]).embed("a b")[0]
    np.testing.assert_allclose(served, expected, atol=1e-4)


def test_a_prompt_that_memory_is_too_short_for_makes_agents_compact(tiny_file, monkeypatch):
    context = llamapy.Model(tiny_file(n_ctx=2**16)).context()
    with running(create_app(context)) as url, httpx.Client(base_url=url, trust_env=False) as http:
        assert http.get("/v1/models").json()["data"][0]["max_input_tokens"] == 2**16
        monkeypatch.setattr(measuring, "fits", lambda *_: False)
        body = {"messages": user("a" * 5000), "max_tokens": 1}
        refusals = [http.post(f"/v1/{route}", json=body).json() for route in ("chat/completions", "messages")]
        assert "maximum context length is 1024 tokens" in refusals[0]["error"]["message"]
        assert "tokens > 1024 maximum" in refusals[1]["error"]["message"]
        assert http.get("/v1/models").json()["data"][0]["max_input_tokens"] == 1024


def test_a_loaded_models_length_is_what_its_memory_allows(tiny_file):
    """Its full length would take a terabyte."""
    with Server(tiny_file(n_ctx=2**24, width=256, layers=64), "--preload") as server:
        longest = server.http.get("/v1/models").json()["data"][0]["max_input_tokens"]
        assert 1024 < longest < 2**23
