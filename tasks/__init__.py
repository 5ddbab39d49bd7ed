"""Prefect tasks, one file a stage. Each is a retry, timeout and cache policy around an engine call."""
