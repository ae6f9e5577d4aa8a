"""llamapy.llama_cpp, against llama-cpp-python itself, and where it differs on purpose."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peer_programs
import pytest
from helpers import noise, run, script, shown, user
from peer_programs import PROGRAMS, Setting, plain
from serving import ANSWER, actor

import llamapy
from llamapy import llama_cpp
from llamapy._prompt.template import ChatTemplate
from llamapy.llama_cpp import Llama, llama_chat_format

pytestmark = pytest.mark.one_engine


@pytest.fixture(scope="module")
def ours(smol, minilm):
    return Setting("llamapy.llama_cpp", str(smol.path), str(minilm.path))


@pytest.fixture(scope="module")
def peers(ours):
    python = os.environ.get("LLAMAPY_TEST_PEER_PYTHON", "")
    if not Path(python).is_file():
        pytest.skip("LLAMAPY_TEST_PEER_PYTHON is not set")
    return json.loads(run(python, peer_programs.__file__, "llama_cpp", ours.path, ours.embedding_path).stdout)


def differences(found, expected, where=""):
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        return [each for key in found for each in differences(found[key], expected[key], f"{where}.{key}")]
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return [
            each
            for n, pair in enumerate(zip(found, expected, strict=True))
            for each in differences(*pair, f"{where}.{n}")
        ]
    is_close = isinstance(found, float) and isinstance(expected, float) and abs(found - expected) < 0.02
    return [] if is_close or found == expected else [f"{where}: {found!r}, but the peer has {expected!r}"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_it_gives_on_the_peer(ours, peers, name):
    found = differences(plain(PROGRAMS[name](ours)), peers[name])
    assert not found, "\n".join(found)


def test_threads_share_a_llama_and_llamas_share_weights(path):
    with Llama(str(path)) as first, Llama(str(path), chat_format="alpaca", n_ctx=256) as second:
        assert first._weights is second._weights

        def complete(number):
            return first(f"Number {number}: " * 30, max_tokens=20, temperature=0, logit_bias={2: -100})[
                "choices"
            ]

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(complete, range(8))) == list(map(complete, range(8)))
        first.close()
        assert second("a", max_tokens=1)["usage"]["prompt_tokens"] == 1
        with pytest.raises(RuntimeError, match="closed"):
            first("a")


def test_a_seed_repeats_a_run_of_replies(path):
    def replies(seed):
        llm = Llama(str(path), seed=seed)
        return [llm("a", temperature=2)["choices"][0]["text"] for _ in range(2)]

    assert replies(1) == replies(1) != replies(2) and len(set(replies(1))) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"numa": True},
        {"tokenizer": object()},
        {"draft_model": print},
        {"chat_handler": print},
        {"chat_format": "saiga"},
        {"type_k": 99},
        {"n_gpu_layers": 1},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(path, options):
    if "n_gpu_layers" in options and llama_cpp.llama_supports_gpu_offload():
        pytest.skip("it can be honoured here")
    with pytest.raises(ValueError, match=next(iter(options))):
        Llama(str(path), **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-2", "^[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A $^[INST] V [/INST]"),
        ("mistral-instruct", "^[INST] S\n\nU [/INST]A</s>[INST] V [/INST]"),
        ("vicuna", "^S USER: U ASSISTANT: A</s>USER: V ASSISTANT:"),
        (
            "zephyr",
            "^<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n<|user|>\nV</s>\n<|assistant|>\n",
        ),
    ],
)
def test_chat_formats(path, name, expected):
    model = Llama(str(path), chat_format=name)._model
    chat = [
        {"role": role, "content": text}
        for role, text in zip(("system", "user", "assistant", "user"), "SUAV", strict=True)
    ]
    spelled = expected.replace("^", model.vocab.text(model.vocab.bos)).replace(
        "$", model.vocab.text(model.vocab.eos)
    )
    assert model.detokenize(model.chat_tokens(chat), special=True) == spelled


@pytest.mark.parametrize("name", llama_chat_format.FORMATS)
def test_every_format_takes_tools(path, name):
    tool = {
        "type": "function",
        "function": {"name": "go", "parameters": {"type": "object", "properties": {}}},
    }
    llm = Llama(str(path), chat_format=name, n_ctx=0, kv_overrides={"llama.context_length": 2048})
    reply = llm.create_chat_completion(user("Go."), tools=[tool], tool_choice=tool, temperature=0)
    assert reply["choices"][0]["message"]["function_call"]["name"] == "go"


def test_calls_in_a_stream_as_openais_objects_and_in_the_old_form(tmp_path):
    llm, run_tool = (
        Llama(str(actor(tmp_path / "m.gguf", "run", {"cmd": "ls"}))),
        {"name": "run", "parameters": {"type": "object", "properties": {"cmd": {"type": "string"}}}},
    )
    chunks = list(llm.create_chat_completion_openai_v1(user("Go."), functions=[run_tool], stream=True))
    calls = [call.function for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (calls[0].name, "".join(call.arguments for call in calls)) == ("run", '{"cmd": "ls"}')
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    history = [
        *user("Go."),
        {"role": "assistant", "content": None, "function_call": {"name": "run", "arguments": "{}"}},
    ]
    reply = llm.create_chat_completion_openai_v1(
        [*history, {"role": "function", "name": "run", "content": "ok"}], functions=[run_tool]
    )
    assert reply.choices[0].message.content == ANSWER


def test_a_vision_handler_names_a_projector(seeing_files):
    path, projector = seeing_files("gemma3")
    llm = Llama(str(path), chat_handler=llama_chat_format.Qwen25VLChatHandler(clip_model_path=str(projector)))
    chat, context = shown(noise(), "What?"), llamapy.Model(path, mmproj=projector).context()
    reply = llm.create_chat_completion(chat, temperature=0, max_tokens=8)["choices"][0]["message"]["content"]
    assert reply == context.generate(chat, temperature=0, max_tokens=8).text


def test_a_disk_cache_and_a_state_of_the_peers(path, tmp_path):
    llm = Llama(str(path))
    llm.set_cache(llama_cpp.LlamaDiskCache(str(tmp_path)))
    llm("word " * 60, max_tokens=1)
    assert (
        llm._model.context(cache_dir=tmp_path).generate("word " * 60, max_tokens=1).usage.cached_tokens > 250
    )
    llm.load_state(llama_cpp.LlamaState([7, 8, 9, 0], None, 3, b"another format", 14, 0))
    assert list(llm.eval_tokens) == [7, 8, 9]


def test_install_makes_the_old_name_find_it(path):
    source = """
        import llamapy.llama_cpp as ours
        sys.modules["llama_cpp"] = sys
        try:
            ours.install()
        except ImportError as error:
            print(error)
        del sys.modules["llama_cpp"]
        ours.install()
        ours.install()
        from llama_cpp import Llama
        from llama_cpp.llama_grammar import LlamaGrammar
        import llama_cpp.llama_chat_format
        assert (Llama, LlamaGrammar) == (ours.Llama, ours.LlamaGrammar) and llama_cpp is ours
    """
    assert "already loaded" in script(source, path).stdout


@pytest.mark.parametrize("grammar", [None, "root ::= [a-z]{40}"])
def test_generate_takes_one_step_for_each_token_that_is_taken(path, grammar):
    llm, wanted, lengths = Llama(str(path)), [], []
    letters = llm.tokenize(b"abcdef", add_bos=False)

    def steer(tokens, logits):
        lengths.append((len(tokens), llm.n_tokens))
        return np.where(np.arange(len(logits)) == wanted[-1], 0, -np.inf).astype(np.float32)

    llm("an earlier call", max_tokens=3)
    options = {"logits_processor": steer, "grammar": grammar and llama_cpp.LlamaGrammar.from_string(grammar)}
    tokens = llm.generate([5, 6], **options)
    for letter in letters:
        wanted.append(letter)
        assert next(tokens) == letter
        assert llm.scores[-1].shape == (llm.n_vocab(),)  # the context is free meanwhile
    assert lengths == [(n, n) for n in range(2, 8)]


def test_generate_and_sample_give_the_token_that_ended_the_reply(tiny_file):
    llm = Llama(str(tiny_file(script=(b"ab", "<|endoftext|>"))))
    said, end = itertools.islice(llm.generate([5], temp=0), 2)
    assert end == 0 != llm.token_eos()
    llm.reset()
    llm.eval([5, said])
    assert llm.sample(temp=0) == 0


def test_what_is_assigned_after_loading_takes_effect(path, seeing_files, tmp_path):
    def n_prompt(llm, messages=None):
        return llm.create_chat_completion(messages or user("hi"), max_tokens=1)["usage"]["prompt_tokens"]

    llm = Llama(str(path))
    own, alpaca = n_prompt(llm), n_prompt(Llama(str(path), chat_format="alpaca"))
    llm.chat_format = "alpaca"
    assert n_prompt(llm) == alpaca != own
    llm.chat_handler = llama_chat_format.Jinja2ChatFormatter(
        "{{ messages[0].content }}", "", ""
    ).to_chat_handler()
    assert n_prompt(llm) == 2
    llm.chat_handler = None
    for name, value in {"chat_format": "unheard of", "spm_infill": True, "tokenizer_": object()}.items():
        with pytest.raises(ValueError, match="not supported"):
            setattr(llm, name, value)
    assert n_prompt(llm) == alpaca
    llm.cache = llama_cpp.LlamaDiskCache(str(tmp_path))
    llm("a" * 100, max_tokens=1)
    assert list(tmp_path.iterdir())
    model, projector = seeing_files("idefics3", None)
    llm = Llama(str(model))
    llm.chat_handler = llama_chat_format.Llava15ChatHandler(str(projector))
    assert n_prompt(llm, shown(noise(), "hi")) > n_prompt(llm)


def test_a_chat_is_rendered_once(path, monkeypatch):
    llm, rendered, render = Llama(str(path)), [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *given, **named: rendered.append(1) or render(*given, **named)
    )
    usage = llm.create_chat_completion(user("hi"), max_tokens=3, logit_bias={0: -100, 2: -100})["usage"]
    assert len(rendered) == 1 and llm.n_tokens == usage["total_tokens"] - 1
