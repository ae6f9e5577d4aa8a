"""A cache changes only the time: whatever befalls a simulated context, each chat can go on where it was."""

import dataclasses
import hashlib
import random
import shutil

import pytest
from simulation import NAN, Simulation, changing, generate, limits

from llamapy._loop.cache import layout, manager
from llamapy._loop.cache.manager import KVCacheManager
from llamapy._loop.commands import Command, Flush, SetAdapters, Sleep
from llamapy._loop.scheduling import scheduler
from llamapy._loop.scheduling.scheduler import Scheduler
from llamapy._loop.store import disk_file, store
from llamapy._loop.store.conversation import resume_point
from llamapy._loop.store.disk_folder import DiskFolder
from llamapy._loop.store.disk_listing import FolderListing
from llamapy._loop.store.store import ConversationStore
from llamapy._util.prefixes import common_prefix

pytestmark = pytest.mark.one_engine

AMPLE = 10**9
CACHES = {
    "dense": {},
    "separate": {"n_streams": 3},
    "short windows": {"window": 48, "copies_window": True, "checkpoint_ram": AMPLE},
    "whole windows": {"window": 48, "checkpoint_ram": AMPLE},
    "recurrent": {"can_truncate": False, "checkpoint_ram": AMPLE},
}
CACHES |= {f"{name}, changing": each | changing(3) for name, each in CACHES.items() if name != "separate"}
SYSTEM_PROMPT = list(range(100, 190))
REWRITTEN = 4  # tokens at the end of a reply, which the next turn may not have
HEADER = 32  # tokens at the end of a prompt, before which a checkpoint is taken


@pytest.fixture(autouse=True)
def the_disk_soon_falls_behind(monkeypatch):
    monkeypatch.setattr(store, "_MAX_BACKLOG", 1000)


@pytest.fixture(autouse=True)
def layouts_change_soon(monkeypatch):
    for name, value in {"_NEW_CONTEXT": 0, "_READS_ON_CPU": 4, "_HEADROOM": 8}.items():
        monkeypatch.setattr(layout, name, value)


@dataclasses.dataclass(eq=False)
class Chat:
    """`tokens` are those of its last turn that succeeded. It has `gone_on` if a later one has begun."""

    tokens: list
    n_prompt: int = 0
    adapters: str = ""
    gone_on: bool = False
    turn: object = None


class Day:
    """Five chats take turns on a context with three slots, while everything else happens to it."""

    def __init__(self, cache, seed, path):
        self.random, self.path = random.Random(seed), path / f"{cache}-{seed}"
        n_streams = CACHES[cache].get("n_streams", 1)
        sizes = {"n_batch": 64, "n_ubatch": 64, "n_ctx_limit": 640 * n_streams}
        sizes["n_ctx_limit"] += 360 * ("changing" in cache)
        self.limits = limits(160 * n_streams, 3, **sizes, **CACHES[cache])
        ram, self.has_disk = [(AMPLE, False), (0, True), (AMPLE, True)][seed % 3]
        self.simulation = Simulation(self.limits, 8, ram, self.folder() if self.has_disk else None)
        self.simulation.on_success = self.take_note
        self.chats = [self.new_chat() for _ in range(5)]
        self.before_flush, self.n_checks = {}, 0

    def folder(self):
        return DiskFolder(self.path, AMPLE, lambda name: hashlib.sha256(name.encode()).digest(), self.limits)

    def new_chat(self):
        return Chat(SYSTEM_PROMPT * self.random.randrange(2))

    def words(self):
        return [self.random.randrange(200, 900) for _ in range(self.random.randrange(70, 110))]

    def live(self):
        simulation = self.simulation
        others = [self.cancel, self.meet_a_nan, self.flush, self.sleep, self.adapt, self.squeeze]
        for _ in range(40):
            self.random.choice([*[self.take_a_turn] * 6, *others, simulation.run_disk, simulation.drain])()
            for _ in range(self.random.randrange(4)):
                simulation.step()
            self.check_idle_chats()
        simulation.has_memory = True
        simulation.drain()
        self.flush()
        simulation.drain()
        self.check_idle_chats()

    def take_a_turn(self):
        index = self.random.randrange(len(self.chats))
        if self.chats[index].turn in self.simulation.wanted:
            return
        if len(self.chats[index].tokens) > 480:
            self.chats[index] = self.new_chat()
        chat = self.chats[index]
        cut = self.random.choice([0, REWRITTEN]) if chat.n_prompt else 0
        prompt = chat.tokens[: len(chat.tokens) - cut] + self.words()
        chat.turn, chat.gone_on = self.simulation.add(generate(prompt, self.random.randrange(8, 40))), True

    def cancel(self):
        if self.random.randrange(2):
            self.simulation.add(generate(self.words()))
            self.simulation.step("cancel")
        elif self.simulation.wanted:
            self.simulation.finish(self.random.choice(list(self.simulation.wanted)))

    def meet_a_nan(self):
        self.simulation.add(generate([*self.words(), NAN, 5]))

    def flush(self):
        if self.has_disk and self.random.randrange(3) == 0 and self.simulation.has_memory:
            self.simulation.drain()
            shutil.rmtree(self.path, ignore_errors=True)
            for chat in self.chats:
                whole = chat.tokens[:-1]
                if chat.gone_on or self.reusable_in_memory(chat.adapters, whole) < len(whole):
                    chat.n_prompt = 0  # it may have been only in the folder
            self.ask_to_flush()
            self.simulation.drain()
        self.ask_to_flush()

    def ask_to_flush(self):
        """It need not store the turns that end while it waits for the disk."""
        self.before_flush[self.simulation.add(Flush())] = {chat: chat.n_prompt for chat in self.chats}

    def sleep(self):
        self.simulation.add(Sleep())

    def adapt(self):
        self.simulation.add(SetAdapters({}, self.random.choice(["", "other"])))

    def squeeze(self):
        self.simulation.has_memory = not self.simulation.has_memory

    def take_note(self, work, tokens):
        for chat in self.chats:
            if chat.turn is work:
                chat.tokens, chat.n_prompt, chat.gone_on = tokens, len(work.tokens), False
                chat.adapters = self.simulation.adapters
        if isinstance(work, Command) and self.has_disk:
            self.simulation.store.wait_until_written()
            for chat in self.chats:
                if work not in self.before_flush or self.before_flush[work].get(chat) == chat.n_prompt:
                    self.check(chat, self.reusable_on_disk)

    def check_idle_chats(self):
        simulation = self.simulation
        for chat in self.chats:
            if chat.turn not in simulation.wanted:
                self.check(chat, self.reusable)
        held = simulation.store._ram.conversations
        for old in held:
            others = [each for each in held if each is not old and each.adapters == old.adapters]
            assert all(self.usable(each, old.tokens) < old.length for each in others), "a copy is of no use"

    def check(self, chat, reusable):
        """Assert that the chat's next turn would evaluate no more than it must."""
        if not chat.n_prompt:
            return
        self.n_checks += 1
        whole, rewritten = chat.tokens[:-1], chat.tokens[:-REWRITTEN]
        is_dense = self.limits.can_truncate and not self.limits.window
        least = len(rewritten) if is_dense else chat.n_prompt - HEADER
        if chat.gone_on and not is_dense:  # a cancelled turn may have left too little to be worth storing
            least -= manager._WORTH_KEEPING
        assert reusable(chat.adapters, rewritten) >= least, "a chat is lost"
        assert chat.gone_on or reusable(chat.adapters, whole) == len(whole), "a chat is lost"

    def usable(self, stored, tokens):
        return resume_point(stored, common_prefix(stored.tokens, tokens), self.limits).length

    def reusable_in_memory(self, adapters, tokens):
        cache = self.simulation.scheduler.cache
        cached = cache.longest_prefix(tokens, len(tokens)).length if adapters == cache.adapters else 0
        return max([cached, *(self.usable(each, tokens) for each in cache.store.in_memory(adapters))])

    def reusable_on_disk(self, adapters, tokens):
        """Read it as another process would."""
        found = self.folder().find(adapters, tokens, 32) if self.has_disk else None
        return self.usable(found, tokens) if found else 0

    def reusable(self, adapters, tokens):
        in_memory = self.reusable_in_memory(adapters, tokens)
        return (
            in_memory if in_memory == len(tokens) else max(in_memory, self.reusable_on_disk(adapters, tokens))
        )


def live_through(cache, path, n_days=24):
    layouts = set()
    for seed in range(n_days):
        day = Day(cache, seed, path)
        day.live()
        assert day.n_checks
        layouts |= set(day.simulation.layouts)
    assert layouts == ({1, 2, 3} if "changing" in cache else set())


@pytest.mark.parametrize("cache", CACHES)
def test_no_idle_chat_is_lost_and_what_is_flushed_can_be_read(cache, tmp_path):
    live_through(cache, tmp_path)


def abort_any_batch(patch):
    patch(Scheduler, "_is_abortable", lambda *_: True)


def wipe_after_a_nan(patch):
    scrub = KVCacheManager.scrub
    patch(KVCacheManager, "scrub", lambda cache: (cache.clear(), scrub(cache)))


def empty_the_cache_when_growth_fails(patch):
    refuse = Scheduler.refuse_growth

    def refuse_and_empty(self, step):
        refuse(self, step)
        for slot in self.cache.slots:
            self.cache.trim(slot, slot.length if slot.busy else 0)

    patch(Scheduler, "refuse_growth", refuse_and_empty)


def drop_what_waits_for_a_slow_disk(patch):
    write_later = ConversationStore._write_later
    patch(ConversationStore, "is_behind", False)
    patch(ConversationStore, "_write_later", lambda self, each: self._backlog or write_later(self, each))


def trust_that_files_stay(patch):
    forget = FolderListing._forget
    patch(FolderListing, "_forget", lambda self, name: self._path.exists() and forget(self, name))


def change_adapters_without_storing(patch):
    step_towards = Scheduler._step_towards

    def at_once(self, command, state):
        state.to_store = [] if isinstance(command, SetAdapters) else state.to_store
        return step_towards(self, command, state)

    patch(Scheduler, "_step_towards", at_once)


def leave_the_drafts_state_out_of_files(patch):
    write = disk_file.write
    patch(disk_file, "write", lambda file, parts: write(file, [part for part in parts if part != b"drafts"]))


def take_no_checkpoints(patch):
    patch(
        scheduler,
        "take_due_checkpoints",
        lambda running, _: [each.checkpoints_at.clear() for each in running],
    )


def keep_each_flush_in_ram(patch):
    def add(self, conversation, _in_ram_too):
        self._ram.add(conversation)
        if self.has_disk:
            self._write_later(conversation)

    patch(ConversationStore, "add", add)


@pytest.mark.parametrize(
    ("undo", "cache"),
    [
        (abort_any_batch, "recurrent"),
        (wipe_after_a_nan, "dense"),
        (empty_the_cache_when_growth_fails, "dense"),
        (drop_what_waits_for_a_slow_disk, "dense"),
        (trust_that_files_stay, "dense"),
        (change_adapters_without_storing, "dense"),
        (leave_the_drafts_state_out_of_files, "dense"),
        (take_no_checkpoints, "whole windows"),
        (keep_each_flush_in_ram, "dense"),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_the_simulation_notices_a_fix_that_is_undone(undo, cache, tmp_path, monkeypatch):
    undo(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=r"a chat is lost|a copy is of no use"):
        live_through(cache, tmp_path)
