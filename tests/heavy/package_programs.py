"""Packages that are written for llama-cpp-python, used as their manuals say, on the peer or on llamapy.

python package_programs.py NAME PEERS_SITE_PACKAGES|llamapy CHAT_MODEL EMBEDDING_MODEL
"""

import asyncio
import enum
import json
import sys

import pydantic

ASK = "What is the capital of France?"
TEXTS = ["Llamas live in the Andes.", "Paris is the capital of France.", "Bread needs yeast."]


class Name(enum.Enum):
    PARIS = "Paris"
    LIMA = "Lima"


class City(pydantic.BaseModel):
    """A city."""

    name: Name


def greedily(llama_cpp):
    """These two plugins have no option for the temperature, and a seed gives other text here."""
    for name in ("__call__", "create_chat_completion"):
        method = getattr(llama_cpp.Llama, name)
        setattr(
            llama_cpp.Llama,
            name,
            lambda *given, method=method, **named: method(
                *given, **named | {"temperature": 0, "max_tokens": 16}
            ),
        )


def llm_command(*words):
    from click.testing import CliRunner
    from llm.cli import cli

    result = CliRunner().invoke(cli, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def llm_gguf(chat, embedding):
    import llama_cpp
    import llm

    greedily(llama_cpp)
    llm_command("gguf", "register-model", "smol", chat)
    llm_command("gguf", "register-embed-model", "mini", embedding)
    talk = llm.get_model("gguf/smol").conversation()
    return [
        list(talk.prompt(ASK)),
        talk.prompt("And of Peru?").text(),
        llm.get_embedding_model("gguf/mini").embed(ASK),
    ]


def llm_llama_cpp(chat, _embedding):
    import llama_cpp
    import llm

    greedily(llama_cpp)
    llm_command("llama-cpp", "add-model", chat, "--alias", "smol", "--llama2-chat")
    return [
        list(llm.get_model("gguf").prompt("The capital of France is", path=chat)),
        llm.get_model("smol").prompt(ASK).text(),
    ]


def txtai(chat, embedding):
    from txtai import LLM, Embeddings

    index, llm = Embeddings(path=embedding, content=True), LLM(chat)
    index.index(TEXTS)
    options = {"maxlength": 12, "temperature": 0}
    return [
        index.search(ASK, 3),
        llm(ASK, **options),
        list(llm(ASK, stream=True, defaultrole="user", **options)),
    ]


def raglite(_chat, _embedding):
    """It takes only models of a hub, and calls through LiteLLM, with a chat handler of its own."""
    import litellm
    from raglite import RAGLiteConfig, rag
    from raglite._embed import embed_strings

    config = RAGLiteConfig(
        llm="llama-cpp-python/us/model/chat.gguf@2048",
        embedder="llama-cpp-python/us/model/embedding.gguf@512",
        reranker=None,
    )
    chat = [{"role": "user", "content": ASK}]
    tool = {"type": "function", "function": {"name": "visit", "parameters": City.model_json_schema()}}
    options = {"model": config.llm, "messages": chat, "temperature": 0, "max_tokens": 24}
    calling = options | {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "visit"}}}
    call = litellm.completion(**calling).choices[0].message.tool_calls[0].function
    deltas = [chunk.choices[0].delta for chunk in litellm.completion(**calling, stream=True)]
    formed = litellm.completion(**options, response_format=City).choices[0].message.content
    assert next(rag([*chat], config=config), None) is not None  # it samples, so its text is not compared
    return [
        litellm.completion(**options).choices[0].message.content,
        [chunk.choices[0].delta.content for chunk in litellm.completion(**options, stream=True)],
        [call.name, json.loads(call.arguments), json.loads(formed)],
        json.loads("".join(each.tool_calls[0].function.arguments for each in deltas if each.tool_calls)),
        embed_strings(TEXTS, config=config).astype(float).tolist(),
    ]


def kani(chat, _embedding):
    from kani import ChatRole, Kani, PromptPipeline
    from kani.engines.llamacpp import LlamaCppEngine

    pipeline = (
        PromptPipeline()
        .wrap(role=ChatRole.USER, prefix="<|im_start|>user\n", suffix="<|im_end|>\n")
        .wrap(role=ChatRole.ASSISTANT, prefix="<|im_start|>assistant\n", suffix="<|im_end|>\n")
        .conversation_fmt(generation_suffix="<|im_start|>assistant\n")
    )

    async def talk():
        engine = LlamaCppEngine(model_path=chat, prompt_pipeline=pipeline, temperature=0, max_tokens=16)
        ai = Kani(engine)
        said = [await ai.chat_round_str(ASK), [each async for each in ai.chat_round_stream("And of Peru?")]]
        await engine.close()
        return said

    return asyncio.run(talk())


def lm_format_enforcer(chat, _embedding):
    from llama_cpp import Llama, LogitsProcessorList
    from lmformatenforcer import JsonSchemaParser, RegexParser
    from lmformatenforcer.integrations import llamacpp

    llm = Llama(chat)
    vocabulary = llamacpp.build_token_enforcer_tokenizer_data(llm)
    processors = (
        LogitsProcessorList([llamacpp.build_llamacpp_logits_processor(vocabulary, parser)])
        for parser in (JsonSchemaParser(City.model_json_schema()), RegexParser(r" \d{4}\."))
    )
    return [llm(ASK, temperature=0, max_tokens=32, logits_processor=each)["choices"] for each in processors]


def llama_cpp_agent(chat, _embedding):
    from llama_cpp import Llama
    from llama_cpp_agent import LlamaCppAgent, LlamaCppFunctionTool, MessagesFormatterType
    from llama_cpp_agent.llm_output_settings import LlmStructuredOutputSettings, LlmStructuredOutputType
    from llama_cpp_agent.providers import LlamaCppPythonProvider

    def visit(city: Name) -> str:
        """Visit a city.

        Args:
            city: Where to go.
        """
        return f"Visited {city}."

    provider = LlamaCppPythonProvider(Llama(chat, n_ctx=2048))
    settings = provider.get_provider_default_settings()
    settings.temperature, settings.max_tokens, settings.repeat_penalty = 0, 80, 1

    def ask(form):
        agent = LlamaCppAgent(provider, predefined_messages_formatter_type=MessagesFormatterType.CHATML)
        return str(
            agent.get_chat_response(ASK, llm_sampling_settings=settings, structured_output_settings=form)
        )

    formed = LlmStructuredOutputSettings.from_pydantic_models([City], LlmStructuredOutputType.object_instance)
    calling = LlmStructuredOutputSettings.from_llama_cpp_function_tools([LlamaCppFunctionTool(visit)])
    return [ask(None), ask(formed), ask(calling)]


PROGRAMS = [llm_gguf, llm_llama_cpp, txtai, raglite, kani, lm_format_enforcer, llama_cpp_agent]

if __name__ == "__main__":
    name, binding, *models = sys.argv[1:]
    if binding == "llamapy":
        import llamapy.llama_cpp

        llamapy.llama_cpp.install()
    else:
        sys.path.append(binding)
    result = globals()[name](*models)
    assert ("llamapy" in sys.modules) == (binding == "llamapy")
    print(f"\n{json.dumps(result)}")
