"""Settings of a search over other settings."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from skerry.config.section import Section

_SET_BY_THE_SWEEP = ("name", "store", "cache", "seed", "sweep")


class Range(Section):
    """Whole numbers if both ends are written as such."""

    low: int | float
    """The lowest value."""
    high: int | float
    """The highest value."""
    log: bool = False
    """Draw evenly on a logarithmic scale."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("a range needs low < high, and with log = true also low > 0")
        return self


Values = Annotated[
    Annotated[list[JsonValue], Field(min_length=1), Tag("list")] | Annotated[Range, Tag("range")],
    Discriminator(lambda value: "range" if isinstance(value, dict | Range) else "list"),
]


class SweepConfig(Section):
    parameters: Annotated[dict[str, Values], Field(min_length=1)]
    """Keys as for `--set`, each with a list of values or a range."""
    search: Literal["grid", "random", "optuna"] = "grid"
    """`optuna` is its TPE sampler, after five random trials. A grid takes lists only."""
    trials: PositiveInt | None = None
    """Required, except for a grid, which has one for each combination."""
    seeds: Annotated[list[int], Field(min_length=1)] | None = None
    """Each trial has a run for each, and its objective is their mean. By default the config's."""
    max_concurrent: PositiveInt = 1
    """Runs at a time."""
    objective: str = "eval_reward"
    """The final held-out reward, averaged over envs. Or a metric of the last step, such as `reward` or
    `eval/words/pass@4`."""
    direction: Literal["maximize", "minimize"] = "maximize"
    """Which end of the objective is best."""
    keep: NonNegativeInt = 1
    """This many of the best trials keep their checkpoints and model. The others keep only their records."""

    @field_validator("parameters", mode="before")
    @classmethod
    def _join_keys(cls, value: Any) -> Any:
        """TOML makes tables of a dotted key that is not quoted."""
        return dict(_dotted(value)) if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        for key, values in self.parameters.items():
            if key.partition(".")[0] in _SET_BY_THE_SWEEP:
                raise ValueError(f"{key} cannot be searched" + "; list them in sweep.seeds" * (key == "seed"))
            if key.partition(".")[0] in ("island", "islands"):
                raise ValueError(f"a trial is a lone run, so {key} cannot be searched")
            if self.search == "grid" and isinstance(values, Range):
                raise ValueError(f"a grid needs a list of values for {key}, not a range")
        if (self.search == "grid") == (self.trials is not None):
            raise ValueError("`trials` is needed by a random or optuna search, and a grid has none to set")
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is listed twice")
        return self


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        is_table = isinstance(value, dict) and not any(
            isinstance(value.get(end), int | float | str) for end in ("low", "high")
        )
        yield from _dotted(value, f"{prefix}{key}.") if is_table and value else [(prefix + key, value)]
