"""llamapy.llama_cpp, against llama-cpp-python itself, and where it differs on purpose."""

import functools
import gc
import itertools
import json
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import peer_programs
import pytest
from helpers import LANGUAGE_MODEL, differences, gpus, noise, run, script, shown, user, windows_lacks
from peer_programs import PROGRAMS, Setting, plain
from PIL import Image
from serving import ANSWER, actor

import llamapy
from llamapy import llama_cpp
from llamapy._prompt.template import ChatTemplate
from llamapy.llama_cpp import Llama, llama_chat_format, llama_tokenizer
from llamapy.llama_cpp._chat.formats import FORMATS

pytestmark = pytest.mark.one_engine


@pytest.fixture(scope="module")
def ours(smol, minilm, cross_encoder, path):
    return Setting("llamapy.llama_cpp", *map(str, (smol.path, minilm.path, cross_encoder.path, path)))


@pytest.fixture(scope="module")
def peers(ours, peer_python):
    return json.loads(run(peer_python, peer_programs.__file__, "llama_cpp", *ours.paths).stdout)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_it_gives_on_the_peer(ours, peers, name):
    found = differences(plain(PROGRAMS[name](ours)), peers[name])
    assert not found, "\n".join(found)


def test_threads_share_a_llama_and_llamas_share_weights(path):
    with Llama(str(path)) as first, Llama(str(path), chat_format="alpaca", n_ctx=256) as second:
        assert first._opened().weights is second._opened().weights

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
    llm = Llama(str(path))
    llm.set_seed(1)
    assert llm("a", temperature=2)["choices"][0]["text"] == replies(1)[0]


@pytest.mark.parametrize(("spm_infill", "expected"), [(False, "{0}ab{1}cd{2}"), (True, "{1}cd{0}ab{2}")])
def test_filling_in_the_middle(tiny_file, spm_infill, expected):
    markers = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
    llm = Llama(str(tiny_file(markers=markers)))
    llm.spm_infill = spm_infill
    llm("ab", suffix="cd", max_tokens=1)
    assert llm.detokenize(llm.input_ids, special=True).decode() == expected.format(*markers)


def test_a_character_that_the_limit_cuts_is_left_out(tiny_file):
    llm = Llama(str(tiny_file(script=(b"a", b"\xf0\x9f", b"\xa6\x99"))))
    for count, expected in [(2, ["a", ""]), (3, ["a", "🦙", ""])]:
        call = functools.partial(llm, [5], temperature=0, max_tokens=count)
        assert [chunk["choices"][0]["text"] for chunk in call(stream=True)] == expected
        assert call()["choices"][0]["text"] == "".join(expected)


def test_a_mistake_is_named(path):
    with pytest.raises(ValueError, match="type_k"):
        Llama(str(path), type_k=99)
    with pytest.raises(ValueError, match=r"chat_format 'chatlm'.*chatml"):
        Llama(str(path), chat_format="chatlm").create_chat_completion(user("hi"))


@pytest.mark.on_gpus
@pytest.mark.parametrize("n_gpu_layers", [1, 50])
def test_gpu_layers_are_used_or_else_warned_of_once(path, n_gpu_layers, recwarn):
    llm = Llama(str(path), n_gpu_layers=n_gpu_layers, op_offload=False)
    assert llm("a" * 100, max_tokens=2, logit_bias={0: -100, 2: -100})["usage"]["completion_tokens"] == 2
    is_on_gpu = set(llm._opened().model.placement.layers) != {"CPU"}
    warned = [each.filename for each in recwarn if "n_gpu_layers" in str(each.message)]
    assert (is_on_gpu, warned) == ((True, []) if gpus() else (False, [__file__]))


@windows_lacks("fork")
def test_a_llama_made_at_import_works_in_forked_children(path, adapter_paths):
    source = f"""
        import multiprocessing
        from llamapy.llama_cpp import Llama
        llm, embedder = Llama(path, lora_path={str(adapter_paths[0])!r}), Llama(path, embedding=True)
        llm.tokenize(b"a"), llm.n_tokens, llm.reset()
        def work(prompt):
            return llm(prompt, temperature=0)["choices"], embedder.embed(prompt)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(work, "abc") == list(map(work, "abc"))
    """
    script(source, path)


def test_numa_and_the_backends_can_be_set_up_at_any_time(path):
    source = """
        from llamapy import llama_cpp
        llm = llama_cpp.Llama(path, numa=True)
        llama_cpp.llama_backend_free()
        llama_cpp.set_verbose(False)
        with llama_cpp.suppress_stdout_stderr(disable=False):
            print("hidden")
        print(llm.numa, llm("a", max_tokens=1)["usage"]["prompt_tokens"])
    """
    assert script(source, path).stdout.split() == ["1", "1"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_every_message_and_is_the_same_as_a_function_and_by_name(path, name):
    llm, chat = Llama(str(path), chat_format=name), peer_programs.chat_of("SUAU")
    prompt = FORMATS[name](chat).prompt
    assert re.findall(r"Text \d", prompt) == [f"Text {number}" for number in range(4)]
    llm.create_chat_completion(chat, max_tokens=1)
    assert llm.detokenize(llm.input_ids, special=True).decode().lstrip().startswith(prompt.lstrip())


@pytest.mark.parametrize("name", [*FORMATS, "chatml-function-calling", "functionary"])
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


@pytest.mark.parametrize("name", ["Qwen25VLChatHandler", "Qwen3VLChatHandler"])  # the second is a fork's
def test_a_vision_handler_names_a_projector(seeing_files, name):
    path, projector = seeing_files("gemma3")
    handler = getattr(llama_chat_format, name)(clip_model_path=str(projector), force_reasoning=False)
    handler = pickle.loads(pickle.dumps(handler))
    llm = Llama(str(path), chat_handler=handler)
    chat, context = shown(noise(), "What?"), llamapy.Model(path, mmproj=projector).context()
    reply = llm.create_chat_completion(chat, temperature=0, max_tokens=8)["choices"][0]["message"]["content"]
    assert reply == context.generate(chat, temperature=0, max_tokens=8).text.removesuffix("\ufffd")


def test_a_vision_handlers_subclass_brings_a_template_and_loads_images(seeing_files, tmp_path):
    class Mine(llama_chat_format.Llava15ChatHandler):
        DEFAULT_SYSTEM_MESSAGE = "Look closely."
        CHAT_FORMAT = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"

        def load_image(self, image_url):
            return super().load_image(Path(image_url).as_uri())

    path, projector = seeing_files("gemma3")
    Image.fromarray(noise()).save(file := tmp_path / "a.png")
    chat = user([{"type": "image_url", "image_url": {"url": str(file)}}, {"type": "text", "text": "What?"}])
    llm = Llama(str(path), chat_handler=llama_chat_format.Llava15ChatHandler(str(projector)))
    with pytest.raises(ValueError, match="data:"):
        llm.create_chat_completion(chat)
    llm.chat_handler = Mine(str(projector))
    model = llamapy.Model(path, mmproj=projector, chat_template=Mine.CHAT_FORMAT)
    expected = model.chat_tokens([{"role": "system", "content": "Look closely."}, *shown(noise(), "What?")])
    assert llm.create_chat_completion(chat, max_tokens=1)["usage"]["prompt_tokens"] == len(expected)


def test_the_built_in_handlers_can_be_called(path):
    llm, chat = Llama(str(path)), user("hi")
    config = {"chat_template": llama_chat_format.CHATML_CHAT_TEMPLATE, "eos_token": {"content": "<|im_end|>"}}
    handlers = [
        llama_chat_format.chatml_function_calling,
        llama_chat_format.functionary_chat_handler,
        llama_chat_format.functionary_v1_v2_chat_handler,
        llama_chat_format.hf_tokenizer_config_to_chat_completion_handler(config),
    ]
    expected = llm.create_chat_completion(chat, temperature=0, max_tokens=4, repeat_penalty=1.1)["choices"]
    assert [each(llm, chat, temperature=0, max_tokens=4)["choices"] for each in handlers] == [expected] * 4


def test_a_tokenizer_of_transformers(smol):
    folder = huggingface_hub.snapshot_download(LANGUAGE_MODEL, allow_patterns="*token*.json")
    llm = Llama(str(smol.path), tokenizer=llama_tokenizer.LlamaHFTokenizer.from_pretrained(folder))
    assert llm.tokenize("Größe x".encode()) == smol.tokenize("Größe x")
    assert llm.detokenize(smol.tokenize(" x"), prev_tokens=smol.tokenize("a")) == b" x"
    ask = functools.partial(llm.create_chat_completion, user("Hi."), temperature=0, max_tokens=4)
    expected, llm.chat_handler = ask(), llama_chat_format.hf_autotokenizer_to_chat_completion_handler(folder)
    assert plain(ask()) == plain(expected)
    prompt = llama_chat_format.hf_autotokenizer_to_chat_formatter(folder)(messages=user("Hi.")).prompt
    assert smol.tokenize(prompt) == smol.chat_tokens(user("Hi."))


def test_a_tokenizer_and_a_drafter_of_ones_own(path):
    class Shouting(llama_cpp.LlamaTokenizer):
        def tokenize(self, text, add_bos=True, special=True):
            return super().tokenize(text.upper(), add_bos, special)

    llm = Llama(str(path))
    expected = llm("ABC", temperature=0)["choices"]
    llm.tokenizer_, llm.draft_model = Shouting(llm), lambda tokens: tokens[:2]
    assert llm("abc", temperature=0)["choices"] == expected
    assert Shouting.from_ggml_file(str(path)).encode("abc") == llm.tokenize(b"ABC")


def test_states_in_a_disk_cache_outlive_it(path, tmp_path):
    llm = Llama(str(path), seed=5)
    llm.eval(tokens := llm.tokenize(b"word " * 20))
    llama_cpp.LlamaDiskCache(str(tmp_path))[tokens] = llm.save_state()
    cache, other = llama_cpp.LlamaDiskCache(str(tmp_path)), Llama(str(path))
    assert tokens[:3] in cache and [0] not in cache and cache[tokens].seed == 5
    other.load_state(cache[tokens[:3]])
    assert np.array_equal(other.scores[-1], llm.scores[-1])
    cache.capacity_bytes = cache.cache_size
    llm.n_tokens = 2
    cache[[9]] = llm.save_state()
    assert list(cache.cache) == [(9,)]


@pytest.mark.parametrize("module", ["llamapy.llama_cpp._state", "llamapy.llama_cpp.llama"])
def test_a_state_is_where_earlier_pickles_and_the_peers_look_for_it(module):
    assert pickle.loads(f"c{module}\nLlamaState\n.".encode()) is llama_cpp.LlamaState


def test_tokens_can_be_restored_through_the_attributes(path):
    for names in itertools.permutations(["n_tokens", "input_ids", "scores"]):
        llm = Llama(str(path))
        for name in names:
            setattr(llm, name, {"n_tokens": 3, "input_ids": np.array([7, 8, 9, 0, 0]), "scores": None}[name])
        assert list(llm.eval_tokens) == [7, 8, 9]


def test_a_dropped_llama_is_freed_at_once(path):
    llm = Llama(str(path), kv_overrides={"llama.context_length": 768})
    llm.create_chat_completion(user("hi"), max_tokens=1)
    weights = weakref.ref(llm._opened().weights)
    gc.disable()
    try:
        del llm
        assert weights() is None
    finally:
        gc.enable()


def test_a_disk_cache_and_a_state_of_the_peers(path, tmp_path):
    llm = Llama(str(path))
    llm.set_cache(llama_cpp.LlamaDiskCache(str(tmp_path)))
    llm("word " * 60, max_tokens=1)
    assert (
        llm._opened()
        .model.context(cache_dir=tmp_path)
        .generate("word " * 60, max_tokens=1)
        .usage.cached_tokens
        > 250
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
        import importlib.metadata
        from llama_cpp._utils import suppress_stdout_stderr
        assert importlib.metadata.version("llama-cpp-python") == llama_cpp.__version__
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
