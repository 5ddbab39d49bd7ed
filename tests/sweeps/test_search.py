from statistics import median

import pytest

from skerry.config.load import load_config
from skerry.config.sweep import SweepConfig
from skerry.errors import UserError
from skerry.store.sweep_store import Trial
from skerry.sweeps.search import suggest, trial_count


def search(objective=lambda values: 0.0, **settings):
    settings, trials = SweepConfig(**settings), []
    for number in range(trial_count(settings)):
        values = suggest(settings, 0, number, trials)
        trials.append(Trial(number=number, values=values, scores={0: objective(values)}))
    return [trial.values for trial in trials]


def test_a_grid_has_each_combination_once_however_its_keys_are_spelt():
    expected = [{"optimizer.lr": lr, "loss": {"type": loss}} for lr in (1, 2, 3) for loss in ("ipo", "clip")]
    losses = [{"type": "ipo"}, {"type": "clip"}]
    assert search(parameters={"optimizer.lr": [1, 2, 3], "loss": losses}) == expected
    assert search(parameters={"optimizer": {"lr": [1, 2, 3]}, "loss": losses}) == expected


def test_a_random_search_is_repeatable_and_keeps_to_its_ranges():
    space = {
        "lr": {"low": 1e-7, "high": 1e-3, "log": True},
        "size": {"low": 2, "high": 4},
        "loss": [{"a": 1}, None],
    }
    points = search(search="random", trials=40, parameters=space)
    assert points == search(search="random", trials=40, parameters=space)
    rates = [point["lr"] for point in points]
    assert len(set(rates)) == 40 and 1e-7 <= min(rates) < median(rates) < 1e-4 < max(rates) <= 1e-3
    assert {point["size"] for point in points} == {2, 3, 4}
    assert {str(point["loss"]) for point in points} == {"{'a': 1}", "None"}


@pytest.mark.parametrize(("direction", "sign"), [("maximize", -1), ("minimize", 1)])
def test_optuna_closes_in_on_the_best(direction, sign):
    def distances(kind):
        settings = {"trials": 40, "parameters": {"x": {"low": 0.0, "high": 1.0}}, "direction": direction}
        return [
            abs(p["x"] - 0.7) for p in search(lambda p: sign * abs(p["x"] - 0.7), search=kind, **settings)
        ]

    assert median(distances("optuna")[20:]) < median(distances("random")[20:]) / 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("{parameters = {seed = [1, 2]}}", "list them in sweep.seeds"),
        ("{parameters = {steps = {low = 1, high = 3}}}", "a grid needs a list of values for steps"),
        ("{search = 'random', parameters = {steps = [1]}}", "`trials` is needed"),
        ("{parameters = {steps = []}}", "at least 1 item"),
        ("{parameters = {steps = 3}}", "sweep.parameters.steps: Input should be a valid list"),
        ("{search = 'random', trials = 2, parameters = {steps = {low = 3, high = 1}}}", "low < high"),
    ],
)
def test_a_search_that_makes_no_sense_is_named(project, table, message):
    with pytest.raises(UserError, match=message):
        load_config("config.toml", [f"sweep={table}"])
