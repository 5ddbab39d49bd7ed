"""The values of each trial. They depend only on the seed, the trial's number and the results so far."""

from collections.abc import Sequence
from math import prod
from typing import Any

from skerry.config.sweep import Range, SweepConfig
from skerry.hashing import derive_seed
from skerry.store.sweep_store import Trial


def trial_count(settings: SweepConfig) -> int:
    return settings.trials or prod(len(v) for v in settings.parameters.values() if isinstance(v, list))


def suggest(settings: SweepConfig, seed: int, number: int, earlier: Sequence[Trial]) -> dict[str, Any]:
    if settings.search != "grid":
        return _sampled(settings, derive_seed(seed, "trial", number) % 2**32, earlier)
    values = {}
    for key, choices in reversed(settings.parameters.items()):
        assert isinstance(choices, list)
        number, index = divmod(number, len(choices))
        values[key] = choices[index]
    return {key: values[key] for key in settings.parameters}


def _sampled(settings: SweepConfig, seed: int, earlier: Sequence[Trial]) -> dict[str, Any]:
    """The study is rebuilt from the store each time, so a sweep that resumes has lost nothing of it."""
    import optuna
    from optuna import distributions, samplers

    def distribution(values: list[Any] | Range) -> distributions.BaseDistribution:
        if isinstance(values, list):  # by index, as a value may be a table
            return distributions.CategoricalDistribution(range(len(values)))
        if isinstance(values.low, int) and isinstance(values.high, int):
            return distributions.IntDistribution(values.low, values.high, values.log)
        return distributions.FloatDistribution(values.low, values.high, values.log)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    parameters = settings.parameters
    space = {key: distribution(values) for key, values in parameters.items()}
    # A trial costs GPU hours, so the model takes over after fewer random ones than Optuna's ten.
    learns = settings.search == "optuna"
    sampler = samplers.TPESampler(seed=seed, n_startup_trials=5) if learns else samplers.RandomSampler(seed)
    study = optuna.create_study(sampler=sampler, direction=settings.direction)
    for trial in earlier:
        if trial.objective is not None:
            point = {
                k: v.index(trial.values[k]) if isinstance(v, list) else trial.values[k]
                for k, v in parameters.items()
            }
            study.add_trial(optuna.create_trial(params=point, distributions=space, value=trial.objective))
    point = study.ask(space).params
    return {key: v[point[key]] if isinstance(v, list) else point[key] for key, v in parameters.items()}
