"""What the engine decides, and says only in its log.

Upstream does not promise its wording, and a line that no longer matches would look like a decision not made.
So before a fact is read, the format of its line must be found in the library itself.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .._util.errors import LoadError
from .._util.library import Line
from . import process


@dataclass(frozen=True)
class Fact:
    """Something that the engine tells only in its log.

    `line` matches the log. Each of `formats` matches a string in libllama.
    """

    meaning: str
    line: str
    formats: tuple[bytes, ...]

    def check(self) -> None:
        """Raise `LoadError` if this engine no longer logs the fact."""
        if self in _reworded():
            raise LoadError(
                f"this llama.cpp has reworded the log line that tells {self.meaning}. "
                "Install llamapy with its pinned engine, or see docs/contributing.md."
            )

    def read(self, lines: Iterable[Line]) -> list[re.Match[str]]:
        """Find the fact in these lines. Raises `LoadError`."""
        self.check()
        return [match for line in lines if (match := re.search(self.line, line.text))]


LAYER_DEVICE = Fact(
    "each layer's device",
    r"layer +\d+ assigned to device (.+?)(, is_swa.*)?$",
    (rb"layer %3d assigned to device %s(, is_swa|\n)",),
)
WEIGHTS_BUFFER = Fact(
    "the weights' bytes on each device",
    r": +(.+) model buffer size = +([\d.]+) MiB",
    (rb": %12s model buffer size = %8\.2f MiB",),
)
CAUSAL = Fact("whether attention is causal", r"causal attn += (\d)", (rb"causal attn += %d",))
COMPUTE_BUFFER = Fact(
    "the size of the compute buffers",
    r"(\S+) compute buffer size = +([\d.]+) MiB",
    (rb"%10s compute buffer size = %8\.2f MiB",),
)
OVERRIDE_USED = Fact(
    "which of kv_overrides were used",
    r"Using metadata override \(.*?\) '(.*?)' =",
    (rb"Using metadata override \(%5s\) '%s' =",),
)
MLOCK_FAILED = Fact(
    "whether mlock failed",
    r"failed to (mlock|VirtualLock).*|mlock not supported",
    (rb"failed to (mlock|VirtualLock)|mlock not supported",),
)
FLASH_ATTENTION_OFF = Fact(
    "whether flash attention is on",
    r"Flash Attention (was auto|not supported), set to disabled|flash_attn.* forcing off",
    (
        rb"Flash Attention",
        rb"(Flash Attention was auto|%s not supported), set to disabled",
        rb"flash_attn is not compatible with \w+ - forcing off",
    ),
)
# Older engines never do, and if this line is reworded, only speed is lost.
GATHERS_CELLS = Fact(
    "whether attention reads only each sequence's own cells", r"Flash Attention over K/V rows enabled", ()
)
QUANTIZER_PROGRESS = Fact(
    "the quantizer's progress", r"^\[ *\d+/ *\d+\]", (rb"\[%4d/%4d\] ",)
)  # for model.cpp

FACTS = [value for value in list(globals().values()) if isinstance(value, Fact) and value.formats]


@functools.cache
def _reworded() -> set[Fact]:
    library = process.start().path.read_bytes()
    return {fact for fact in FACTS if not all(re.search(each, library) for each in fact.formats)}
