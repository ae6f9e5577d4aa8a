"""Replies that fit a pydantic class, a regular expression or a grammar."""

from typing import Literal

from pydantic import BaseModel, Field

import llamapy


class City(BaseModel):
    name: str = Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]
    is_capital: bool


context = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0").context()

print(
    repr(
        context.generate([{"role": "user", "content": "Describe Paris."}], schema=City, temperature=0).parsed
    )
)
print(context.generate("The Second World War ended in", regex=r" \d{4}", temperature=0))
print(context.generate("Is ice cold? Answer:", grammar='root ::= " Yes" | " No"', temperature=0))
