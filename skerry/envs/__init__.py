"""Environments: from a task to a scored group."""

from skerry.envs.interface import Step

__all__ = ["Step"]
