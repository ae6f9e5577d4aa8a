"""Messages and tools to tokens: the chat template, its sandbox and its markers."""
