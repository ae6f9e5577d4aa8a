"""Text handling in plain Python, with no engine: templates, stop strings, tool calls and grammars."""
