"""Environments written for the verifiers library."""
