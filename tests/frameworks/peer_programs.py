"""Programs for llama-cpp-python's API. They run on the peer and on llamapy, which must agree.

python peer_programs.py llama_cpp|llamapy.llama_cpp CHAT_MODEL EMBEDDING_MODEL RERANK_MODEL TINY_MODEL
"""

import copy
import ctypes
import functools
import importlib
import inspect
import json
import pickle
import re
import sys
from itertools import islice

import numpy as np

PROGRAMS = {}
PROMPT = "The capital of France is"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name three colours."}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Lima"]}}, "required": ["city"]}


class Setting:
    def __init__(self, module, *paths):
        self.api = importlib.import_module(module)
        self.paths = self.path, self.embedding_path, self.rerank_path, self.tiny_path = paths

    def module(self, name):
        return importlib.import_module(f"{self.api.__name__}.{name}")

    def open(self, path=None, **options):
        return self.api.Llama(
            path or self.path,
            **{"verbose": False, "n_threads": 1, "n_threads_batch": 1, "flash_attn": False} | options,
        )

    @functools.cached_property
    def llm(self):
        return self.open(logits_all=True)


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def failure(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__
    return None


def chat_of(roles):
    names = {"S": "system", "U": "user", "A": "assistant"}
    return [{"role": names[role], "content": f"Text {number}."} for number, role in enumerate(roles)]


@program
def order_of_parameters(s):
    names = [
        "__init__",
        "__call__",
        "create_completion",
        "create_chat_completion",
        "embed",
        "create_embedding",
    ]
    names += ["tokenize", "detokenize", "generate", "sample", "from_pretrained"]
    return {name: list(inspect.signature(getattr(s.api.Llama, name)).parameters) for name in names}


@program
def attributes(s):
    llm = s.open(n_ctx=300, n_batch=128, tensor_split=None, numa=False, rope_freq_base=5000, yarn_orig_ctx=9)
    names = "cache chat_format chat_handler draft_model kv_overrides last_n_tokens_size lora_base lora_path"
    names += " lora_scale n_batch n_threads n_threads_batch n_tokens numa spm_infill tensor_split verbose"
    fields = "n_ctx n_batch n_ubatch n_threads pooling_type rope_freq_base yarn_orig_ctx embeddings type_k"
    return [
        {name: getattr(llm, name) for name in names.split()},
        {name: getattr(llm.context_params, name) for name in fields.split()},
        [llm.model_params.n_gpu_layers, llm.model_params.split_mode, llm.model_params.vocab_only],
        [llm.pooling_type(), list(llm._chat_handlers), llm.longest_token_prefix([1, 2, 3], [1, 2, 4, 3])],
        [llm._model.token_get_text(llm.token_eos()), llm._model.n_ctx_train(), llm._model.add_bos_token()],
        sorted({*llm.__getstate__()} - {"tokenizer"}),
    ]


@program
def plain_c_functions(s):
    lines = []
    callback = s.api.llama_log_callback(lambda level, text, _data: lines.append(text))
    s.api.llama_backend_init()
    s.api.llama_log_set(callback, ctypes.c_void_p())
    s.open(s.tiny_path)
    s.api.llama_log_set(s.api.llama_log_callback(0), ctypes.c_void_p())
    return [
        any(b"n_vocab" in line for line in lines),
        [s.api.llama_supports_mmap(), s.api.llama_max_devices()],
        [b"CPU" in s.api.llama_print_system_info(), s.api.llama_context_default_params().n_batch],
    ]


@program
def copies(s):
    llm = s.open(chat_format="chatml", n_ctx=256)
    return [
        [each.chat_format, each.n_ctx(), each(PROMPT, temperature=0, max_tokens=2)]
        for each in (pickle.loads(pickle.dumps(llm)), copy.deepcopy(llm))
    ]


@program
def facts(s):
    llm, names = s.llm, ["n_ctx", "n_embd", "n_vocab", "token_bos", "token_eos", "token_nl"]
    sizes = [
        (each.n_ctx(), each.context_params.n_ctx)
        for each in (s.open(n_ctx=0), s.open(n_ctx=300, n_gpu_layers=-1, f16_kv=True))
    ]
    constants = [
        "LLAMA_SPLIT_MODE_ROW",
        "LLAMA_POOLING_TYPE_LAST",
        "GGML_TYPE_Q8_0",
        "LLAMA_ROPE_SCALING_TYPE_YARN",
    ]
    return [
        [getattr(llm, name)() for name in names],
        llm.metadata,
        sizes,
        [getattr(s.api, name) for name in constants],
    ]


@program
def tokens(s):
    text = "<|im_start|>Größe 🦙 x".encode()
    plain, special = s.llm.tokenize(text), s.llm.tokenize(text, add_bos=False, special=True)
    pieces = [s.llm.detokenize([token]).hex() for token in special]
    return (
        plain,
        special,
        pieces,
        s.llm.detokenize(special, special=True).hex(),
        s.llm.tokenizer().decode(plain),
        s.api.LlamaTokenizer(s.llm).encode("<|im_end|> a"),
    )


@program
def completions(s):
    call = functools.partial(s.llm, temperature=0)
    return [
        call(PROMPT),
        call(PROMPT, max_tokens=-1, stop=["."], echo=True, model="mine"),
        call(s.llm.tokenize(PROMPT.encode()), max_tokens=3),
        call("<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n", max_tokens=None),
        call(PROMPT, max_tokens=4, logit_bias={s.llm.tokenize(b" Lima")[0]: 100}),
        call(" a" * 509, max_tokens=20)["usage"],
    ]


@program
def numbers_of_any_kind(s):
    call = functools.partial(s.llm, PROMPT, temperature=0, max_tokens=2)
    return [
        *(call(max_tokens=each) for each in (3.0, 2.5, np.int64(1))),
        *(call(logprobs=each) for each in (True, False)),
        call(temperature=np.float32(0.5), top_k=1, top_p=1.5, min_p=0, seed=3, stop=None),
        call(temperature=-1, logit_bias={100: 100})["choices"],
        s.open(n_gpu_layers=50, tensor_split=[1, 1], op_offload=False)(PROMPT, temperature=0, max_tokens=2),
    ]


@program
def streamed_completions(s):
    def chunks(prompt, **options):
        return list(s.llm.create_completion(prompt, temperature=0, stream=True, **options))

    return [
        chunks(PROMPT, stop="argest", max_tokens=24),
        chunks(PROMPT, stop=["Paris is x"], max_tokens=8, echo=True),
        chunks(PROMPT, max_tokens=3, logprobs=1),
        chunks(PROMPT, max_tokens=2, logit_bias={1: 100}),
        chunks("🦙🦙🦙 🦙🦙🦙 🦙🦙🦙", max_tokens=9),
        chunks("one two three " * 6, max_tokens=12),  # a draft brings several tokens at once
    ]


@program
def options_of_the_engine(s):
    def logits(**options):
        llm = s.open(logits_all=True, **options)
        llm.eval(llm.tokenize(PROMPT.encode()))
        return llm.scores[llm.n_tokens - 1][:8] / 8

    causal = s.open(s.embedding_path, embedding=True, attention_type=s.api.LLAMA_ATTENTION_TYPE_CAUSAL)
    return [
        logits(yarn_attn_factor=0.8),
        logits(rope_freq_scale=0.5, yarn_beta_fast=8),
        logits(rope_scaling_type=s.api.LLAMA_ROPE_SCALING_TYPE_YARN, rope_freq_scale=0.5),
        causal.embed("Two alpacas sleep.")[:16],
    ]


@program
def log_probabilities(s):
    call = functools.partial(s.llm, PROMPT, temperature=0, max_tokens=3, logprobs=2)
    chat = s.llm.create_chat_completion(CHAT, temperature=0, max_tokens=3, logprobs=True, top_logprobs=2)
    echoed = call(echo=True)["choices"][0]["logprobs"]  # with no BOS, the peer's values are a token off
    entries = chat["choices"][0]["logprobs"]["content"]
    return (
        call(),
        [echoed[key][:7] for key in ("tokens", "text_offset")],
        [[each["token"], each["logprob"], each["top_logprobs"][0]["token"]] for each in entries],
    )


@program
def chats(s):
    stream = s.llm.create_chat_completion(CHAT, temperature=0, max_tokens=12, stream=True)
    return [
        s.llm.create_chat_completion(CHAT, temperature=0, max_tokens=12),
        list(stream),
        s.llm.create_chat_completion([CHAT[1] | {"sources": [object()]}], temperature=0, max_tokens=2),
        *(
            s.open(chat_format=name).create_chat_completion(CHAT[1:], temperature=0, max_tokens=6)
            for name in ("chatml", "llama-2", "zephyr", "chatml-function-calling")
        ),
    ]


@program
def formats(s):
    """Left out are the chats of which the peer drops a message, or to which it adds instructions."""
    module, both = s.module("llama_chat_format"), ["SU", "SUAUAU", "U", "UAU"]
    names = "llama2 llama3 qwen oasst_llama baichuan baichuan2 redpajama_incite mistrallite zephyr pygmalion"
    chats = dict.fromkeys([*names.split(), "chatml", "chatglm3", "openchat"], both)
    chats |= {"snoozy": both[:2], "mistral_instruct": both[2:], "gemma": both[2:], "saiga": ["U", "SU"]}
    return {
        name: [vars(getattr(module, f"format_{name}")(chat_of(each))) for each in chats[name]]
        for name in chats
    }


@program
def templates(s):
    module = s.module("llama_chat_format")
    source = (
        "{{ bos_token }}{% for m in messages %}\n  {% generation %}[{{ m.role }}: {{ m.content }}]"
        "{% endgeneration %}{% endfor %}{{ tools | tojson }}{{ extra }}"
        "{{ add_generation_prompt }}{{ eos_token }}"
    )
    formatter = module.Jinja2ChatFormatter(source, "E", "B", stop_token_ids=[7])
    made = formatter(messages=CHAT, tools=["é"], extra=formatter.tojson({"a": 1}, indent=1))
    config = {"chat_template": "{{ bos_token }}{{ messages[0].content }}", "bos_token": "B", "eos_token": "E"}
    own = module.Jinja2ChatFormatter(module.CHATML_CHAT_TEMPLATE, "<|im_end|>", "").to_chat_handler()
    known = [
        module.CHATML_CHAT_TEMPLATE,
        module.LLAMA3_INSTRUCT_CHAT_TEMPLATE,
        module.MIXTRAL_INSTRUCT_CHAT_TEMPLATE,
    ]
    return [
        [made.prompt, made.stop, made.added_special, [made.stopping_criteria([1, n], None) for n in (7, 8)]],
        len(formatter.strftime_now("%Y")),
        vars(module.hf_tokenizer_config_to_chat_formatter(config)(messages=CHAT)),
        own(llama=s.llm, messages=CHAT, temperature=0, max_tokens=4, repeat_penalty=1),
        [module.guess_chat_format_from_gguf_metadata({"tokenizer.chat_template": each}) for each in known],
        [module.guess_chat_format_from_gguf_metadata(each) for each in ({}, s.llm.metadata)],
    ]


@program
def own_formats_and_handlers(s):
    module, llm, seen = s.module("llama_chat_format"), s.open(logits_all=True), []
    ask = functools.partial(llm.create_chat_completion, CHAT, temperature=0, max_tokens=5)

    @module.register_chat_format("mine")
    def format_mine(messages, **others):
        seen.append(sorted(others))
        return module.ChatFormatterResponse(f"Q: {messages[-1]['content']}\nA:", stop="\n\n")

    @module.register_chat_completion_handler("wrapped")
    def wrapped(**arguments):
        seen.append({name: value for name, value in arguments.items() if name != "llama"})
        return module.get_chat_completion_handler("chatml")(**arguments)

    llm.chat_format = "mine"
    found = [ask(), list(ask(stream=True, logprobs=True, top_logprobs=1))]
    llm.chat_format = "wrapped"
    found.append(ask())
    llm.chat_handler = module.chat_formatter_to_chat_completion_handler(format_mine)
    found.append(ask(grammar=s.api.LlamaGrammar.from_string('root ::= " red"'))["choices"])
    registry = module.LlamaChatCompletionHandlerRegistry()
    found += [registry.get_chat_completion_handler_by_name("wrapped") is wrapped]
    found += [failure(lambda: registry.register_chat_completion_handler("mine", print))]
    for name in ("mine", "wrapped"):
        registry.unregister_chat_handler(name)
    llm.chat_handler = None
    return [found, seen, failure(ask), failure(lambda: registry.unregister_chat_handler("mine"))]


@program
def streamed_calls(s):
    """Where the arguments are cut, and their spaces, depend on the grammar."""
    tool, module = (
        {"type": "function", "function": {"name": "visit", "parameters": SCHEMA}},
        s.module("llama_chat_format"),
    )

    def called(handler):
        options = {"tools": [tool], "tool_choice": tool, "temperature": 0, "stream": True}
        first, *middle, last = s.open(chat_handler=handler).create_chat_completion(CHAT[1:], **options)
        parts = [chunk["choices"][0]["delta"]["tool_calls"][0]["function"] for chunk in middle]
        arguments = json.loads("".join(part["arguments"] for part in parts))
        shapes = {
            re.sub(r'"arguments": "(\\.|[^"])*"', "", json.dumps(plain(each), sort_keys=True))
            for each in middle
        }
        return [first, sorted(shapes), last, sorted(arguments)]

    return [called(None), called(module.chat_formatter_to_chat_completion_handler(module.format_chatml))]


@program
def ready_made_grammars(s):
    module = s.module("llama_grammar")
    grammars = [module.JSON_GBNF, module.LIST_GBNF, module.ARITHMETIC_GBNF]
    grammars.append(module.json_schema_to_gbnf(json.dumps(SCHEMA)))
    call = functools.partial(s.llm, "The capital of France, as JSON:\n", temperature=0, max_tokens=6)
    return [call(grammar=s.api.LlamaGrammar.from_string(each))["choices"][0]["text"][:4] for each in grammars]


@program
def constraints(s):
    grammar = s.api.LlamaGrammar.from_string('root ::= " " ("Paris" | "Lima") "!"')
    ask = functools.partial(
        s.llm.create_chat_completion, [{"role": "user", "content": PROMPT}], temperature=0
    )
    formed = ask(response_format={"type": "json_object", "schema": SCHEMA})["choices"][0]
    tool = {"type": "function", "function": {"name": "visit", "parameters": SCHEMA}}
    called = ask(tools=[tool], tool_choice={"type": "function", "function": {"name": "visit"}})["choices"][0]
    call = called["message"]["tool_calls"][0]["function"]
    return [
        s.llm(PROMPT, temperature=0, grammar=grammar)["choices"],
        [json.loads(formed["message"]["content"]), formed["finish_reason"]],
        [
            sorted(called["message"]),
            called["finish_reason"],
            call["name"],
            sorted(json.loads(call["arguments"])),
        ],
    ]


@program
def processors_and_criteria(s):
    lengths = []

    def ban_the_best(input_ids, scores):
        lengths.append(len(input_ids))
        scores[scores.argmax()] = -np.inf
        return scores

    banned = s.llm(
        PROMPT, temperature=0, max_tokens=3, logits_processor=s.api.LogitsProcessorList([ban_the_best])
    )
    criteria = s.api.StoppingCriteriaList([lambda input_ids, _logits: len(input_ids) >= 9])
    call = functools.partial(s.llm, PROMPT, temperature=0, stopping_criteria=criteria)

    def prefer_the_end(_input_ids, scores):
        scores[s.llm.token_eos()] += 100
        return scores

    least = s.api.LogitsProcessorList([prefer_the_end, s.api.MinTokensLogitsProcessor(3, s.llm.token_eos())])
    return [
        banned,
        lengths,
        call(),
        list(call(stream=True, stop="Paris is the x")),
        call(grammar=s.api.LlamaGrammar.from_string("root ::= [a-z ]{200}")),
        call(grammar=s.api.LlamaGrammar.from_string('root ::= "0123456789"')),
        s.llm(PROMPT, temperature=0, logits_processor=least)["usage"],
    ]


@program
def caches(s):
    def state(size):
        return s.api.LlamaState(np.zeros(0), np.zeros(0), size, bytes(size), size, 0)

    cache, calls = s.api.LlamaRAMCache(10), []
    cache[[1, 2, 3]], cache[[1, 5]] = state(4), state(5)
    found = [cache[[1, 5, 9]].n_tokens, cache[[1]].n_tokens, [9] in cache, cache.cache_size]
    cache[[7]] = state(3)

    class Mine(s.api.LlamaRAMCache):
        def __setitem__(self, key, value):
            calls.append([list(key), value.n_tokens, value.input_ids[: value.n_tokens]])
            super().__setitem__(key, value)

    llm = s.open()
    llm.set_cache(Mine())
    replies = [llm(each, temperature=0, max_tokens=2) for each in (PROMPT, "Another", PROMPT + " Paris.")]
    return [found, list(cache.cache_state), failure(lambda: cache[[9]]), calls, replies]


@program
def small_helpers(s):
    lookup = s.module("llama_speculative").LlamaPromptLookupDecoding
    vision = s.module("llama_chat_format").Llava15ChatHandler
    parts = [{"type": "image_url", "image_url": "x"}, {"type": "image_url", "image_url": {"url": "y"}}]
    runs = ([1, 2, 3, 4, 1, 2, 5, 6, 1, 2], [1, 2, 3], [1, 1], [5, 1, 7, 3, 1], [1])
    return [
        [lookup.find_candidate_pred_tokens(np.array(each), 2, 3) for each in runs],
        lookup(num_pred_tokens=1)(np.array(runs[0])),
        vision.get_image_urls([*CHAT, {"role": "user", "content": parts}]),
        vision.split_text_on_image_urls("a U1 b U2", ["U1", "U2"]),
        vision(s.path).load_image("data:image/png;base64,YWJj").decode(),
        s.api.Llama.logits_to_logprobs([[1.0, 2.0], [0.0, 0.0]]),
    ]


@program
def low_level(s):
    llm, prompt = s.llm, s.llm.tokenize(PROMPT.encode())
    found = [list(islice(llm.generate(prompt, temp=0), 5)), llm.n_tokens]
    llm.reset()
    llm.eval(prompt)
    state = pickle.loads(pickle.dumps(llm.save_state()))
    found += [
        list(map(int, llm.eval_tokens)),
        llm.scores[llm.n_tokens - 1][:8],
        llm.scores[1, :8],
        llm.sample(temp=0),
        llm.sample(temp=0, idx=1),
        llm.eval_logits[-1][:4],
    ]
    llm("Something else entirely", max_tokens=2, temperature=0)
    found.append(llm.n_tokens)
    llm.load_state(state)
    return [*found, state.n_tokens, list(islice(llm.generate(prompt[:1], temp=0, reset=False), 3))]


@program
def helpers_change_no_reply(s):
    drafting = s.module("llama_speculative").LlamaPromptLookupDecoding()
    llm = s.open(draft_model=drafting)
    llm.set_cache(s.api.LlamaRAMCache())
    return [llm("one two three one two three one", temperature=0, max_tokens=8) for _ in range(2)]


@program
def embeddings(s):
    pooled, unpooled = s.open(s.embedding_path, embedding=True), s.open(embedding=True)
    texts = ["A llama.", "Two alpacas sleep."]
    by_token = np.array(unpooled.embed(texts[1]))
    return [
        pooled.create_embedding(texts),
        pooled.embed(texts[0], normalize=True, return_count=True),
        [by_token.shape, by_token[:, :4] / np.linalg.norm(by_token, axis=1, keepdims=True)],
    ]


@program
def every_pooling(s):
    def embedded(path, name):
        llm = s.open(path, embedding=True, pooling_type=getattr(s.api, f"LLAMA_POOLING_TYPE_{name}"))
        texts = ["A llama.", "Two alpacas sleep."]
        # Without pooling, the peer reads a later text's vectors from the wrong place.
        rows = (
            list(map(llm.embed, texts))
            if name == "NONE" and s.api.__name__ == "llama_cpp"
            else llm.embed(texts)
        )
        return [llm.pooling_type(), [np.array(row)[..., : 1 if name == "RANK" else 4] for row in rows]]

    names = ["UNSPECIFIED", "NONE", "MEAN", "CLS", "LAST"]
    return [*(embedded(s.embedding_path, name) for name in names), embedded(s.rerank_path, "RANK")]


@program
def errors(s):
    return [
        failure(lambda: s.open("no such file.gguf")),
        failure(lambda: s.open(__file__)),
        failure(lambda: s.llm(" a" * 600)),
        failure(lambda: s.llm.create_chat_completion([{"role": "user", "content": " a" * 600}])),
        failure(lambda: s.llm.embed("a")),
        failure(lambda: s.llm("a", no_such_option=1)),
    ]


def plain(value):
    """As JSON has it, without what differs from run to run."""
    if isinstance(value, dict):
        return {
            key: type(each).__name__ if key in ("id", "created") else plain(each)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


if __name__ == "__main__":
    setting = Setting(*sys.argv[1:])
    print(json.dumps({name: plain(run(setting)) for name, run in PROGRAMS.items()}))
