"""The steps that the scheduler asks of the loop, and what comes of them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from .._reply.parts import Fragment
from .._safe.spans import Encoded, Span
from .cache.edits import Edit
from .commands import Command
from .requests import Logits, LoopRequest
from .results import Logprob

if TYPE_CHECKING:
    from .cache.slot import Slot


@dataclass(frozen=True)
class Limits:
    """All that the scheduler knows of a context. `n_ctx` and `max_length` are those of its cache today."""

    n_ctx: int
    max_length: int  # of one sequence
    n_seq_max: int
    n_batch: int
    n_ubatch: int
    n_scored: int  # rows of logits that a step may hold for scoring
    n_prompt_step: int = 0  # the tokens of a step in which no reply streams, if not `n_ubatch`
    on_gpu: bool = False
    can_truncate: bool = True  # False for recurrent state, which exists only as of its last token
    n_rs_seq: int = 0  # how far such state can step back all the same, within its last batch
    window: int = 0  # of sliding-window attention
    copies_window: bool = False  # a copy of a sequence gets its latest window, and no older cells
    checkpoint_ram: int = 0  # bytes. It is 0 if the cache forgets nothing.
    cell_bytes: int = 0
    reads_others: bool = False  # a token's attention pays for all cells, up to the last one in use
    gathers_on_gpu: bool = False  # it pays for those of its batch, or only its own if all parts are equal
    n_ctx_limit: int = 0  # if the cache can grow, how far
    n_streams: int = 1  # the separate caches into which the cells are divided
    most_streams: int = 1  # above 1, the scheduler chooses `n_streams`, which then limits `n_seq_max`
    least_length: int = 0  # of a stream
    may_draft: bool = True


class Entry(NamedTuple):
    """One request's part of a batch.

    It has no tokens if the cache holds them all, and its logits are known. With `encoded`, its tokens are one
    span, and it has the batch to itself.
    """

    request: LoopRequest
    seq: int
    start: int
    tokens: list[int]
    n_logits: int  # how many of the last tokens need logits
    is_last: bool  # whether the request has no tokens after these
    mrope_offset: int = 0
    encoded: Encoded | None = None

    @property
    def position(self) -> int:
        """The position of its first token, as the engine counts."""
        return self.start - self.mrope_offset


@dataclass(slots=True)
class BatchStep:
    """Evaluate these entries together.

    With `max_steps` above 1, the runner may go on in a burst, feeding back the tokens that it samples and
    trying drafts. Each sequence then has room for `max_steps - 1` tokens after its entry's.
    """

    entries: list[Entry]
    max_steps: int = 1
    abortable: bool = False  # it may be cut short, if all of its requests are cancelled
    paced: Sequence[LoopRequest] = ()  # those that must then wait for their readers


@dataclass(slots=True)
class EditStep:
    """Make these edits to the cache, in order."""

    edits: list[Edit]


@dataclass(slots=True)
class LookUpStep:
    """Start to look on disk for a conversation that has `least` or more of these tokens."""

    request: LoopRequest
    tokens: list[int]
    least: int


@dataclass(slots=True)
class EncodeStep:
    """Start the projector on these spans. It works beside the later steps."""

    request: LoopRequest
    spans: list[Span]


@dataclass(slots=True)
class GrowStep:
    """Move to a cache of at least this many cells. `is_for_one` request, if that cannot go on without."""

    n_cells: int
    is_for_one: bool = False


@dataclass(slots=True)
class LayoutStep:
    """Move to a cache of these streams, and at least this many cells in all.

    `order` lists the sequences to bring, by their new ids. With None, they close up within a shared cache.
    """

    n_streams: int
    n_cells: int
    order: list[int] | None
    evicted: list[Slot]  # idle slots, which the scheduler empties first

    @property
    def is_shared(self) -> bool:
        return self.n_streams == 1


@dataclass(slots=True)
class WakeStep:
    """Bring the sequences back from sleep."""


@dataclass(slots=True)
class GiveUpStep:
    """End a request that is too long for a cache that cannot grow."""

    request: LoopRequest


@dataclass(slots=True)
class CommandStep:
    """Carry out a command. Its turn has come, and the store has the conversations."""

    command: Command


@dataclass(slots=True)
class WaitStep:
    """Wait, since all the work depends on the projector or the disk."""


Step = (
    BatchStep
    | EditStep
    | LookUpStep
    | EncodeStep
    | GrowStep
    | LayoutStep
    | WakeStep
    | GiveUpStep
    | CommandStep
    | WaitStep
)


class EditResult(NamedTuple):
    """What came of an `EditStep`."""

    emptied: Collection[int] = ()  # sequences for which an edit failed
    window_starts: Sequence[float] = ()  # by sequence, the oldest position that a sliding window still has


class Sample(NamedTuple):
    """A sampled token, with those that a constraint forces after it. One that ends a reply is `stop_token`.

    If the request has a guide, that has already parsed the tokens into `fragment`.
    """

    tokens: list[int]
    logprob: Logprob | None = None
    ends_reply: bool = False
    fragment: Fragment | None = None
    stop_token: int | None = None


@dataclass(slots=True)
class Result:
    """What came of one entry. An `error` comes after any samples."""

    cached: Sequence[int] = ()  # the tokens that joined the cache: the entry's, and any fed back
    samples: list[Sample] = field(default_factory=list)
    logits: Logits | None = None
    state: bytearray | None = None
    scores: Sequence[Logprob] = ()
    n_drafted: int = 0
    n_accepted: int = 0  # the other drafted tokens are still in the cache, after `cached`
    error: BaseException | None = None
    goes_on: bool = False  # the reply has not ended, so its text can wait for the next step


class Mishap(Enum):
    """Why a batch's tokens must be taken out of the cache again."""

    HOOK_FAILED = auto()  # all were evaluated
    NAN = auto()  # all were evaluated, but some are not numbers
    INTERRUPTED = auto()  # the engine stopped part of the way through


@dataclass(slots=True)
class BatchResult:
    """What came of a `BatchStep`. An entry without a result was not run, and will be scheduled again."""

    results: dict[LoopRequest, Result] = field(default_factory=dict)
    mishap: Mishap | None = None
    window_starts: Sequence[float] = ()
