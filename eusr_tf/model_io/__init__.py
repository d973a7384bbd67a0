"""Reads, writes and builds generators."""
