"""Evaluate a story's opening once, fork three endings from it, and keep it for another day."""

import tempfile
from pathlib import Path

import llamapy

model = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0")
story = model.context().sequence().feed("Once upon a time, a llama")

for seed in range(3):
    print(story.fork().generate(max_tokens=16, seed=seed))

with tempfile.TemporaryDirectory() as folder:
    story.save(Path(folder, "story.seq"))
    restored = model.context().load(Path(folder, "story.seq"))
print("Restored:", model.detokenize(restored.tokens))
