"""Writes generators in the formats of other runtimes."""
