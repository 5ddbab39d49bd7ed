"""The built-in rewards: plain functions with TRL's signature."""

from skerry.rewards.gym import reasoning_gym
from skerry.rewards.maths import math_answer
from skerry.rewards.remote import remote_grader
from skerry.rewards.text import exact_match, format_regex, similarity

__all__ = ["exact_match", "format_regex", "math_answer", "reasoning_gym", "remote_grader", "similarity"]
