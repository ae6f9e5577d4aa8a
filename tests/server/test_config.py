"""Settings for each model, names that share weights, and the log."""

import json
import re
import shutil

import numpy as np
import openai
import pytest
from checkpoints import write_peft
from helpers import GREEDY, cli, user, wait_until
from serving import Server

import llamapy

pytestmark = pytest.mark.one_engine

SHORT = {"max_tokens": 12, "extra_body": {"ignore_eos": True}}


def said(server, name, text="Go.", **fields):
    return server.openai.chat.completions.create(model=name, messages=user(text), **SHORT | fields)


def test_each_name_has_its_own_settings_over_shared_weights(model, path, adapter_paths, tmp_path):
    shutil.copy(path, tmp_path / "base.gguf")
    (tmp_path / "terse.jinja").write_text("{{ messages[0].content }}:\n")
    settings = f"""
        [defaults]
        model = "base.gguf"
        temperature = 1.5
        n_ctx = 256

        [models.one]
        adapters = ['{adapter_paths[0]}']
        limits = {{max_tokens = 5, temperature = [0, 1], n = 2}}

        [models."two.5"]
        adapters = {{'{adapter_paths[1]}' = 2}}
        chat_template = "terse.jinja"
        n_ctx = 512
    """
    (tmp_path / "server.toml").write_bytes(("\ufeff" + settings.replace("\n", "\r\n")).encode())
    one = model.context(adapters=[model.adapter(adapter_paths[0])])
    two = model.context(adapters={model.adapter(adapter_paths[1]): 2})
    with Server("--config", tmp_path / "server.toml", "--temp", "0") as server:
        lengths = {
            each["id"]: each["max_input_tokens"] for each in server.http.get("/v1/models").json()["data"]
        }
        assert lengths == {"one": 256, "two.5": 512}
        assert (
            said(server, "one").choices[0].message.content
            == one.generate(user("Go."), max_tokens=5, **GREEDY).text
        )
        assert (
            said(server, "two.5").choices[0].message.content
            == two.generate("Go.:", max_tokens=12, **GREEDY).text
        )
        assert len(server.children) == 1
        for fields in ({"temperature": 1.2}, {"n": 3}):
            with pytest.raises(openai.BadRequestError, match="for this model"):
                said(server, "one", **fields)
            said(server, "two.5", **fields)


def test_a_second_name_with_an_adapter_costs_megabytes(smol, tmp_path):
    folders = {name: write_peft(tmp_path / name, smol, seed, size=0.2) for seed, name in enumerate("ab")}
    tables = (
        f'[models.{name}]\nmodel = "{smol.path.as_posix()}"\nadapters = ["{name}"]\n' for name in folders
    )
    (tmp_path / "server.toml").write_text("".join(tables))
    texts, sizes = [], []
    with Server("--config", tmp_path / "server.toml") as server:
        for name, folder in folders.items():
            reply = said(server, name, "Name a colour.", temperature=0)
            with smol.context(adapters=[smol.adapter(folder)]) as context:
                texts.append(context.generate(user("Name a colour."), max_tokens=12, **GREEDY).text)
            assert (reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens) == (
                texts[-1],
                0,
            )
            sizes.append(sum(child.memory_info().rss for child in server.children) / 2**20)
    print(f"the second name adds {np.diff(sizes)[0]:.1f} MiB")
    assert texts[0] != texts[1] and sizes[1] - sizes[0] < 40


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("temprature = 1", "models.a.temprature: there is no such setting; did you mean temperature?"),
        ('n_ctx = "big"', "models.a.n_ctx: n_ctx must be"),
        ("top_p = 2", "models.a.top_p: top_p must be from 0 to 1"),
        ('adapters = ["none.gguf"]', "models.a.adapters: there is no"),
        ("limits = {stop = 1}", "models.a.limits: stop is not"),
        ("[models.b]", "models.b.model: it is missing"),
        ("[models.b.5]\nmodel = 'x'", "a name with a dot needs quotes"),
        ("[model.b]", "model: the file has only"),
        ('grammar = "x.gbnf"', "models.a.grammar: No such file"),
        ('grammar = "root ::= ("', "models.a.grammar: "),
        ('chat_template = "{% for %}"', "models.a.chat_template: "),
        ('regex = "("', "models.a.regex: "),
        ('schema = {type = "thing"}', "models.a.schema: "),
        ("stop = [5]", "models.a.stop: "),
        ("logit_bias = {999999 = 1}", "models.a.logit_bias: "),
        ('cache_dir = "~nobody9/x"', "models.a.cache_dir: ~nobody9 is nobody's"),
        ('api_key = "$ACME"', "models.a.api_key: name a variable"),
        ('api_key_env = "NO_SUCH_VARIABLE"', "models.a.api_key_env: that variable is not set"),
        ("n_ctx = ", "is not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_key(path, tmp_path, settings, problem):
    (tmp_path / "server.toml").write_text(f'[models.a]\nmodel = "{path.as_posix()}"\n{settings}\n')
    assert problem in cli("server", "--config", tmp_path / "server.toml", status=1).stderr


@pytest.mark.parametrize("size", [[], ["-c", "2048"], ["-c", "2048", "-np", "4"]])
def test_the_longest_input_is_true_before_a_load_with_separate_caches(path, size):
    with Server(f"a={path}", "--no-kv-unified", *size) as server:
        before = server.health("a", "max_input_tokens")
        said(server, "a")
        assert server.health("a", "max_input_tokens") == before


def test_a_models_flag_between_two_models_is_refused(path, adapter_paths):
    words = [f"a={path}", "--lora", adapter_paths[0], f"b={path}", "--lora", adapter_paths[1]]
    assert re.search(r"--lora stands between two models.*--config", cli("server", *words, status=1).stderr)
    with Server(f"a={path}", "--max-requests", "3", f"b={path}") as server:
        assert "serving a, b" in server.log


def test_conversations_outlive_an_unload_and_a_crash(path, tmp_path):
    def cached(name, text):
        return said(server, name, text * 100).usage.prompt_tokens_details.cached_tokens

    with Server(f"a={path}", f"b={path}", "--cache-dir", tmp_path, "--idle", "1") as server:
        assert cached("a", "one ") == 0
        wait_until(lambda: "is unloaded, since it was idle" in server.log and not server.children)
        assert cached("a", "one ") > 400 and cached("b", "one ") == 0
    with Server(f"c={path}", "--cache-dir", tmp_path) as server:
        assert cached("c", "two ") == 0
        wait_until(
            lambda: any(
                not file.name.startswith(".") and file.is_file() for file in (tmp_path / "c").rglob("*")
            )
        )
        server.children[0].kill()
        wait_until(lambda: "for a restart" in server.log)
        assert cached("c", "two ") > 400


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_log_has_a_line_for_each_request_and_none_of_its_words(path, tiny_file, form):
    secret = "the\nprivate words"
    with Server(f"a={path}", f"b={tiny_file(seed=1)}", "--log-format", form, "--max-loaded", "1") as server:
        first = said(server, "a", secret)
        list(said(server, "a", secret, stream=True))
        said(server, "b")
        server.http.post("/v1/messages", json={"model": secret, "messages": user(secret), "max_tokens": 1})
        server.http.get("/the%0Aprivate?key=private")
        server.http.get("/health")
        wait_until(lambda: server.log.count("404") >= 2 and "unknown" in server.log)
        log = server.log
    assert "private" not in log and "a is unloaded, to make room for b" in log
    if form == "text":
        assert all(re.match(r"\d{4}-\d\d-\d\dT", line) for line in log.splitlines())
        assert "POST /v1/chat/completions model=a status=200 prompt_tokens=" in log
        return
    lines = list(map(json.loads, log.splitlines()))
    requests = [line for line in lines if line["event"] == "request"]
    assert [(line["route"], line.get("model"), line["status"]) for line in requests] == [
        *(("/v1/chat/completions", name, 200) for name in "aab"),
        ("/v1/messages", None, 404),
        ("unknown", None, 404),
    ]
    n_tokens = first.usage.prompt_tokens
    assert [requests[1][f"{kind}_tokens"] for kind in ("prompt", "cached", "completion")] == [
        n_tokens,
        n_tokens - 1,
        12,
    ]
    assert (
        0 < requests[0]["waited"] <= requests[0]["first_token"]
        and requests[0]["queued"] <= requests[0]["duration"]
    )
    changes = [(line["event"], line["model"], line["reason"]) for line in lines if "reason" in line]
    assert changes == [
        ("load", "a", "a request"),
        ("unload", "a", "to make room for b"),
        ("load", "b", "a request"),
    ]


def test_a_model_can_take_another_template_without_loading_again(model):
    with model.with_chat_template("{{ messages[0].content }}!") as other:
        assert other.chat_tokens(user("a")) == model.tokenize("a!") != model.chat_tokens(user("a"))
        model.close()
        assert other.context().generate(user("a"), max_tokens=1, **GREEDY).usage.prompt_tokens == 2
    with pytest.raises(llamapy.ClosedError):
        other.tokenize("a")
