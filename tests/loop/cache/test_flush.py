"""A flush stores every conversation, holds nobody up, and takes no longer in a folder of many files."""

import os
import shutil
import sys
import threading
import time
import tracemalloc

import pytest
from helpers import ARCHITECTURES, GREEDY, tokens

import llamapy
from llamapy._loop.store import disk_file, store

CHATS = [tokens(80, seed) for seed in range(8)]


def cached(context, prompt):
    return context.generate(prompt, max_tokens=1).usage.cached_tokens


def found_later(model, folder, chats=CHATS, **options):
    """How much of each chat another process would find, if this one crashed now."""
    copy = shutil.copytree(folder, folder.with_name("copy"), dirs_exist_ok=True)
    with model.context(cache_dir=copy, **options) as context:
        found = [cached(context, [*chat, 5]) for chat in chats]
    shutil.rmtree(copy)
    return found


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.mark.parametrize("n_seq_max", [1, 8])
def test_a_slow_disk_gets_every_file(model, folder, monkeypatch, n_seq_max):
    write, backlogs = disk_file.write, []
    context = model.context(cache_dir=folder, n_ctx=512, n_seq_max=n_seq_max, cache_ram=0)

    def write_slowly(*given):
        time.sleep(0.03)
        backlogs.append(len(context._loop._store._backlog))
        write(*given)

    monkeypatch.setattr(store, "_MAX_BACKLOG", 1)
    monkeypatch.setattr(disk_file, "write", write_slowly)
    for chat in CHATS[:6]:
        cached(context, chat)
    context.flush()
    assert max(backlogs) == 1  # so the memory that waits for the disk is bounded
    assert found_later(model, folder, CHATS[:6], n_seq_max=n_seq_max) == [80] * 6


@pytest.mark.parametrize("sleeps", [False, True])
def test_a_flush_writes_again_what_was_deleted(model, folder, sleeps):
    context = model.context(cache_dir=folder, n_seq_max=4)
    for chat in CHATS:
        cached(context, chat)
    context.sleep() if sleeps else context.flush()
    shutil.rmtree(folder)
    context.flush()
    assert found_later(model, folder) == [80] * 8


def test_a_change_of_adapters_stores_the_conversations(model, folder, adapter_paths):
    context = model.context(cache_dir=folder, n_seq_max=4)
    for chat in CHATS:
        cached(context, chat)
    context.set_adapters([model.adapter(adapter_paths[0])])
    assert found_later(model, folder) == [80] * 8 and cached(context, CHATS[0]) == 0
    context.set_adapters([])
    shutil.rmtree(folder)
    assert [cached(context, [*chat, 5]) for chat in CHATS] == [80] * 8


@pytest.mark.on_gpus
def test_files_with_the_state_of_mtp_layers_are_restored(hybrid, folder):
    model = hybrid
    context = model.context(cache_dir=folder, draft="mtp", n_seq_max=1)
    for chat in CHATS[:3]:
        cached(context, chat)
    context.flush()
    for draft in ("mtp", None):
        assert found_later(model, folder, CHATS[:3], draft=draft, n_seq_max=1) == [80] * 3


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_flushing_each_turn_leaves_no_copies_in_ram(tiny_file, folder, architecture):
    model = llamapy.Model(tiny_file(architecture, n_ctx=2048, width=256))
    context, chat = model.context(cache_dir=folder, checkpoint_ram=0), tokens(300)
    cached(context, chat)
    context.flush()
    size = sum(file.stat().st_size for file in folder.iterdir())
    tracemalloc.start()
    try:
        for turn in range(10):
            cached(context, chat := chat + tokens(10, turn))
            context.flush()
        assert tracemalloc.get_traced_memory()[0] < 2 * size
    finally:
        tracemalloc.stop()


def test_a_flush_waits_for_no_running_request(model, folder):
    context, n_steps = model.context(cache_dir=folder, context_shift=True), []
    cached(context, CHATS[0])
    cached(context, CHATS[1])

    def slowly(_, logits):
        n_steps.append(time.sleep(0.002))
        return logits

    long = context.stream([*CHATS[1], 5], max_tokens=2000, logits_processor=slowly, **GREEDY)
    next(long)
    sleeper = threading.Thread(target=context.sleep)  # which does wait
    sleeper.start()
    context.flush()
    assert len(n_steps) < 2000 and sleeper.is_alive()
    assert found_later(model, folder, CHATS[:2]) == [80, 80]
    long.close()
    sleeper.join()


@pytest.mark.one_engine
def test_the_work_for_a_conversation_does_not_grow_with_the_files(model, folder, monkeypatch):
    system, n_listed, listdir = tokens(40), [0], os.listdir
    context = model.context(cache_dir=folder, n_seq_max=1, cache_ram=0)

    def list_and_count(*path):
        names = listdir(*path)
        n_listed[0] += len(names)
        return names

    def cost(numbers):
        """Python's calls and the folder's names that a turn takes, on all threads."""
        n_calls, n_listed[0] = [0], 0

        def count(*_):
            n_calls[0] += 1

        threading.setprofile(count), sys.setprofile(count)
        try:
            for number in numbers:
                cached(context, [*system, 3 + number // 200, 3 + number % 200, *tokens(70)])
                context.flush()
        finally:
            threading.setprofile(None), sys.setprofile(None)
        return n_calls[0], n_listed[0]

    monkeypatch.setattr(os, "listdir", list_and_count)
    cost(range(100))
    among_few = cost(range(100, 140))
    cost(range(140, 600))
    among_many = cost(range(600, 640))
    assert len(listdir(folder)) == 640
    assert among_many[0] < 1.3 * among_few[0] and among_many[1] < 2 * among_few[1]
    assert cached(context, [*system, 4, 53, *tokens(70), 5]) == 112
