"""Typed questions about an input: the prompts that ask them, and the probabilities that their scores give."""
