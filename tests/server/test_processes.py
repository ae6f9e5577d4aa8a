"""Models' processes: loading, unloading, dying and stopping."""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import psutil
import pytest
from helpers import cli, press_ctrl_c, user, wait_until, windows_lacks
from serving import ENDLESS, Server

pytestmark = pytest.mark.one_engine


def ask(server, model="a", **fields):
    return server.openai.chat.completions.create(
        model=model, messages=user("Go."), **{"max_tokens": 2} | fields
    )


@pytest.fixture
def two(path, tiny_file):
    """Two files, since names over one would share a process."""
    return f"a={path}", f"b={tiny_file(seed=1)}"


def endless(server, model="a"):
    stream = ask(server, model, stream=True, **ENDLESS)
    next(stream), next(stream)
    return stream


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.on_gpus
def test_a_model_that_dies_fails_its_own_requests_and_comes_back(two):
    with Server(*two, "--context-shift") as server, ThreadPoolExecutor() as pool:
        assert (server.health("a"), server.children) == ("unloaded", [])
        chat = endless(server)
        (child,) = server.children
        other = endless(server, "b")
        whole = pool.submit(ask, server, **ENDLESS)
        responses = server.openai.responses.create(
            model="a", input="a", stream=True, max_output_tokens=10**9, extra_body=ENDLESS["extra_body"]
        )
        messages = server.anthropic.messages.create(model="a", messages=user("a"), stream=True, **ENDLESS)
        wait_until(lambda: server.health("a", "requests") == 4)
        child.kill()
        wait_until(lambda: server.http.get("/health").json()["status"] == "degraded")
        for stream, error in (
            (chat, openai.APIError),
            (responses, openai.APIError),
            (messages, anthropic.APIError),
        ):
            with pytest.raises(error, match="a is being started again, since its process died"):
                list(stream)
        assert (whole.exception().status_code, whole.exception().response.headers["retry-after"]) == (
            503,
            "1",
        )
        wait_until(lambda: server.health("a") == "ready")  # unasked
        assert ask(server).choices
        assert (server.health("a", "restarts"), server.health("b", "restarts")) == (1, 0)
        assert server.health("b", "requests") == 1
        other.close()


def test_a_lost_worker(path, start_worker):
    first, second = start_worker(), start_worker()
    port = second.address.rpartition(":")[2]
    workers = ["--rpc", f"{first.address},{second.address}", "-ts", "1,1"]
    with Server(f"a={path}", *workers, "--context-shift") as server:
        stream = endless(server)
        second.process.kill()
        with pytest.raises(openai.APIError, match="died"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="cannot reach a worker"):
            ask(server)
        assert server.http.get("/health").status_code == 503
        second = start_worker(port=port)
        assert ask(server).choices

        second.process.kill()  # while the model is idle, which nothing tells it of
        second.process.wait()
        start_worker(port=port)
        assert ask(server).choices


def test_a_model_makes_way_for_one_that_needs_its_devices(two, start_worker):
    """A worker serves one process at a time, so it is a device that holds one model."""
    with Server(*two, "--rpc", start_worker().address) as server:
        ask(server, "a"), ask(server, "b")
        assert (server.health("a"), server.health("b"), len(server.children)) == ("unloaded", "ready", 1)


def config(tmp_path, defaults, **tables):
    text = "".join(f"[models.{name}]\n{table}\n" for name, table in tables.items())
    (tmp_path / "server.toml").write_text(f"[defaults]\n{defaults}\n{text}")
    return "--config", tmp_path / "server.toml"


def test_names_on_separate_workers_both_stay(path, start_worker, tmp_path):
    defaults = f"model = '{path}'\nrpc = '{start_worker().address},{start_worker().address}'"
    with Server(*config(tmp_path, defaults, a="devices = ['rpc0']", b="devices = [1]")) as server:
        for name in "abab":
            ask(server, name)
        assert [server.health(name, "placement").keys() - {"CPU"} for name in "ab"] == [{"RPC0"}, {"RPC1"}]
        assert (server.log.count("is loaded"), "is unloaded" in server.log) == (2, False)
        assert "b is loaded, in" in server.log and "layers: 3 on RPC1" in server.log


@pytest.mark.parametrize("fault", ["devices = ['CUDA7']", "rpc = '127.0.0.1:1'"])
def test_a_name_with_a_missing_device_unloads_no_other(path, tmp_path, rpc, fault):
    with Server(*config(tmp_path, f"model = '{path}'", a="", b=fault)) as server:
        ask(server, "a")
        with pytest.raises(openai.InternalServerError, match=r"no device|cannot reach"):
            ask(server, "b")
        assert (server.health("a"), server.health("b")) == ("ready", "down")


@pytest.mark.parametrize("where", ["flag", "file"])
def test_replicas_show_in_health_and_the_cache_in_metrics(path, start_worker, tmp_path, where):
    given = ["--replicas", "2"] if where == "flag" else config(tmp_path, "replicas = 2")
    rpc = f"{start_worker().address},{start_worker().address}"
    with Server(f"a={path}", "--rpc", rpc, "-np", "1", "-c", "256", "-md", path, *given) as server:
        for token in (5, 6, 7):
            fields = {"max_tokens": 30, "temperature": 0, "extra_body": {"ignore_eos": True}}
            server.openai.completions.create(model="a", prompt=[token] * 70, **fields)
        placement = server.health("a", "placement")
        assert [(placement[name]["replica"], placement[name]["layers"]) for name in ("RPC0", "RPC1")] == [
            (0, 3),
            (1, 3),
        ]
        assert "layers: 3 on RPC0; 3 on RPC1" in server.log
        wait_until(lambda: (server.metric("cache_evictions"), server.metric("cache_tokens")) == (1, 2 * 99))
        assert server.metric("cache_capacity") == 512 and server.metric("cache_stored_bytes") > 0
        assert (
            0
            < server.metric("tokens_total", kind="accepted")
            <= server.metric("tokens_total", kind="drafted")
        )


def test_an_idle_model_makes_way_when_memory_is_short(two, tmp_path):
    """The second process is told that no memory is free, since a test cannot fill the machine's."""
    (tmp_path / "sitecustomize.py").write_text(
        "import psutil, types\n"
        "others = sum('_child' in ' '.join(p.cmdline()) for p in psutil.Process().parent().children()) - 1\n"
        "if others > 0 and 'server' in psutil.Process().parent().cmdline():\n"
        "    psutil.virtual_memory = lambda: types.SimpleNamespace(available=1000)\n"
    )
    with Server(*two, env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}) as server:
        ask(server, "a"), ask(server, "b")
        assert (server.health("a"), server.health("b"), len(server.children)) == ("unloaded", "ready", 1)


@pytest.mark.on_gpus
def test_a_busy_model_ends_its_requests_before_it_makes_way(two):
    flags = ["--max-loaded", "1", "--context-shift"]
    with Server(*two, *flags) as server, ThreadPoolExecutor() as pool:
        stream = endless(server)
        waiting = pool.submit(ask, server, "b")
        wait_until(lambda: server.health("b") == "loading")
        later = pool.submit(ask, server, "a")
        wait_until(lambda: server.health("a", "requests") == 2)
        assert (len(server.children), waiting.done(), later.done()) == (1, False, False)
        stream.close()
        assert (waiting.result().model, later.result().model, len(server.children)) == ("b", "a", 1)


def test_an_idle_model_is_unloaded(path):
    with Server(f"a={path}", "--idle", "0.3", "--preload") as server:
        for _ in range(2):
            assert ask(server).choices
            wait_until(lambda: server.health("a") == "unloaded" and not server.children)
        assert server.health("a", "restarts") == 0


def test_a_model_that_cannot_load_is_tried_again(path, tmp_path):
    with Server(shutil.copy(path, tmp_path / "a.gguf")) as server:
        (tmp_path / "a.gguf").write_text("damaged")
        with pytest.raises(openai.InternalServerError, match="not a GGUF file"):
            ask(server)
        assert server.health("a") == "down"
        Path(shutil.copy(path, tmp_path / "new")).replace(tmp_path / "a.gguf")
        wait_until(lambda: server.health("a") == "ready")  # unasked, since a load balancer would not ask
        assert ask(server).choices


def test_flags_reach_the_model(path, adapter_paths, tiny_file):
    fields = {"temperature": 0, "max_tokens": 99, "extra_body": {"ignore_eos": True}}
    with Server(f"a={path}", "-c", "32", "--lora", adapter_paths[0], "-md", path) as server:
        reply = ask(server, **fields)
    flags = ["-c", "32", "--lora", adapter_paths[0], "--temp", "0", "--ignore-eos", "-n", "10"]
    expected = cli("run", path, "Go.", *flags, encoding=None, input=b"").stdout.decode()
    assert (reply.choices[0].message.content + "\n", reply.usage.total_tokens) == (expected, 32)
    with Server(tiny_file("bert"), "-c", "4096", "--truncate") as server:
        assert (
            server.openai.embeddings.create(
                model="", input="a " * 600, encoding_format="float"
            ).usage.total_tokens
            == 512
        )


@pytest.mark.on_gpus
def test_no_child_outlives_a_killed_server(two):
    with Server(*two, "--preload", "--context-shift") as server:
        stream, children = endless(server), server.children
        server.process.kill()
        assert len(children) == 2
        wait_until(lambda: all(map(has_ended, children)))
        stream.close()


def test_ctrl_c_ends_it_quietly(path):
    with Server(path, "--preload") as server:
        (child,) = server.children
        press_ctrl_c(server.process, child)
        assert (server.process.wait(30), has_ended(child)) == (130, True)


@windows_lacks("SIGTERM")
def test_sigterm_drains(path):
    with Server(f"a={path}", "--context-shift", "--drain", "8") as server:
        outlasting, (child,) = endless(server), server.children
        child.suspend()
        with ThreadPoolExecutor() as pool:
            short = pool.submit(ask, server, max_tokens=50, extra_body={"ignore_eos": True})
            wait_until(lambda: server.health("a", "requests") == 2)
            for process in (server.process, child):  # as a service manager does
                process.send_signal(signal.SIGTERM)
            wait_until(
                lambda: (
                    not any(
                        c.status == "LISTEN" for c in psutil.Process(server.process.pid).net_connections()
                    )
                )
            )
            child.resume()
            assert short.result().usage.completion_tokens == 50
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(outlasting)
        assert (server.process.wait(30), has_ended(child)) == (0, True)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("absent.gguf", "No such file"),
        ("MODEL MODEL", "two models are called"),
        ("MODEL -c 0", "--ctx-size must be from 1"),
        ("MODEL --max-requests 0", "--max-requests must be 1 or more"),
        ("MODEL --api-key=", "the API key is empty"),
        ("MODEL --preload -dev CUDA7", "no device 'CUDA7'"),
    ],
)
def test_a_bad_start_says_why(path, words, reason):
    arguments = [path if word == "MODEL" else word for word in words.split()]
    assert reason in cli("server", "--port", "0", *arguments, status=1, timeout=60).stderr.splitlines()[0]
