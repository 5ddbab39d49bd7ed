"""Environments: from a task to a scored group."""
