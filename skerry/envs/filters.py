"""Group filters: each looks at a scored group and says what becomes of it."""

from collections.abc import Callable
from typing import Literal, get_args

from skerry.episodes import Group
from skerry.errors import UserError
from skerry.user_code import describe_with_line, import_object, source_file

Verdict = Literal["keep", "skip", "replace", "retry"]


def zero_advantage(group: Group) -> Verdict:
    return "keep" if any(sample.has_signal for sample in group.samples) else "skip"


_BUILT_IN: dict[str, Callable[[Group], Verdict]] = {"zero_advantage": zero_advantage}


class Filter:
    def __init__(self, reference: str) -> None:
        if ":" not in reference and reference not in _BUILT_IN:
            raise UserError(
                f"{reference!r} is not a built-in filter ({', '.join(_BUILT_IN)}); "
                "name your own as 'file.py:function'"
            )
        self.name = reference.rpartition(":")[2]
        self._function = _BUILT_IN.get(reference) or import_object(reference)
        self._file = source_file(reference)

    def __call__(self, group: Group) -> Verdict:
        try:
            verdict = self._function(group)
        except Exception as error:
            raise UserError(f"filter {self.name!r} raised {describe_with_line(error, self._file)}") from error
        if verdict not in get_args(Verdict):
            raise UserError(f"filter {self.name!r} returned {verdict!r}, not one of {get_args(Verdict)}")
        return verdict
