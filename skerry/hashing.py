"""Hashes of values, and the seeds derived from them."""

import hashlib
import json


def digest(domain: str, value: object) -> str:
    """SHA-256 of a value's canonical JSON. The domain keeps hashes of different things apart."""
    text = json.dumps([f"skerry/{domain}", value], sort_keys=True, separators=(",", ":"), default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def derive_seed(*coordinates: int | str) -> int:
    """A 63-bit seed. Neighbouring coordinates give unrelated seeds, and no generator has state to save."""
    return int(digest("seed", coordinates)[:16], 16) >> 1
