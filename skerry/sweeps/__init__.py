"""Searches over settings: which trials to run, and what they scored."""
