"""The keys and signatures of the protocol, for the client and the reference service alike."""

import hashlib
import hmac
import json
import os
from pathlib import Path
from typing import Any

from skerry.errors import UserError

OUTCOME_SCHEMA = "secrlenv/outcome/1"
GRADED = ("completed", "max_turns", "max_tokens", "timeout")
_MIN_KEY_BYTES = 32


class Key:
    """It has no repr but its class's, so no log or traceback can show it."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def sign(self, value: Any) -> str:
        text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
        return hmac.new(self._secret, text.encode(), hashlib.sha256).hexdigest()

    def has_signed(self, value: Any, signature: Any) -> bool:
        try:
            return hmac.compare_digest(self.sign(value), signature)
        except (TypeError, ValueError, RecursionError):
            return False

    @property
    def token(self) -> str:
        """Shows the service that a caller has the key, without sending it. No outcome is a bare string."""
        return self.sign("secrlenv/client/1")


def read_key(variable: str, file: str | None) -> Key:
    try:
        secret = (Path(file).read_bytes() if file else os.fsencode(os.environ.get(variable, ""))).strip()
    except OSError as error:
        raise UserError(f"secrlenv's key_file {file} cannot be read ({error.strerror})") from None
    if len(secret) < _MIN_KEY_BYTES:
        raise UserError(
            f"secrlenv needs a key of at least {_MIN_KEY_BYTES} bytes in {file or variable}, which holds "
            f"{len(secret)}; `openssl rand -hex 32` makes one"
        )
    return Key(secret)
