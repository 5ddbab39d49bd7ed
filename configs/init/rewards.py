"""A reward gets one group of completions, and the data's columns by name. It returns a score for each."""

from difflib import SequenceMatcher


def closeness(completions: list[str], answer: list[str]) -> list[float]:
    """From 0 to 1. The model learns from differences within a group, so partial credit gets it started."""
    return [
        SequenceMatcher(None, completion.strip(), expected).ratio()
        for completion, expected in zip(completions, answer, strict=True)
    ]
