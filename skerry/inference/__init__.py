"""Turning requests into completions."""
