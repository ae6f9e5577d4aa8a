"""Where growth, sleep, eviction and the disk meet an unusual model, a cancel or a lack of memory."""

import os
import shutil
import sys
import threading

import gguf
import pytest
from generated import tiny_models
from helpers import ARCHITECTURES, EXACT, GREEDY, Steps, assert_close, fresh_logits, script, tokens

import llamapy
from llamapy._loading import measuring
from llamapy._safe import context_params
from llamapy._util import host

pytestmark = pytest.mark.on_gpus

SMALL = {"n_ubatch": 64, "n_seq_max": 4, **EXACT}


@pytest.fixture(autouse=True)
def starts_small(monkeypatch):
    monkeypatch.setattr(context_params, "INITIAL_N_CTX", 256)


def cached(context, prompt):
    return context.generate(prompt, max_tokens=1).usage.cached_tokens


@pytest.mark.parametrize("kv_unified", [True, False])
def test_a_long_rope_model_grows_and_sleeps_with_a_fixed_contexts_logits(tiny_file, kv_unified):
    model = llamapy.Model(tiny_file(n_ctx=8192, long_rope=512))
    options = SMALL | {"kv_unified": kv_unified}
    expected = fresh_logits(model, [*tokens(100), 5], n_ctx=8192, **options)
    assert abs(expected - fresh_logits(model, [*tokens(100), 5], n_ctx=512, **options)).max() > 0.1
    context = model.context(**options)
    chat = context.sequence().feed(tokens(100))
    assert_close(chat.fork().feed([5]).logits, expected, 2e-3)
    context.generate(tokens(1100, 1), max_tokens=1)
    assert_close(chat.fork().feed([5]).logits, expected, 2e-3)
    context.sleep()
    assert_close(chat.fork().feed([5]).logits, expected, 2e-3)


def test_a_long_rope_models_state_is_not_taken_under_its_other_factors(tiny_file, tmp_path):
    model, prompt = llamapy.Model(tiny_file(n_ctx=2048, long_rope=512)), tokens(100)
    with model.context(n_ctx=512, cache_dir=tmp_path, **SMALL) as short:
        short.sequence().feed(prompt).save(tmp_path / "saved")
    expected = fresh_logits(model, [*prompt, 5], n_ctx=768, **SMALL)
    with model.context(n_ctx=768, **SMALL) as long:
        assert_close(long.load(tmp_path / "saved").feed([5]).logits, expected, 2e-3)
    with model.context(n_ctx=768, cache_dir=tmp_path, **SMALL) as long:
        assert_close(long.sequence().feed([*prompt, 5]).logits, expected, 2e-3)
    assert cached(model.context(cache_dir=tmp_path, **SMALL), [*prompt, 5, 6]) == 101
    assert cached(model.context(n_ctx=300, cache_dir=tmp_path, **SMALL), [*prompt, 6]) == 100


def change_rows(path, name, rows):
    """Replace a file by one in which only these rows of a tensor differ. Its size and time stay."""
    status, copy = path.stat(), shutil.copy(path, path.with_suffix(".new"))
    tensor = next(each for each in gguf.GGUFReader(copy, "r+").tensors if each.name == name)
    tensor.data[rows] *= -1
    tensor.data.flush()
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    copy.replace(path)


@pytest.mark.parametrize("remembers_digests", [False, True])
def test_nothing_is_reused_from_a_model_that_differs_in_some_rows(tmp_path, monkeypatch, remembers_digests):
    monkeypatch.setenv("LLAMAPY_CACHE", str(tmp_path))
    if remembers_digests:
        monkeypatch.setattr("llamapy._safe.weights_digest._WORTH_REMEMBERING", 0)
    path, prompt, options = tiny_models.write(tmp_path / "m.gguf"), tokens(100), {"cache_dir": tmp_path / "c"}
    twin, unopened = shutil.copy(path, tmp_path / "twin.gguf"), llamapy.Model(path)
    with llamapy.Model(path).context(**options) as context:
        context.sequence().feed(prompt).save(tmp_path / "saved")
    assert cached(llamapy.Model(twin).context(**options), prompt) == 99
    change_rows(path, "token_embd.weight", slice(10, 110))
    with unopened.context(**options) as old:  # its weights are no longer those of its file
        cached(old, tokens(100, 1))
    model = llamapy.Model(path)
    assert [cached(model.context(**options), each) for each in (prompt, tokens(100, 1))] == [0, 0]
    assert_close(model.context().load(tmp_path / "saved").feed([5]).logits, fresh_logits(model, [*prompt, 5]))
    assert (tmp_path / "digests").exists() == remembers_digests


@pytest.mark.cpu_only  # it is about hashes
def test_nothing_is_reused_from_an_adapter_that_differs_in_some_rows(tmp_path):
    model = llamapy.Model(tiny_models.write(tmp_path / "m.gguf", width=512, layers=1))
    path = tiny_models.write_adapter(tmp_path / "a.gguf", 1, width=512, layers=1)
    with model.context(cache_dir=tmp_path, adapters=[model.adapter(path)]) as context:
        cached(context, tokens(100))
    change_rows(path, "blk.0.attn_v.weight.lora_b", slice(70, 200))
    assert cached(model.context(cache_dir=tmp_path, adapters=[model.adapter(path)]), tokens(100)) == 0


@pytest.mark.cpu_only  # only the CPU can abort a batch
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("mishap", ["cancel", "close", "close in a hook", "failing hook"])
def test_idle_chats_outlast_what_befalls_another_prompt(tiny_file, tmp_path, architecture, mishap):
    model = llamapy.Model(tiny_file(architecture))
    is_armed, has_begun, is_told = (threading.Event() for _ in range(3))

    def in_mid_batch(*_):
        if not is_armed.is_set():
            return
        is_armed.clear()
        if mishap == "failing hook":
            raise ZeroDivisionError
        if mishap == "close in a hook":
            context.close()
        has_begun.set()
        is_told.wait(0.2)  # `close` waits for this hook, and so cannot say when it has told the engine

    options = {"n_ctx": 512, "cache_dir": tmp_path, **SMALL}
    context, chats = (
        model.context(hooks={"l_out-0": in_mid_batch}, **options),
        [tokens(80, n) for n in range(3)],
    )
    for chat in chats:
        cached(context, chat)
    is_armed.set()
    stream = context.stream(tokens(200, 9))
    if mishap == "failing hook":
        with pytest.raises(ZeroDivisionError):
            list(stream)
    else:
        has_begun.wait()
        stream.close() if mishap == "cancel" else context.close()
    is_told.set()
    if context.closed:
        context = model.context(**options)
    for chat in chats:
        assert cached(context, [*chat, 5]) == 80
        assert_close(
            context.sequence().feed([*chat, 5, 6]).logits, fresh_logits(model, [*chat, 5, 6], **SMALL)
        )


@pytest.mark.parametrize("options", [{}, {"n_ctx": 512}, {"swa_full": True}], ids=str)
@pytest.mark.parametrize("way", ["evicted", "restarted"])
def test_a_stored_chat_with_a_window_takes_a_rewritten_end(tiny_file, tmp_path, way, options):
    """At this size the cache keeps every cell, but the engine still stores only the latest window."""
    path = tiny_file("gemma2", n_ctx=4096, metadata=(("gemma2.attention.sliding_window", 200),))
    model, chat = llamapy.Model(path), tokens(300)
    options = SMALL | options | ({"cache_dir": tmp_path} if way == "restarted" else {})
    context = model.context(**options)
    cached(context, chat)
    if way == "restarted":
        context.close()
        context = model.context(**options)
    else:
        for seed in range(1, 5):
            cached(context, tokens(300, seed))
    later = chat[:-4] + tokens(9, 7)
    assert cached(context, later) == 300 - 32
    assert_close(context.sequence().feed(later).logits, fresh_logits(model, later, **SMALL), 2e-3)


def test_a_chat_is_kept_when_another_takes_over_its_system_prompt(model):
    context, system = model.context(n_seq_max=1), tokens(200)
    for turn in range(2):
        found = [cached(context, system + tokens(100, user) + [5] * turn) for user in (1, 2)]
    assert found == [300, 300]


def test_two_requests_that_arrive_together_find_what_each_evicts_of_the_other(model):
    context, chats = model.context(n_seq_max=3, **EXACT), [tokens(80, seed) for seed in range(3)]
    for chat in chats:
        cached(context, chat)
    steps = Steps(context).hold()  # which evicts the first
    streams = [context.stream([*each, 5], max_tokens=1) for each in (tokens(80, 9), *chats)]
    steps.release()
    for stream in streams:
        list(stream)
    assert [stream.completion.usage.cached_tokens for stream in streams] == [0, 80, 80, 80]


@pytest.mark.parametrize("fate", ["renamed", "replaced"])
def test_a_context_opens_grows_and_wakes_without_its_models_file(tmp_path, monkeypatch, fate):
    path = tiny_models.write(tmp_path / "m.gguf", n_ctx=4096)
    model = llamapy.Model(path)
    context = model.context(**SMALL)
    cached(context, tokens(100))
    context.sleep()
    path.rename(tmp_path / "elsewhere.gguf")
    if fate == "replaced":
        tiny_models.write(path, "mamba", width=256)
    room = 3 * sum(measuring.own_bytes(context._loop.context).values())
    monkeypatch.setattr(host, "available_memory", lambda: min(room, 2**20))  # so that it would be measured
    assert cached(context, [*tokens(100), 5]) == 100
    assert cached(model.context(**SMALL), tokens(100)) == 0
    monkeypatch.setattr(measuring, "fits", lambda more, _: sum(more.values()) <= room)
    assert cached(context, tokens(100) + tokens(500, 1)) == 100


SHORT_OF_MEMORY = f"""
import resource, psutil
context = llamapy.Model(path).context(n_threads=1, draft=None, type_k="f32", type_v="f32")
chat = context.sequence().feed([7] * 50)
context.generate([9] * 950, max_tokens=1)
hard = resource.getrlimit(resource.RLIMIT_AS)[1]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + int(sys.argv[2]) * 2**20, hard))
if sys.argv[3] == "misled":
    llamapy._util.host.available_memory = lambda: 2**40
reply = context.generate([9] * 950, max_tokens=100, **{GREEDY})
assert reply.finish_reason == "length" and len(reply.tokens) >= 75, reply
print(len(reply.tokens))
try:
    context.sleep()
except llamapy.DeviceError:
    pass
resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
assert context.generate([9] * 950 + reply.tokens[:70], max_tokens=1).usage.cached_tokens == 1019
"""


@pytest.mark.cpu_only  # a driver reserves addresses as it pleases
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize("knowledge", ["informed", "misled"])
@pytest.mark.parametrize("spare_mib", [8, 16, 20])
def test_growth_and_sleep_lose_nothing_when_memory_runs_out(tiny_file, spare_mib, knowledge):
    no_reserves = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    path = tiny_file(width=128, layers=16, n_ctx=8192)
    assert script(SHORT_OF_MEMORY, path, spare_mib, knowledge, env=no_reserves).stdout == "75\n"


def test_a_prompt_that_memory_is_too_short_for_is_told_what_would_fit(tiny_file, monkeypatch):
    context = llamapy.Model(tiny_file(n_ctx=4096)).context(**SMALL)
    assert context.reachable_length() == 4096
    room = 3 * sum(measuring.own_bytes(context._loop.context).values())
    monkeypatch.setattr(measuring, "fits", lambda more, _: sum(more.values()) <= room)
    with pytest.raises(llamapy.ContextFullError) as refusal:
        context.generate(tokens(4000))
    assert refusal.value.n_tokens == 4000 and 256 < refusal.value.limit == context.reachable_length() < 4000
    assert context.generate(tokens(refusal.value.limit - 1), max_tokens=1, **GREEDY).tokens
