"""Prefect flows, and running them with nothing configured."""
