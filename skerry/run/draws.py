"""Which env and which task come next."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import BaseModel

from skerry.config.schema import Config
from skerry.episodes import Draw, Group
from skerry.hashing import derive_seed

_USEFUL_REWARDS = (0.25, 0.75)
_DISCOUNT = 0.2


class Cursor(BaseModel):
    drawn: int = 0  # the next draw's number
    credit: float = 0.0  # how far the env is behind its share of the groups
    discounted: set[int] = set()  # the difficulty pool's tasks that were last too hard or too easy


class Drawer:
    def __init__(self, config: Config, sizes: Mapping[str, int], cursors: Mapping[str, Cursor]) -> None:
        self._seed, self._sizes = config.seed, sizes
        self._envs = {env.name: env for env in config.envs}
        self._cursors = {name: cursors.get(name, Cursor()).model_copy(deep=True) for name in self._envs}
        self._orders: dict[str, tuple[int, list[int]]] = {}

    def snapshot(self) -> dict[str, Cursor]:
        return {
            name: c.model_copy(update={"discounted": set(c.discounted)}) for name, c in self._cursors.items()
        }

    def draw(self, env: str | None = None) -> Draw:
        """From that env, or from the one whose turn it is."""
        env = env or self._next_env()
        number = self._cursors[env].drawn
        self._cursors[env].drawn += 1
        pick = self._from_pool if self._envs[env].difficulty_pool else self._from_epoch
        return Draw(env, number, pick(env, number))

    def observe(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if self._envs[group.draw.env].difficulty_pool and group.scored:
                discounted, (low, high) = self._cursors[group.draw.env].discounted, _USEFUL_REWARDS
                is_useful = low < fmean(reward for _, reward in group.scored) <= high
                (discounted.discard if is_useful else discounted.add)(group.draw.task)

    def _next_env(self) -> str:
        """Smooth weighted round-robin: every stretch of draws follows the ratios closely."""
        total = sum(env.ratio for env in self._envs.values())
        for name, env in self._envs.items():
            self._cursors[name].credit += env.ratio / total
        name = max(self._cursors, key=lambda name: self._cursors[name].credit)
        self._cursors[name].credit -= 1
        return name

    def _from_epoch(self, env: str, number: int) -> int:
        """Each epoch holds every task once, in an order that only the seed and the epoch decide."""
        epoch, index = divmod(number, self._sizes[env])
        if not self._envs[env].shuffle:
            return index
        if env not in self._orders or self._orders[env][0] != epoch:
            self._orders[env] = epoch, list(range(self._sizes[env]))
            random.Random(derive_seed(self._seed, env, "epoch", epoch)).shuffle(self._orders[env][1])
        return self._orders[env][1][index]

    def _from_pool(self, env: str, number: int) -> int:
        generator = random.Random(derive_seed(self._seed, env, "pool", number))
        while True:
            task = generator.randrange(self._sizes[env])
            if task not in self._cursors[env].discounted or generator.random() < _DISCOUNT:
                return task
