"""`LlamaState`. Users' pickles name this module, so the class stays here."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass
class LlamaState:
    """A saved state.

    It can be pickled. `llama_state` is a saved sequence, and `scores` has the next token's logits.
    """

    input_ids: NDArray[np.intc]
    scores: NDArray[np.float32]
    n_tokens: int
    llama_state: bytes
    llama_state_size: int
    seed: int
