"""The trainer: the only code that changes weights. It knows per-token streams and no algorithm."""
