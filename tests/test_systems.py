"""What differs between operating systems. Each test runs on all of them, unless it is about one."""

import re
import shutil
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import checkpoints
import pytest
from helpers import (
    EXACT,
    GREEDY,
    LANGUAGE_MODEL,
    ROOT,
    cli,
    noise,
    only_on_windows,
    run,
    script,
    shown,
    tokens,
    user,
    workers,
)
from PIL import Image
from serving import Server

import llamapy
from llamapy._safe import unused_gpu

pytestmark = pytest.mark.one_engine

NOT_UTF8 = {"PYTHONIOENCODING": "cp1252"}


@pytest.fixture
def folder(tmp_path):
    (made := tmp_path / "José 日本 🦙").mkdir()
    return made


@only_on_windows  # test_docs.py does this elsewhere
def test_the_readme_runs_on_smol(smol_q8):
    (source,) = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"))
    assert "Paris" in run(sys.executable, "-X", "utf8", "-c", source).stdout
    name = f"{LANGUAGE_MODEL}:q8_0"
    assert "llama" in cli("run", name, "What is a llama?", "-n", "16", "--temp", "0").stdout.lower()
    with Server(name) as server:
        reply = server.openai.chat.completions.create(
            model="", messages=user("What is the capital of France?"), max_tokens=12, temperature=0
        )
        assert "Paris" in reply.choices[0].message.content


@only_on_windows  # as test_concurrency.py and test_gpus.py do elsewhere
@pytest.mark.parametrize("n_workers", [0, 2])
def test_500_requests_from_8_threads_equal_their_solo_runs(request, path, n_workers):
    def reply(number):
        with model.context(n_ctx=64, n_threads=1 + number % 2, **EXACT) as context:
            prompts = [tokens(6, (number + turn) % 10) for turn in range(2)]
            return [
                context.generate(each, max_tokens=4, cache_prompt=False, **GREEDY).tokens for each in prompts
            ]

    with ExitStack() as stack:
        options = {}
        if n_workers:
            request.getfixturevalue("rpc")
            options = {"devices": stack.enter_context(workers()), "tensor_split": [1, 1]}
        model = stack.enter_context(llamapy.Model(path, **options))
        assert len(set(model.placement.layers)) == max(1, n_workers)
        alone = list(map(reply, range(10)))
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(reply, range(250))) == alone * 25


def test_a_process_with_a_cache_dir_exits_and_leaves_its_conversation(path, tmp_path):
    source = "c = llamapy.Model(path).context(cache_dir=sys.argv[2]); c.generate('abc' * 40, max_tokens=2)"
    script(source, path, tmp_path, timeout=100)
    assert len(list(tmp_path.iterdir())) == 1


def test_every_kind_of_file_under_a_folder_in_any_script(folder, path, adapter_paths, seeing_files):
    def copied(file):
        return shutil.copy(file, folder / f"é {file.name}")

    checkpoints.write(folder / "source")
    llamapy.Model(llamapy.convert(folder / "source", folder / "変換.gguf", "q8_0")).close()
    llamapy.quantize(copied(path), folder / "量子化.gguf", "q8_0")
    with llamapy.Model(folder / "量子化.gguf") as model:
        options = {"cache_dir": folder / "会話", "adapters": [model.adapter(copied(adapter_paths[0]))]}
        with model.context(**options) as context:
            context.sequence().feed(tokens(90)).save(folder / "保存")
            assert len(context.load(folder / "保存").tokens) == 90
        with model.context(**options) as context:
            assert context.generate(tokens(90), max_tokens=1).usage.cached_tokens == 89
    seeing, projector = map(copied, seeing_files("idefics3"))
    with llamapy.Model(seeing, mmproj=projector) as model, model.context() as context:
        assert context.generate(shown(noise(), "a"), max_tokens=1, **GREEDY).tokens
    Image.fromarray(noise()).save(folder / "写真.png")
    typed = f'/image "{folder / "写真.png"}"\nWhat is it?\n'
    cli("run", seeing, "--mmproj", projector, "-n", "1", input=typed)


def test_the_commands_write_utf8_whatever_the_code_page(folder, tiny_file):
    file = shutil.copy(tiny_file(script=("日本 🦙".encode(),)), folder / "模型.gguf")
    assert cli("run", file, "a", env=NOT_UTF8).stdout == "日本 🦙\n"
    assert str(folder) in cli("run", folder / "absent.gguf", "a", env=NOT_UTF8, status=1).stderr
    with Server(file, "--preload", env=NOT_UTF8) as server:
        assert "serving 模型" in server.log


def test_a_mapped_file_is_replaced_and_its_model_goes_on(path, tiny_file, tmp_path):
    target = llamapy.quantize(path, tmp_path / "m.gguf", "q8_0")
    with llamapy.Model(target, mmap=True) as old, old.context() as context:
        before = context.generate("abc", max_tokens=8, cache_prompt=False, **GREEDY).tokens
        llamapy.quantize(tiny_file(seed=1), target, "q8_0")
        assert context.generate("abc", max_tokens=8, cache_prompt=False, **GREEDY).tokens == before
        assert llamapy.Model(target).context().generate("abc", max_tokens=8, **GREEDY).tokens != before
    script("llamapy.quantize(path, sys.argv[2], 'q8_0')", path, target)
    assert list(tmp_path.iterdir()) == [target]


@only_on_windows
def test_a_model_in_use_is_not_deleted_and_the_error_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAPY_CACHE", str(tmp_path / "cache"))
    checkpoints.write(tmp_path / "source")
    file = llamapy.pull(tmp_path / "source", progress=False)
    with file.open("rb"):  # Wine, unlike Windows, would delete a file that is only mapped
        (stored,) = llamapy.stored_models("source")
        with pytest.raises(PermissionError, match="in use"):
            stored.remove()
        assert file.exists()
    stored.remove()
    assert not file.exists()


def test_a_context_searches_for_no_gpu(model, monkeypatch):
    monkeypatch.setattr(unused_gpu, "_makers", lambda: pytest.fail("it searched"))
    assert model.context().generate("a", max_tokens=1, **GREEDY).tokens


def test_a_path_in_double_quotes_gets_advice(tmp_path):
    (tmp_path / "server.toml").write_text(r'defaults = {model = "C:\Users\me\model.gguf"}')
    assert "single quotes" in cli("server", "--config", tmp_path / "server.toml", status=1).stderr


def test_clients_that_reset_their_connections_leave_no_trace(path):
    with Server(path) as server:
        for _ in range(50):
            with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
                linger = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        assert server.http.get("/health").status_code == 200
        assert "Error" not in server.log
