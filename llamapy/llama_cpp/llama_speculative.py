"""Drafters. Any of them turns on llamapy's own drafts from earlier text, which change no reply."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


class LlamaDraftModel(ABC):
    @abstractmethod
    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        """Guess the next tokens."""


class LlamaPromptLookupDecoding(LlamaDraftModel):
    def __init__(self, max_ngram_size: int = 2, num_pred_tokens: int = 10) -> None:
        self.max_ngram_size, self.num_pred_tokens = max_ngram_size, num_pred_tokens

    @staticmethod
    def find_candidate_pred_tokens(
        input_ids: NDArray[np.intc], max_ngram_size: int, num_pred_tokens: int
    ) -> NDArray[np.intc]:
        """Return what followed the first earlier use of the last tokens, of which as many as can match."""
        for size in range(min(max_ngram_size, len(input_ids) - 1), 0, -1):
            matches = (sliding_window_view(input_ids[:-1], size) == input_ids[-size:]).all(axis=1)
            if matches.any():
                start = int(matches.argmax()) + size
                return input_ids[start : start + num_pred_tokens]
        return np.array([], np.intc)

    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        return self.find_candidate_pred_tokens(input_ids, self.max_ngram_size, self.num_pred_tokens)
