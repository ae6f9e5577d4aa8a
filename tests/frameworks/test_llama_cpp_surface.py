"""Each public name of llama-cpp-python works here, or is in the manual's table of refusals."""

import fnmatch
import functools
import inspect
import json
import re
from pathlib import Path

import peer_surface
import pytest
from helpers import ROOT, run, script

from llamapy import llama_cpp
from llamapy.llama_cpp import llama_chat_format, llama_grammar, llama_speculative, llama_tokenizer

pytestmark = pytest.mark.one_engine

_TABLE = (ROOT / "docs/from-llama-cpp-python.md").read_text("utf-8").partition("## What is refused")[2]
REFUSED = [
    pattern
    for row in re.findall(r"(?m)^\| (.*?) \|", _TABLE.partition("\n## ")[0])
    for pattern in re.findall("`(.*?)`", row)
]
# The first is a deliberate difference. The others number the engine's own formats, and the peer's lag behind.
OTHER_DEFAULTS = {"flash_attn"}
FOLLOW_THE_ENGINE = ("GGML_TYPE_COUNT", "LLAMA_SESSION_VERSION", "LLAMA_STATE_SEQ_VERSION")


@pytest.fixture(scope="module")
def surface(peer_python):
    return json.loads(run(peer_python, peer_surface.__file__).stdout)


@pytest.fixture(scope="module")
def find(path, tmp_path_factory):
    """Look a dotted name up, on an instance if it is a member."""
    llm, vision = llama_cpp.Llama(str(path)), llama_chat_format.Llava15ChatHandler(str(path))
    instances = [
        llm,
        vision,
        llm.save_state(),
        llama_cpp.MinTokensLogitsProcessor(1, 2),
        llama_cpp.LlamaRAMCache(),
        llama_cpp.LlamaDiskCache(str(tmp_path_factory.mktemp("cache"))),
        llama_chat_format.Jinja2ChatFormatter("", "", ""),
        llama_grammar.BuiltinRule(""),
        llama_speculative.LlamaPromptLookupDecoding(),
        llama_tokenizer.LlamaHFTokenizer(None),
    ]

    def step(owner, name):
        return getattr(next((each for each in instances if owner in type(each).__mro__), owner), name)

    return lambda dotted: functools.reduce(step, dotted.split("."), llama_cpp)


def is_listed(dotted, about):
    """A pattern for the C API covers only what needs a pointer."""
    short = dotted.partition(".")[2] or dotted
    matching = [each for each in REFUSED if fnmatch.fnmatchcase(short, each)]
    return about.get(
        "needs_a_pointer", not short.startswith(("llama_", "ggml_", "gguf_")) or short in matching
    ) and bool(matching)


def problems_of(dotted, about, find):
    try:
        found = find(dotted)
        if getattr(found, "__name__", "") == "refuse":
            found()
    except (AttributeError, NotImplementedError) as error:
        if not (is_listed(dotted, about) and "is not supported: it " in str(error)):
            yield f"{dotted}: {error}"
        return
    if "value" in about and found != about["value"] and not dotted.endswith(FOLLOW_THE_ENGINE):
        yield f"{dotted} is {found}, and not {about['value']}"
    if wanted := about.get("parameters"):
        ours = peer_surface.parameters(found)
        for name, default in wanted.items():
            if name not in ours or (ours[name] != default and name not in OTHER_DEFAULTS):
                yield f"{dotted} takes {name}={default!r} there, and {ours.get(name, 'nothing')!r} here"


def test_each_name_works_or_is_refused_with_its_reason(surface, find):
    assert {
        "llama.Llama.n_threads",
        "llama_chat_format.format_llama2",
        "llama_cpp.llama_decode",
    } < surface.keys()
    assert [each for dotted, about in surface.items() for each in problems_of(dotted, about, find)] == []


@pytest.mark.parametrize(
    ("dotted", "about"),
    [
        ("llama.Llama.unheard_of", {}),
        ("llama_cpp.llama_decode", {"needs_a_pointer": False}),
        ("llama.Llama.embed", {"parameters": {"normalize": True}}),
        ("llama.Llama.embed", {"parameters": {"unheard_of": None}}),
    ],
)
def test_the_check_sees_a_gap(find, dotted, about):
    assert list(problems_of(dotted, about, find))


def test_each_function_and_method_has_a_test(surface, find):
    """Being there does not show that it works. The formats are all tried in one loop."""
    here = Path(__file__).parent
    files = ["peer_programs.py", "test_llama_cpp.py", "test_llama_cpp_gbnf.py"]
    sources = "".join((here / name).read_text("utf-8") for name in files)
    names = {
        dotted.rpartition(".")[2]
        for dotted, about in surface.items()
        if "parameters" in about and not inspect.isclass(find(dotted))
    }
    assert (
        sorted(name for name in names if name not in sources and not name.startswith(("format", "_"))) == []
    )


def test_a_refused_module_says_why_when_it_is_imported(surface, path):
    source = """
        import importlib, llamapy.llama_cpp
        llamapy.llama_cpp.install()
        for name in path.split(","):
            try:
                importlib.import_module(f"llama_cpp.{name}")
            except ImportError as error:
                print(error)
    """
    modules = [name for name, about in surface.items() if about.get("is_module")]
    refusals = script(source, ",".join([*modules, "server.app"])).stdout.splitlines()
    refused = [*(name for name in modules if name in REFUSED), "server"]
    assert [each.partition(" is not supported: it ")[0] for each in refusals] == [
        f"llama_cpp.{name}" for name in refused
    ]
