"""What every way of asking has in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .inputs import Subject

Scores = NDArray[np.float64]


class Probe(NamedTuple):
    """A prompt, and the endings whose log-probabilities are wanted.

    An input's probes have their first `n_shared` tokens in common.
    """

    tokens: list[int]
    endings: list[list[int]]
    n_shared: int


class Odds(NamedTuple):
    """For each option of a question, its probability, and the model's own log-probability if it has one."""

    probabilities: Scores
    logprobs: Scores | None


class Readout(Protocol):
    """Asks some questions about any number of inputs."""

    @property
    def baselines(self) -> Sequence[Probe]:
        """The probes that serve for every input."""

    def probes(self, subject: Subject) -> Iterator[Probe]:
        """Raises `ContextFullError`, `TemplateError` and `ValueError`."""

    def odds(self, scores: Sequence[Scores], baselines: Sequence[Scores]) -> Iterator[Odds]:
        """Answer each question, from the scores of an input's probes and of the baselines."""


def softmax(scores: Scores) -> Scores:
    weights: Scores = np.exp(scores - scores.max())
    return weights / float(weights.sum())
