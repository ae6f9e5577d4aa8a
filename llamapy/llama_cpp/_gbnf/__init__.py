"""Grammars as GBNF text, for programs that read or join them."""
