"""The parts of `Llama`."""
