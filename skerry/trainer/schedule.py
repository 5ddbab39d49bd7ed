"""The learning rate of each step."""

from math import cos, pi

from skerry.config.schema import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Steps count from 1. The warm-up ends at the full rate, and a decay reaches 0 after the last step."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    return (
        config.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + cos(pi * done)) / 2}[config.schedule]
    )
