"""Turns requests and commands into steps. Nothing here calls the engine."""
