"""Tokens to a reply: stop strings, reasoning, tool calls and constraints. It needs no engine."""
