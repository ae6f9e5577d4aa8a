"""Keeps the conversations that a cache has no room for, in RAM and on disk."""
