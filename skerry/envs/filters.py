"""Group filters: each looks at a scored group and says what becomes of it."""

import inspect
from collections.abc import Callable
from math import inf
from statistics import fmean
from typing import Literal, get_args

from skerry.config.learning import FunctionConfig
from skerry.envs.secrlenv.evidence import secrlenv_group_check
from skerry.episodes import Group
from skerry.errors import UserError
from skerry.user_code import blaming, import_object

Verdict = Literal["keep", "skip", "replace", "retry"]


def zero_advantage(group: Group) -> Verdict:
    return "keep" if any(sample.has_signal for sample in group.samples) else "skip"


def reward_range(group: Group, low: float = -inf, high: float = inf) -> Verdict:
    rewards = [reward for _, reward in group.scored]
    return "keep" if rewards and low <= fmean(rewards) <= high else "skip"


def truncated(group: Group, max_share: float = 0.0) -> Verdict:
    return "keep" if fmean(episode.truncated for episode in group.episodes) <= max_share else "skip"


BUILT_IN_FILTERS: dict[str, Callable[..., Verdict]] = {
    f.__name__: f for f in (zero_advantage, reward_range, truncated, secrlenv_group_check)
}


class Filter:
    def __init__(self, config: FunctionConfig) -> None:
        self.name, self._config = config.name, config
        if ":" in config.function:
            self._function = import_object(config.function)
        elif config.function in BUILT_IN_FILTERS:
            self._function = BUILT_IN_FILTERS[config.function]
            if not all(isinstance(value, int | float) for value in config.args.values()):
                raise UserError(f"the args of filter {self.name!r} must be numbers")
        else:
            raise UserError(
                f"{config.function!r} is not a built-in filter ({', '.join(BUILT_IN_FILTERS)}); "
                "name your own as 'file.py:function'"
            )
        try:
            inspect.signature(self._function).bind(None, **config.args)
        except TypeError as error:
            raise UserError(
                f"filter {self.name!r} cannot be called with a group and its args: {error}"
            ) from None

    def __call__(self, group: Group) -> Verdict:
        with blaming("filter", self._config.function):
            verdict = self._function(group, **self._config.args)
        if verdict not in get_args(Verdict):
            raise UserError(f"filter {self.name!r} returned {verdict!r}, not one of {get_args(Verdict)}")
        return verdict
