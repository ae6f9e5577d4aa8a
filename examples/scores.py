"""How likely the model finds a text, and what else it might have said."""

import math

import llamapy

model = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0")
context = model.context()

for text in ("The cat sat on the mat.", "Mat the on sat cat the."):
    print(f"perplexity {context.score(text).perplexity:8.1f}  {text}")

reply = context.generate("The capital of France is", max_tokens=1, logprobs=3, temperature=0)
for entry in reply.logprobs or ():
    for token, logprob in entry.top.items():
        print(f"{math.exp(logprob):6.1%} {model.detokenize([token])!r}")
