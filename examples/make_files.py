"""Convert safetensors to GGUF, then quantize the result."""

import tempfile
from pathlib import Path

import llamapy

with tempfile.TemporaryDirectory() as folder:
    full = llamapy.convert("sentence-transformers/all-MiniLM-L6-v2", Path(folder, "f16.gguf"), progress=True)
    small = llamapy.quantize(full, Path(folder, "q8_0.gguf"), "q8_0", progress=True)
    for path in (full, small):
        print(f"{path.name:10} {path.stat().st_size / 2**20:.0f} MiB")
