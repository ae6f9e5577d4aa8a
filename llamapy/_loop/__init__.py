"""The loop behind every call that computes.

The scheduler turns requests and commands into a step, the runner executes it, and outputs turn its results
into what the caller reads.
"""
