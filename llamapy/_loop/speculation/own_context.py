"""What the drafters with a context of their own share: samplers, sleep, and a record of guesses."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..._loading.resizable import ResizableContext
from ..._safe.batch import BatchedContext
from ..._safe.context import ContextHandle, Memory
from ..._safe.sampler import SamplerHandle, SamplingOptions, check_sampling
from ..._safe.tokenizer.vocab import VocabHandle
from ..._util.options import resolve
from ..decode_state import DecodeState
from ..requests import LoopRequest
from .drafter import Drafter

_MEMORY = 0.08  # the weight of the latest outcome
_PERIOD = 32  # tokens
_RECOVERY = 0.06  # of a poor record's chance, for each period without a draft


@dataclass
class Record:
    """How a request's drafts have fared. The last began at `position`."""

    chance: float  # that a drafted token is right
    position: int
    draft: list[int] = field(default_factory=list)

    def update(self, tokens: list[int]) -> None:
        for drafted, actual in zip(self.draft, tokens[self.position :], strict=False):
            self.chance += _MEMORY * ((drafted == actual) - self.chance)
            if drafted != actual:
                break
        self.draft = []


class ContextDrafter(Drafter):
    """Drafts greedily. `cost` is a step of its context, as a share of the target's."""

    prior = 0.95  # the chance that a drafted token is right, until a request shows otherwise

    def __init__(
        self, owner: ResizableContext, vocab: VocabHandle, target: BatchedContext, cost: float
    ) -> None:
        self._owner, self._target, self.cost = owner, target, cost
        greedy = check_sampling(vocab, resolve(SamplingOptions, {"temperature": 0}), owner.n_ctx_limit)
        self._samplers = [SamplerHandle(vocab, greedy) for _ in range(owner.handle.n_seq_max)]
        self._records: dict[LoopRequest, Record] = {}
        self._followed: object = target.handle  # the target's context, when this one's size was last settled

    @property
    def _context(self) -> ContextHandle:
        return self._owner.handle

    @property
    def memory(self) -> dict[str, Memory]:
        held = {} if self._owner.is_asleep else self._context.memory
        return {name: Memory(0, each.cache, each.compute) for name, each in held.items()}

    def chances(self, row: DecodeState, most: int) -> list[float]:
        """Estimate the chances from the request's record.

        A poor record slowly recovers, so that drafts are tried again.
        """
        tokens = row.sampler.tokens
        record = self._records.setdefault(row.request, Record(self.prior, len(tokens)))
        record.update(tokens)
        recovered = record.chance + _RECOVERY * ((len(tokens) - record.position) // _PERIOD)
        chance = max(record.chance, min(self.prior, recovered))
        return [chance**count for count in range(1, most + 1)]

    def patience(self, row: DecodeState) -> int:
        return _PERIOD - (len(row.sampler.tokens) - self._records[row.request].position) % _PERIOD

    def _note(self, row: DecodeState, guessed: list[int]) -> list[int]:
        """Record a draft, up to any token that the target does not have, and return it."""
        record, n_vocab = self._records[row.request], self._target.handle.n_vocab
        end = next((index for index, token in enumerate(guessed) if not 0 <= token < n_vocab), len(guessed))
        record.position, record.draft = len(row.sampler.tokens), guessed[:end]
        return record.draft

    def finish(self, request: LoopRequest) -> None:
        self._records.pop(request, None)

    def give_way(self) -> None:
        self._followed = None
        if not self._owner.is_asleep:
            self._owner.free()

    def close(self) -> None:
        for sampler in self._samplers:
            sampler.close()
        self._owner.close()
