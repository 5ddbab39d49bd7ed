"""Column names, which match whatever their case and spacing."""

from collections.abc import Iterable
from functools import lru_cache

from skerry.errors import UserError


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").casefold().split())


def require_distinct(names: Iterable[str], where: str) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if column_key(name) in seen:
            raise UserError(f"{where}: {seen[column_key(name)]!r} and {name!r} name the same column")
        seen[column_key(name)] = name
