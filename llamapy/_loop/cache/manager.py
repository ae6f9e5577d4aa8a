"""Tracks which tokens each of the engine's sequences holds, and which cells of the cache they share.

Every trim, copy and rollback of a cache is decided here. The manager only compares tokens and counts them,
one cell each. It calls no engine: it lists the edits that bring the real cache into line, for the next step.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterable, Sequence

from ..._safe.spans import Spans
from ..._util.prefixes import common_prefix
from ..requests import Branch, Pin
from ..step import EditResult, Limits
from ..store.conversation import Conversation, can_resume, latest_checkpoint, resume_point, window_start
from ..store.store import ConversationStore
from .edits import Copy, Edit, Restore, Rewind, Save, Scrub, Snapshot, Trim
from .prefix_tree import PrefixTree
from .slot import Prefix, Slot

MAX_CHECKPOINTS = 8  # of one sequence
WORTH_RESTORING = 32  # tokens that a stored conversation must add to those at hand
_WORTH_KEEPING = 64  # tokens, in the store. Fewer are soon evaluated again.
_PADDING = 256  # cells. The engine reads the cache in multiples of this.


class KVCacheManager:
    """Counts cells exactly, so that the engine is never given a batch that it has no room for."""

    def __init__(self, limits: Limits, store: ConversationStore | None = None, adapters: str = "") -> None:
        self.limits, self.store = limits, store or ConversationStore(limits)
        self.adapters = adapters  # names those under which the cells were computed
        self._tree = PrefixTree()
        self._edits: list[Edit] = []
        self._clock = itertools.count(1)
        self._saving: dict[Conversation, bool] = {}  # those that the next edits fill, and if RAM keeps each
        self.slots = [Slot(seq, self._tree.root) for seq in range(limits.n_seq_max)]
        self.n_evictions = 0

    @property
    def free_cells(self) -> int:
        return self.limits.n_ctx - self._tree.cells

    @property
    def n_cells_used(self) -> int:
        return self._tree.cells

    @property
    def reach(self) -> int:
        """About how far into a shared cache the last cell in use lies."""
        return max(slot.reach for slot in self.slots)

    def n_cells_without(self, leaving: Collection[Slot]) -> int:
        """Count the cells that would be left without these slots."""
        return self._tree.count(slot.leaf for slot in self.slots if slot not in leaving)

    @property
    def n_cells_held(self) -> int:
        """The least size of a cache that holds all the sequences."""
        return max(self._tree.cells, self.limits.n_streams * max(slot.length for slot in self.slots))

    @property
    def busy_cells(self) -> int:
        return self._tree.locked_cells

    @property
    def is_saving(self) -> bool:
        """Whether a conversation has left the cache, and will not be in the store until the next edits."""
        return bool(self._saving)

    def tokens(self, slot: Slot) -> list[int]:
        return self._tree.tokens(slot.leaf)

    def busy_length(self, slot: Slot) -> int:
        """Count the slot's leading cells that some running request needs."""
        return self._tree.locked_length(slot.leaf)

    # Keeping in line with the engine

    def take_edits(self) -> list[Edit]:
        edits, self._edits = self._edits, []
        return edits

    def update(self, edits: list[Edit], result: EditResult) -> None:
        """Take in what came of the last edits, and give the store the conversations that they saved."""
        self.move_windows(result.window_starts)
        for seq in result.emptied:
            self.trim(self.slots[seq], 0)
        if not any(isinstance(edit, Save) for edit in edits):
            return
        self._limit_checkpoints()
        saved, self._saving = self._saving, {}
        for each, in_ram_too in saved.items():
            each.checkpoints = [checkpoint for checkpoint in each.checkpoints if checkpoint.state]
            if each.snapshot.state:
                self.store.add(each, in_ram_too)

    def move_windows(self, window_starts: Sequence[float]) -> None:
        for slot, start in zip(self.slots, window_starts, strict=False):
            slot.window_start = start

    def extend(self, slot: Slot, tokens: Sequence[int], spans: Spans) -> None:
        """Note that a busy slot has evaluated these tokens, of a request that has these spans."""
        if tokens:
            numbers = list(map(int, tokens)) if spans else tokens  # a `Span` would keep its medium alive
            slot.leaf = self._tree.extend(slot.leaf, slot.seq, numbers)
            slot.spans, slot.reach = spans.up_to(slot.length), max(slot.reach, self._tree.cells)

    def move(self, limits: Limits, order: Sequence[int] | None) -> None:
        """Note a move to another cache. With `order`, each sequence has a new id, and shares no cells."""
        self.limits = limits
        if order is not None:
            kept, old, self._tree = [self.slots[seq] for seq in order], self._tree, PrefixTree()
            self.slots = kept + [Slot(seq, self._tree.root) for seq in range(len(kept), limits.n_seq_max)]
            for seq, slot in enumerate(kept):
                tokens, slot.seq, slot.leaf = old.tokens(slot.leaf), seq, self._tree.root
                if tokens:
                    slot.leaf = self._tree.extend(slot.leaf, seq, tokens)
                if not slot.busy:
                    self._tree.unlock(slot.leaf)
        for slot in self.slots:
            slot.reach = min(slot.reach, self._tree.cells)

    # Finding a prefix

    def longest_match(self, tokens: list[int]) -> int:
        """Count the leading tokens that are cached, whether or not they can be reused. Any thread may ask."""
        return self._tree.longest_match(tokens)

    def longest_prefix(self, tokens: list[int], limit: int) -> Prefix:
        """Find the most of the first `limit` tokens that a request can start from."""
        matches = self._tree.matches(tokens, limit)
        best = Prefix(n_matched=matches[0][0] if matches else 0)
        for length, node in matches:
            if length <= best.length:
                break
            holders = [self.slots[seq] for seq in node.seqs]
            usable = [
                each for each in holders if can_resume(each, self._copied_start(each), length, self.limits)
            ]
            if usable:
                source = min(usable, key=lambda slot: (slot.busy, slot.length, slot.seq))
                return Prefix(source, length, n_matched=best.n_matched)
            for slot in holders:
                may_take_over = not slot.busy and slot.mostly_lies_within(length)
                if may_take_over and can_resume(slot, slot.window_start, length, self.limits):
                    return Prefix(slot, length, n_matched=best.n_matched, in_place=True)
                checkpoint = self._checkpoint_within(slot, length)
                if (
                    checkpoint
                    and checkpoint.length > best.length
                    and not (slot.busy and self._shares_windows)
                ):
                    in_place = self._shares_windows
                    best = Prefix(slot, checkpoint.length, checkpoint, None, best.n_matched, in_place)
        return best

    def longer_in_store(
        self, tokens: list[int], limit: int, cached: Prefix, from_disk: Conversation | None = None
    ) -> Prefix | None:
        """Find a stored prefix that saves enough over `cached` to be worth restoring."""
        best, least = None, cached.length + WORTH_RESTORING
        if least > limit:
            return None
        for each in [*self.store.in_memory(self.adapters), *filter(None, [from_disk])]:
            if least <= each.length and each.tokens[least - 1] == tokens[least - 1]:
                n_matched = min(common_prefix(each.tokens, tokens), limit)
                length, checkpoint = resume_point(each, n_matched, self.limits)
                # The whole conversation is restored, evicting other tokens, so a small part is not worth it.
                is_worth_it = length >= least and length - cached.length > each.length // 8
                if is_worth_it and length > (best.length if best else 0):
                    best = Prefix(None, length, checkpoint, each)
        return best

    @property
    def _shares_windows(self) -> bool:
        """Whether the sliding windows have one cell for each of the other layers', and none to spare."""
        return bool(self.limits.window) and not self.limits.copies_window

    def _checkpoint_within(self, slot: Slot, length: int) -> Snapshot | None:
        """Find a checkpoint to rewind to. Its window takes new cells, so shared ones would be held twice."""
        if self._shares_windows and slot.own_cells < slot.length:
            return None
        return latest_checkpoint(slot, length)

    def _copied_start(self, slot: Slot) -> float:
        """Return the `window_start` that a copy of the slot would have."""
        latest = window_start(slot, slot.length, self.limits) if self.limits.copies_window else 0
        return max(slot.window_start, latest)

    # Giving slots to requests

    def claim(self, prefix: Prefix) -> Slot:
        """Choose an idle slot, make it hold `prefix`, and mark it busy."""
        slot = self._choose_slot(prefix)
        if slot is not prefix.source:
            self._evict(slot, 0)
        elif not (slot.mostly_lies_within(prefix.length) and _has_prompt_of(slot, prefix.length)):
            self._save_if_lost(slot)
        if prefix.source and slot is not prefix.source:
            self._copy(prefix.source, slot)
        slot.busy, slot.pin = True, None
        self._tree.lock(slot.leaf)
        if prefix.conversation and not self._bring_back(slot, prefix.conversation, prefix.length):
            return slot
        if prefix.checkpoint:
            self._rewind(slot, prefix.checkpoint)
        self.trim(slot, prefix.length)
        if not slot.length:
            slot.window_start = 0
        return slot

    def release(self, slot: Slot, n_prompt: int, pin: Pin | None, branch: Branch | None = None) -> None:
        self._tree.unlock(slot.leaf)
        slot.busy = False
        if not branch:
            slot.n_prompt, slot.n_to_store = n_prompt, slot.length
        elif branch.is_worth_storing:
            slot.n_prompt = slot.n_to_store = max(slot.n_to_store, min(branch.start, slot.length))
        slot.last_used = next(self._clock)
        slot.pin = weakref.ref(pin) if pin else None

    def _choose_slot(self, prefix: Prefix) -> Slot:
        source = prefix.source
        others = [slot for slot in self.slots if not slot.busy and slot is not source]
        other = min(others, key=lambda slot: slot.worth, default=None)
        if source and not source.busy:
            # Recurrent state cannot come back to where a pinned sequence left it.
            loses_nothing = prefix.length == source.length and (self.limits.can_truncate or not source.pinned)
            loses_little = not source.pinned and source.mostly_lies_within(prefix.length)
            if loses_nothing or prefix.in_place or not other or (other.own_cells and loses_little):
                return source
        assert other
        return other

    def _copy(self, source: Slot, target: Slot) -> None:
        self._edits.append(Copy(target.seq, source.seq))
        self._tree.share(source.leaf, target.seq)
        target.leaf, target.spans, target.reach = source.leaf, source.spans, source.reach
        target.window_start = self._copied_start(source)
        target.checkpoints = source.checkpoints.copy()

    def _bring_back(self, slot: Slot, conversation: Conversation, n_used: int) -> bool:
        if not self.restore(slot, conversation.tokens, conversation.spans, conversation.snapshot):
            return False
        if 2 * n_used >= conversation.length and _has_prompt_of(conversation, n_used):
            self.store.take_out(conversation)  # it goes on here, and is stored again when next evicted
        slot.checkpoints, slot.n_to_store = conversation.checkpoints.copy(), n_used
        return True

    def restore(self, slot: Slot, tokens: list[int], spans: Spans, snapshot: Snapshot) -> bool:
        """Replace what a busy slot holds by a snapshot, and return whether there was room."""
        self.trim(slot, 0)
        if not self.make_room(len(tokens)):
            return False
        self._edits.append(Restore(slot.seq, snapshot))
        self.extend(slot, tokens, spans)
        slot.window_start = window_start(slot, len(tokens), self.limits)
        return True

    # Going back

    def checkpoint(self, slot: Slot) -> None:
        """Save a checkpoint at the slot's length, for it and for every slot that shares its tokens."""
        checkpoint = Snapshot(slot.length, last_used=next(self._clock), mrope_offset=slot.mrope_offset)
        self._edits.append(Save(slot.seq, checkpoint, True, self.limits.checkpoint_ram))
        for seq in slot.leaf.seqs:
            held = [each for each in self.slots[seq].checkpoints if each.length != checkpoint.length]
            held = sorted([*held, checkpoint], key=lambda each: each.length)
            if len(held) > MAX_CHECKPOINTS:  # drop the one nearest its neighbours, but not the first or last
                del held[min(range(1, len(held) - 1), key=lambda n: held[n + 1].length - held[n - 1].length)]
            self.slots[seq].checkpoints = held

    def _limit_checkpoints(self) -> None:
        """Drop those that the runner could not fill, and the oldest of those past `checkpoint_ram`."""
        held = {checkpoint for slot in self.slots for checkpoint in slot.checkpoints}
        kept, room = set(), self.limits.checkpoint_ram
        for checkpoint in sorted(held, key=lambda each: -each.last_used):
            if 0 < checkpoint.size <= room:
                kept.add(checkpoint)
                room -= checkpoint.size
        for slot in self.slots:
            slot.checkpoints = [checkpoint for checkpoint in slot.checkpoints if checkpoint in kept]

    def _rewind(self, slot: Slot, checkpoint: Snapshot) -> None:
        checkpoint.last_used = next(self._clock)
        self._cut(slot, checkpoint.length, Rewind(slot.seq, checkpoint))
        slot.window_start = window_start(slot, checkpoint.length, self.limits)

    def step_back(self, slot: Slot, length: int) -> None:
        """Keep at most `length` tokens. Recurrent state goes back to its latest checkpoint within those."""
        checkpoint = latest_checkpoint(slot, length) if length < slot.length else None
        if checkpoint and not self.limits.can_truncate:
            self._rewind(slot, checkpoint)
        else:
            self.trim(slot, length)

    def drop_rejected(self, slot: Slot) -> None:
        """Remove the drafted tokens that were evaluated after the slot's own, and turned out wrong."""
        self._edits.append(Trim(slot.seq, slot.length, slot.mrope_offset))

    def roll_back(self, slots: Iterable[Slot], was_interrupted: bool) -> None:
        """Remove whatever a batch that went wrong has left in these slots."""
        if was_interrupted and not self.limits.can_truncate:  # it was moving the other slots' state too
            self.clear()
            return
        for slot in slots:
            if self.limits.can_truncate and can_resume(slot, slot.window_start, slot.length, self.limits):
                self._cut(slot, slot.length)
            elif checkpoint := self._checkpoint_within(slot, slot.length):
                self._rewind(slot, checkpoint)
            else:
                self._cut(slot, 0)

    def scrub(self) -> None:
        """Set the free cells to zero, since a NaN may be left in them."""
        self._edits.append(Scrub())

    def trim(self, slot: Slot, length: int) -> None:
        """Keep the first `length` tokens, but no part of a span, or none if the memory cannot rewind."""
        if length < slot.length:
            self._cut(slot, slot.spans.round_down(length) if self.limits.can_truncate else 0)

    def clear(self) -> None:
        for slot in self.slots:
            self._cut(slot, 0)

    def change_adapters(self, name: str) -> None:
        """Empty the cache, since other adapters make other keys and values."""
        self.clear()
        self.adapters = name

    def _cut(self, slot: Slot, length: int, edit: Edit | None = None) -> None:
        self._edits.append(edit or Trim(slot.seq, length, slot.spans.mrope_offset(length)))
        slot.spans = slot.spans.up_to(length)
        slot.checkpoints = [checkpoint for checkpoint in slot.checkpoints if checkpoint.length <= length]
        slot.n_to_store = min(slot.n_to_store, length)
        if slot.busy:
            self._tree.unlock(slot.leaf)
        slot.leaf = self._tree.cut(slot.leaf, slot.seq, length)
        if slot.busy:
            self._tree.lock(slot.leaf)
        if not length:
            slot.window_start = slot.reach = 0

    # Evicting

    def make_room(self, cells: int) -> bool:
        """Evict idle tokens, from the end of the least wanted slot, until `cells` are free."""
        if self.free_cells >= cells:
            return True
        idle = [slot for slot in self.slots if not slot.busy]
        for slot in sorted(idle, key=lambda slot: (slot.pinned, slot.last_used)):
            # A little more than is needed, because each cut scans the whole cache.
            wanted = cells - self.free_cells + self.limits.n_ctx // 64
            self._evict(slot, slot.length - wanted if slot.own_cells >= wanted else self.busy_length(slot))
            if self.free_cells >= cells:
                return True
        return False

    def clear_idle(self, kept: Slot | None, n_needed: int) -> None:
        """Move idle conversations to host memory, if they are many beside what a new request needs."""
        idle = [slot for slot in self.free_to_leave() if slot is not kept]
        if self.n_cells_used - self.n_cells_without(idle) > _PADDING + (self.busy_cells + n_needed) // 2:
            self.evict(idle)

    def free_to_leave(self) -> list[Slot]:
        """List the idle slots that lose nothing by an eviction: host memory has room, or they hold little."""
        found, room = [], self.store.ram_limit
        for slot in self.slots:
            if slot.busy or not slot.length:
                continue
            sizes = [checkpoint.size for checkpoint in slot.checkpoints]
            size = slot.length * self.limits.cell_bytes + sum(sizes) + max(sizes, default=0)
            if slot.length < _WORTH_KEEPING:
                found += [] if slot.pinned else [slot]
            elif size <= room and room:
                found.append(slot)
                room -= size
        return found

    def evict(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self._evict(slot, 0)

    def _evict(self, slot: Slot, length: int) -> None:
        if length < slot.length:
            self.n_evictions += slot.n_to_store >= _WORTH_KEEPING and slot.own_cells >= _WORTH_KEEPING
            self._save_if_lost(slot)
            self.trim(slot, length)
            slot.n_to_store = 0

    def _save_if_lost(self, slot: Slot) -> None:
        """Save a conversation that is about to be cut, unless other slots can stand in for nearly all."""
        n_shared = slot.length - slot.own_cells
        if not self.limits.can_truncate or self.limits.copies_window:
            checkpoint = latest_checkpoint(slot, n_shared)
            n_shared = checkpoint.length if checkpoint else 0
        if slot.length - n_shared >= _WORTH_KEEPING and not self.is_stored(slot, in_ram_too=True):
            self.save(slot, in_ram_too=True)

    def is_stored(self, slot: Slot, in_ram_too: bool) -> bool:
        """Tell whether the store has a slot's conversation, or else would not take it."""
        return not self._save_limit(slot, in_ram_too)

    def save(self, slot: Slot, in_ram_too: bool) -> None:
        """Copy a slot's conversation to the store, as part of the next edits."""
        snapshot = Snapshot(slot.length, mrope_offset=slot.mrope_offset)
        self._edits.append(Save(slot.seq, snapshot, False, self._save_limit(slot, in_ram_too)))
        saved = Conversation(
            self.adapters, self.tokens(slot), snapshot, slot.checkpoints.copy(), slot.spans, slot.n_prompt
        )
        self._saving[saved] = in_ram_too

    def _save_limit(self, slot: Slot, in_ram_too: bool) -> int:
        """Return the most bytes that the parts of the store which lack a slot's conversation would take."""
        if slot.n_to_store < _WORTH_KEEPING:
            return 0
        store, tokens = self.store, self.tokens(slot)[: slot.n_to_store]
        for_ram = store.ram_limit if in_ram_too and not store.is_in_ram(self.adapters, tokens) else 0
        for_disk = store.disk_limit if store.has_disk and not store.is_on_disk(self.adapters, tokens) else 0
        return max(for_ram, for_disk)


def _has_prompt_of(held: Slot | Conversation, n_used: int) -> bool:
    """Tell whether a request that uses these tokens gives up only the last reply, as a next turn may."""
    return n_used > min(held.n_prompt, held.length) - _WORTH_KEEPING
