"""Libraries that import llama_cpp by name, unchanged, and the manual's recipes for other frameworks."""

import os
import re
import sys
from typing import Literal

import pydantic
import pytest
from helpers import ROOT, run, user
from serving import Server

import llamapy.llama_cpp

llamapy.llama_cpp.install()
QUIET = {"HAYSTACK_TELEMETRY_ENABLED": "False", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
os.environ.update(QUIET)

PROMPT = "The capital of France is"
ASK = "What is the capital of France?"


class City(pydantic.BaseModel):
    name: Literal["Paris", "Lima"]


def test_langchain_community(smol, minilm):
    from langchain_community.chat_models import ChatLlamaCpp
    from langchain_community.embeddings import LlamaCppEmbeddings
    from langchain_community.llms import LlamaCpp

    settings = {"model_path": str(smol.path), "temperature": 0, "rope_freq_base": 0}
    llm, chat = LlamaCpp(**settings, max_tokens=4), ChatLlamaCpp(**settings, max_tokens=64)
    assert "Paris" in llm.invoke(PROMPT) and "".join(llm.stream(PROMPT)) == llm.invoke(PROMPT)
    assert llm.get_num_tokens(PROMPT) == 5
    assert "Paris" in chat.invoke(ASK).content and "Paris" in "".join(
        each.content for each in chat.stream(ASK)
    )
    assert chat.with_structured_output(City).invoke(ASK) == City(name="Paris")
    embeddings = LlamaCppEmbeddings(model_path=str(minilm.path))
    expected = minilm.embedder().embed("A llama.", normalize=False)[0]
    assert embeddings.embed_documents(["A llama."])[0] == pytest.approx(expected, abs=0.01)
    assert embeddings.embed_query("A llama.") == pytest.approx(expected, abs=0.01)


def test_llama_index(smol):
    from llama_index.llms.llama_cpp import LlamaCPP

    llm = LlamaCPP(model_path=str(smol.path), temperature=0, max_new_tokens=4, context_window=1024)
    assert "Paris" in llm.complete(PROMPT).text and llm.metadata.context_window == 1024
    assert list(llm.stream_complete(PROMPT))[-1].text == llm.complete(PROMPT).text


def test_haystack(smol):
    from haystack.dataclasses import ChatMessage
    from haystack_integrations.components.generators.llama_cpp import LlamaCppChatGenerator

    settings = {"model": str(smol.path), "generation_kwargs": {"temperature": 0, "max_tokens": 12}}
    chat, chunks = LlamaCppChatGenerator(**settings), []
    chat.warm_up()
    expected = smol.context().generate(user(ASK), max_tokens=12, temperature=0).text
    for callback in (None, chunks.append):
        assert (
            chat.run([ChatMessage.from_user(ASK)], streaming_callback=callback)["replies"][0].text == expected
        )
    assert "".join(chunk.content for chunk in chunks) == expected


def test_instructor(smol):
    import instructor
    from llama_cpp import Llama

    create = instructor.patch(
        create=Llama(str(smol.path), n_ctx=2048).create_chat_completion_openai_v1,
        mode=instructor.Mode.JSON_SCHEMA,
    )
    assert create(messages=user(ASK), response_model=City, temperature=0).name == "Paris"


RECIPES = re.findall(
    r"(?s)\n### ([^\n]+)\n.*?```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text("utf-8")
)


@pytest.mark.parametrize("source", [pytest.param(source, id=title) for title, source in RECIPES])
def test_a_recipe_of_the_manual(smol, source):
    with Server(smol.path, "--temp", "0", "-n", "200", "-t", "2") as server:
        source = source.replace("http://localhost:8000", server.url).replace("model.gguf", str(smol.path))
        assert "Paris" in run(sys.executable, "-c", source).stdout
