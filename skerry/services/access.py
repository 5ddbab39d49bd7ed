"""Where a service listens, and who may call it."""

import hmac
import os
import secrets
import socket

from filelock import FileLock

from skerry.errors import UserError, describe
from skerry.home import home_folder

_SHORTEST_SECRET = 16


def authorization(audience: str) -> str:
    """The header that carries a run's token. Both sides work it out, so it is stored nowhere."""
    return "Bearer " + hmac.new(_secret().encode(), f"skerry/{audience}".encode(), "sha256").hexdigest()


def listen() -> socket.socket:
    """On a free port of the address that the worker's environment names, and else of loopback."""
    address = os.environ.get("SKERRY_ADDRESS", "").strip() or "127.0.0.1"
    try:
        address = socket.gethostbyname(socket.gethostname()) if address == "auto" else address
        if address in ("0.0.0.0", "::"):
            raise UserError(f"SKERRY_ADDRESS is what the driver calls, so it cannot be {address}")
        return socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
    except OSError as error:
        raise UserError(f"SKERRY_ADDRESS = {address} cannot be listened on ({describe(error)})") from error


def _secret() -> str:
    if secret := os.environ.get("SKERRY_SECRET", "").strip():
        if len(secret) < _SHORTEST_SECRET:
            raise UserError(f"SKERRY_SECRET must have at least {_SHORTEST_SECRET} characters")
        return secret
    file = home_folder() / "secret"
    with FileLock(file.with_suffix(".lock")):
        file.touch(mode=0o600)
        if not file.read_text():
            file.write_text(secrets.token_hex(32))
        return file.read_text()
