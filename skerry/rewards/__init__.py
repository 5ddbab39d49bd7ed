"""The built-in rewards: plain functions with TRL's signature."""

from skerry.rewards.maths import math_answer
from skerry.rewards.text import exact_match, format_regex, similarity

__all__ = ["exact_match", "format_regex", "math_answer", "similarity"]
