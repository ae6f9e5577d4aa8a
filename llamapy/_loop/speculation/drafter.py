"""What a drafter is. It guesses a reply's next tokens, so that one step can check them all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from ..._loading.drafts import MAX_DRAFT
from ..._safe.batch import Segment
from ..._safe.context import Memory
from ..cache.edits import Edit
from ..decode_state import DecodeState
from ..requests import LoopRequest
from ..sampling import RequestSampler


class Drafter(ABC):
    """The runner tells it of all that happens to the target context. Most drafters need little of that."""

    cost = 0.0  # of making one more token of each draft, as a share of a step of one token
    longest = MAX_DRAFT
    guesses_in_shim = False  # so that a burst can tell by itself when to end

    @abstractmethod
    def chances(self, row: DecodeState, most: int) -> list[float]:
        """Estimate, for each of up to `most` tokens, the chance that a draft would be right up to there."""

    @abstractmethod
    def propose(self, rows: Sequence[DecodeState], lengths: Sequence[int]) -> list[list[int]]:
        """Make a draft for each row, no longer than its length."""

    @abstractmethod
    def patience(self, row: DecodeState) -> int:
        """Say for how many tokens a burst may go on, with no need to ask for `chances` again."""

    @property
    def memory(self) -> dict[str, Memory]:
        """What its own context holds."""
        return {}

    def start(self, sampler: RequestSampler) -> None:
        """Note that a request is about to sample its first token."""
        return

    def follow(self, edits: Sequence[Edit], emptied: Collection[int]) -> None:
        """Note that the target's cache has had these edits."""
        return

    def renumber(self, order: Sequence[int]) -> None:
        """Note that these of the target's sequences now have the ids from 0 up, and the rest are gone."""
        return

    def observe(self, launched: Sequence[Segment], kept: Sequence[Sequence[int]]) -> None:
        """Note that the target has evaluated these segments, and any burst.

        Its cache keeps those tokens of each.
        """
        return

    def finish(self, request: LoopRequest) -> None:
        return

    def sleep(self, n_cells: int) -> None:
        """Free any device memory until the next step. The target's sequences hold `n_cells`."""
        return

    def give_way(self) -> None:
        """Free any device memory, and forget what it held, until it is next asked for anything."""
        return

    def close(self) -> None:
        return
