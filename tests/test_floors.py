"""One use of each dependency. scripts/compare runs these on the lowest versions that are allowed, too."""

import importlib
import re
from typing import Literal

import gguf
import pydantic
import pytest
from helpers import GREEDY, cli, shown, sound, user
from serving import ANSWER, Server, actor

import llamapy

pytestmark = pytest.mark.one_engine


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "llama"]
    is_tame: bool


def weather(city: Literal["Oslo"]):
    """Tell the weather.

    Args:
        city: Where.
    """


def test_constraints(context):
    assert isinstance(context.generate(user("a"), schema=Pet, max_tokens=200, seed=1).parsed, Pet)
    assert re.fullmatch("[a-c]{5}", context.generate("a", regex="[a-c]{5}").text)


def test_tools(tmp_path):
    file = actor(tmp_path / "m.gguf", "weather", {"city": "Oslo"})
    (call,) = llamapy.Model(file).context().generate(user("a"), tools=[weather]).tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    with Server(file) as server:
        chunks = server.openai.chat.completions.create(model="", messages=user("a"), stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
        assert server.metric("tokens_total") > 0


def test_a_sound(seeing):
    part = {"type": "audio", "audio": sound(0.3, rate=44100, channels=2, form="FLAC")}
    assert seeing("qwen2a").context().generate(shown(part), max_tokens=1, **GREEDY).tokens


def test_the_hub(hub, path):
    hub.files = {"m-Q8_0.gguf": path.read_bytes()}
    assert "Q8_0" in cli("estimate", "us/model", env=hub.env).stdout
    cli("pull", "us/model", env=hub.env)
    assert "us/model:Q8_0" in cli("list", env=hub.env).stdout
    cli("rm", "us/model", "--yes", env=hub.env)
    assert "us/model" not in cli("list", env=hub.env).stdout


def test_the_newest_architecture_of_adapters_is_known():
    assert "gemma4" in gguf.MODEL_ARCH_NAMES.values()


def test_frameworks(path):
    for package in ("langchain_core", "llama_index.core", "lm_eval"):
        pytest.importorskip(package)
    langchain, llama_index, lm_eval = (
        importlib.import_module(f"llamapy.{name}") for name in ("langchain", "llama_index", "lm_eval")
    )
    options = {"model": str(path), "max_tokens": 8, "temperature": 0}
    said = llamapy.Model(path).context().generate(user("a"), max_tokens=8, temperature=0).text
    assert langchain.ChatLlamapy(**options).invoke("a").text == said
    assert llama_index.Llamapy(**options).complete("a").text == said
    assert lm_eval.LlamapyLM(str(path)).tok_encode("a")
