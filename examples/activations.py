"""Watch the last token's hidden state grow from layer to layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import llamapy


def show(name: str, values: NDArray[Any]) -> None:
    print(f"{name:9} {values.shape}  norm {np.linalg.norm(values[-1]):7.1f}")


model = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0")
model.context(hooks={"l_out-*": show}).sequence().feed("The capital of France is")
