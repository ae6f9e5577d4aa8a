"""Conversations in `cache_dir` outlive their context, and no accident there gives a wrong reply."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import (
    ARCHITECTURES,
    EXACT,
    GREEDY,
    NO_LINKS,
    WINDOWS,
    assert_close,
    fresh_logits,
    noise,
    script,
    shown,
    tokens,
    user,
    wait_until,
    windows_lacks,
)
from templates import tool

import llamapy
from llamapy._loop.store import disk_file

pytestmark = pytest.mark.on_gpus

PROMPT = tokens(150)


def cached(context, prompt=PROMPT, **options):
    return context.generate(prompt, max_tokens=1, **options).usage.cached_tokens


def files(folder):
    return sorted(folder.glob("*.llamapy-cache"))


@pytest.fixture
def opened(model, tmp_path):
    return lambda **options: model.context(cache_dir=tmp_path, **options)


@pytest.fixture
def stored(opened, tmp_path):
    with opened() as context:
        assert cached(context) == 0
    return files(tmp_path)[0]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_later_context_starts_from_the_longest_stored_prefix(tiny_file, tmp_path, architecture):
    model, options = llamapy.Model(tiny_file(architecture)), {"n_ubatch": 32, "n_seq_max": 2, **EXACT}
    with model.context(cache_dir=tmp_path, **options) as context:
        cached(context, PROMPT[:80] + tokens(30, 1))
        cached(context)
    for prompt, least in [([*PROMPT, 5, 6], 150), (PROMPT[:140] + tokens(9, 2), 118)]:
        with model.context(cache_dir=tmp_path, **options) as context:
            assert cached(context, prompt) >= least
            assert_close(
                context.sequence().feed([*prompt, 7]).logits,
                fresh_logits(model, [*prompt, 7], **options),
                2e-3,
            )


def test_a_chat_with_tools_and_an_image_resumes_without_encoding_it(seeing, tmp_path, monkeypatch):
    chat, options = shown(noise(), "What is it?"), {"tools": [tool("look", [])], "max_tokens": 4, **GREEDY}
    with seeing("qwen2vl_merger").context(cache_dir=tmp_path) as context:
        first = context.generate(chat, **options)
    later = [*chat, {"role": "assistant", "content": "A cat."}, *user("Why?")]
    expected = seeing("qwen2vl_merger").context().generate(later, **options).tokens
    model = seeing("qwen2vl_merger")
    context = model.context(cache_dir=tmp_path)
    assert (
        cached(context, shown(noise(1), "What is it?"), tools=options["tools"])
        < first.usage.prompt_tokens - 20
    )
    monkeypatch.setattr(model._encoder.projection.projector, "encode", None)
    reply = model.context(cache_dir=tmp_path).generate(later, **options)
    assert reply.usage.cached_tokens >= first.usage.prompt_tokens and reply.tokens == expected


def test_eviction_sleep_and_dropping_each_store(opened, tmp_path):
    context = opened(n_seq_max=1, cache_ram=0)
    cached(context)
    cached(context, tokens(100, 1))
    wait_until(lambda: len(files(tmp_path)) == 1)
    assert cached(context) == 149
    cached(context, tokens(100, 2))
    context.sleep()
    assert len(files(tmp_path)) == 3
    cached(context, tokens(100, 3))
    del context
    wait_until(lambda: len(files(tmp_path)) == 4)


def test_a_process_that_never_closes_its_context_stores_at_exit(path, tmp_path):
    source = "context = llamapy.Model(path).context(cache_dir=sys.argv[2])\n"
    source += "print(context.generate([5] * 100, max_tokens=1).usage.cached_tokens)"
    assert [script(source, path, tmp_path).stdout for _ in range(2)] == ["0\n", "99\n"]


def test_closing_in_mid_stream_stores_what_was_made(opened):
    with opened(context_shift=True) as context:
        stream = context.stream(PROMPT, max_tokens=300, **GREEDY)
        next(stream)
    assert cached(opened()) == 149


def test_a_longer_turn_replaces_the_file_of_the_last(stored, opened, tmp_path):
    with opened() as context:
        assert cached(context, PROMPT + tokens(50, 1)) == 150
    assert len(files(tmp_path)) == 1 and not stored.exists()


def test_files_are_private_and_a_private_prompt_is_not_stored(model, tmp_path):
    with model.context(cache_dir=tmp_path / "new") as context:
        cached(context)
        cached(context, tokens(100, 1), cache_prompt=False)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "new", *files(tmp_path / "new"))]
    assert modes == ([0o777, 0o666] if WINDOWS else [0o700, 0o600])  # whose modes say nothing of access


def test_another_model_adapter_or_cache_type_passes_it_over(
    stored, opened, tiny_file, model, adapter_paths, tmp_path
):
    other = llamapy.Model(tiny_file(seed=1)).context(cache_dir=tmp_path)
    for context in (other, opened(adapters=[model.adapter(adapter_paths[0])]), opened(type_k="f32")):
        with context:
            assert cached(context) == 0
    assert len(files(tmp_path)) == 4 and cached(opened()) == 149


@pytest.mark.cpu_only
def test_a_damaged_file_is_passed_over_and_written_again(stored, opened):
    good = stored.read_bytes()
    damaged = [b"", good[:40], good[:-1], good + b"a"]
    damaged += [
        good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in [*range(0, 80, 4), 900, 9000, len(good) - 1]
    ]
    for data in damaged:
        stored.write_bytes(data)
        with opened() as context:
            assert cached(context) == 0
        assert stored.read_bytes() == good


@NO_LINKS
def test_it_stays_within_its_bound_and_deletes_only_its_own_files(stored, opened, tmp_path):
    name = "0" * 16 + "-" + "0" * 32 + ".llamapy-cache"
    (tmp_path / "notes.txt").write_bytes(bytes(10**6))
    (tmp_path / name).symlink_to(tmp_path / "notes.txt")
    (abandoned := tmp_path / f"{name}.{'0' * 16}").write_bytes(bytes(10**6))
    os.utime(abandoned, (0, 0))
    with opened(cache_disk=int(3.5 * stored.stat().st_size), n_seq_max=1) as context:
        for seed in range(1, 7):
            cached(context, tokens(150, seed))
    assert (
        len(files(tmp_path)) == 1 + 3 and (tmp_path / name).stat().st_size == 10**6 and not abandoned.exists()
    )
    assert (cached(opened(), tokens(150, 6)), cached(opened())) == (149, 0)


def test_bad_options(model, path):
    with pytest.raises(ValueError, match="without cache_dir"):
        model.context(cache_disk=1)
    with pytest.raises(FileExistsError):
        model.context(cache_dir=path)


def test_a_disk_that_hangs_stalls_no_stream(opened, monkeypatch):
    write, is_released = disk_file.write, threading.Event()
    monkeypatch.setattr(disk_file, "write", lambda *given: (is_released.wait(), write(*given)))
    with opened(n_seq_max=1) as context:
        assert [cached(context, tokens(100, seed)) for seed in (0, 1, 2, 0)] == [0, 0, 0, 99]
        is_released.set()


CHATS = f"""
import os
model = llamapy.Model(path)
def replies(**options):
    with model.context(n_seq_max=1, cache_ram=0, **{EXACT}, **options) as context:
        prompts = [[3 + n % 5] * 90 + [9 + n % 3] * 30 for n in range(40)]
        found = [context.generate(prompt, max_tokens=4, **{GREEDY}) for prompt in prompts]
    return [each.tokens for each in found], sum(each.usage.cached_tokens for each in found)
def check(**options):
    found, n_cached = replies(cache_dir=sys.argv[2], **options)
    assert found == replies()[0]
    print(n_cached)
"""


@pytest.mark.cpu_only
@windows_lacks("RLIMIT_FSIZE")
def test_a_full_disk(path, tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))\ncheck()"
    assert script(CHATS + full, path, tmp_path).stdout == "0\n" and not list(tmp_path.iterdir())


@pytest.mark.cpu_only
def test_a_kill_in_mid_write(path, tmp_path):
    killed = "from llamapy._loop.store import disk_file\n"
    killed += (
        "disk_file.write = lambda f, parts: (f.write(parts[0]), f.flush(), os.kill(os.getpid(), 9))\ncheck()"
    )
    script(CHATS + killed, path, tmp_path, status=9 if WINDOWS else -9)
    assert len(list(tmp_path.iterdir())) == 1 and not files(tmp_path)
    assert int(script(CHATS + "check()", path, tmp_path).stdout) > 0


@pytest.mark.cpu_only
def test_four_processes_on_one_small_folder(path, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        done = pool.map(lambda _: script(CHATS + "check(cache_disk=10**6)", path, tmp_path), range(4))
        assert sum(int(each.stdout) for each in done) > 0
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 10**6
