"""Seeded prose and code, cut to a number of the model's tokens."""

from __future__ import annotations

import random
from collections.abc import Callable

import llamapy

_WHO = ["The harbour office", "A visiting surveyor", "The night shift", "Our supplier", "The town council"]
_DID = ["inspected", "repaired", "asked about", "postponed work on", "paid for", "measured", "reopened"]
_WHAT = [
    "the north pier",
    "two cargo cranes",
    "the ferry's timetable",
    "a flooded store room",
    "the old sluice",
]
_WHY = [
    "after {n} complaints from the crews",
    "because the estimate had risen by {n} percent",
    "although {n} crates were still on the quay",
    "within {n} days of the storm",
    "and filed a report of {n} pages",
]
_NOUNS = ["order", "invoice", "parcel", "ticket", "sensor", "route", "account", "shift", "berth", "meter"]
_FIELDS = ["amount", "weight", "delay", "price", "count", "rating", "depth", "margin"]
_FUNCTIONS = [
    '''def total_{field}({noun}s):
    """Add up the {field} of each {noun} that has one."""
    total = 0
    for {noun} in {noun}s:
        if {noun}.{field} is not None:
            total += {noun}.{field}
    return total
''',
    """def large_{noun}s({noun}s, least={n}):
    found = [{noun} for {noun} in {noun}s if {noun}.{field} >= least]
    found.sort(key=lambda {noun}: {noun}.{field}, reverse=True)
    return found
""",
    """def check_{noun}({noun}):
    if not 0 <= {noun}.{field} <= {n}:
        raise ValueError(f"the {field} of {{{noun}.name}} is out of range")
    return {noun}
""",
]


class Texts:
    def __init__(self, vocabulary: llamapy.Model, seed: int) -> None:
        self._vocabulary, self._random = vocabulary, random.Random(seed)

    def prose(self, n_tokens: int) -> str:
        return self._cut(self._sentence, " ", n_tokens)

    def code(self, n_tokens: int) -> str:
        return self._cut(self.function, "\n\n", n_tokens)

    def question(self) -> str:
        choose = self._random.choice
        return (
            f"Explain at length what happened to {choose(_WHAT)}, and what {choose(_WHO).lower()} should do."
        )

    def function(self) -> str:
        choose = self._random.choice
        return choose(_FUNCTIONS).format(noun=choose(_NOUNS), field=choose(_FIELDS), n=self._number())

    def _sentence(self) -> str:
        who, did, what, why = map(self._random.choice, (_WHO, _DID, _WHAT, _WHY))
        return f"In week {self._number()}: {who} {did} {what} {why.format(n=self._number())}."

    def _number(self) -> int:
        return self._random.randrange(2, 53)

    def _cut(self, part: Callable[[], str], separator: str, n_tokens: int) -> str:
        tokens = self._vocabulary.tokenize(separator.join(part() for _ in range(n_tokens // 10 + 1)))
        return self._vocabulary.detokenize(tokens[:n_tokens])
