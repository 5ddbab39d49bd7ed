import json
import os
from contextlib import suppress
from functools import reduce
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties import config_values, seeded

from skerry.config.load import load_config
from skerry.config.messages import _known_keys
from skerry.config.remote import relocated
from skerry.config.schema import Config
from skerry.errors import UserError

counts = st.integers(2, 10_000)
rates = st.floats(1e-12, 1e3)
# Never a URL, so that no example reaches for a server.
texts = st.text(st.characters(codec="utf-8", exclude_characters="/\0\b\f\x7f"), max_size=8)
SETTINGS = {
    "name": st.from_regex(r"[a-z0-9][a-zE0-9.+-]{0,6}", fullmatch=True).filter(lambda name: name != "null"),
    "steps": counts,
    "seed": st.integers(),
    "group_size": counts,
    "refill": st.booleans(),
    "sampling.temperature": rates,
    "optimizer.lr": rates,
    "optimizer.schedule": st.sampled_from(["constant", "linear", "cosine"]),
    "lora.rank": counts,
    "loss.type": st.sampled_from(["ipo", "clip", "gspo"]),
    "envs.0.ratio": rates,
    "envs.0.system_prompt": texts,
    "envs.0.algorithm.type": st.sampled_from(["grpo", "rloo", "sao"]),
    "envs.0.rewards.0.weight": st.floats(-10, 10),
    "envs.0.rewards.0.args.x": st.integers() | st.booleans() | texts | st.lists(rates | texts, max_size=2),
}
settings = st.fixed_dictionaries({}, optional=SETTINGS)

ODD = ["", " ", "~x", "~\0", "a" * 300, "a:b", ".py:", "\ud800", "nan", "-1", "null", "custom", "sao", "a.b"]
keys = st.sampled_from(sorted(set(_known_keys(Config))))
names = keys.map(lambda key: key.rpartition(".")[2]) | st.sampled_from(ODD)
scalars = st.sampled_from([*ODD, None, True, 0, 1, 10**30, 10**400, b"a"]) | st.floats() | st.dates() | texts
anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return (
        f"[{', '.join(map(toml, value))}]"
        if isinstance(value, list)
        else json.dumps(value, ensure_ascii=False)
    )


def value_at(config, key):
    return reduce(
        lambda node, part: node[int(part) if part.isdigit() else part], key.split("."), config.model_dump()
    )


def into_lists(key):
    lists = {"envs", "rewards", "filters", "members"}
    *tables, name = key.split(".")
    return ".".join([*(f"{table}.0" if table in lists else table for table in tables), name])


@seeded(60)
@given(chosen=settings)
def test_a_config_that_is_written_out_loads_as_itself(tmp_path, chosen):
    config = load_config(config_values(), chosen)
    values = relocated(config, {})
    (tmp_path / "a.json").write_text(json.dumps(values))
    (tmp_path / "a.toml").write_text("\n".join(f"{k} = {toml(v)}" for k, v in values.items()), "utf-8")
    assert load_config("a.json") == load_config("a.toml") == config
    assert Config.model_validate_json(config.model_dump_json()) == config


@seeded(60)
@given(chosen=settings)
def test_python_set_and_variables_give_each_key_its_value(chosen):
    spelt = {key: toml(value) for key, value in chosen.items()}
    config = load_config(config_values(), chosen)
    assert {key: value_at(config, key) for key in chosen} == chosen
    assert load_config(config_values(), [f"{key}={text}" for key, text in spelt.items()]) == config
    with patch.dict(os.environ, {f"SKERRY_{k.upper().replace('.', '__')}": v for k, v in spelt.items()}):
        assert load_config(config_values()) == config


@seeded(60)
@given(first=settings, second=settings)
def test_the_later_value_wins_and_the_others_stay(first, second):
    spelt = [f"{key}={toml(value)}" for key, value in [*first.items(), *second.items()]]
    assert load_config(config_values(), spelt) == load_config(config_values(), first | second)


def test_null_for_any_key_that_is_not_set_changes_nothing():
    values = config_values()
    required = {"name", "model", "steps", "sampling", "sampling.max_tokens", "envs"}
    required |= {"envs.name", "envs.data", "envs.rewards", "envs.rewards.function"}
    nulls = dict.fromkeys(map(into_lists, set(_known_keys(Config)) - required))
    assert load_config(values, nulls) == load_config(values)


@seeded(700)
@given(chosen=st.dictionaries(keys.map(into_lists), anything, min_size=1, max_size=2))
def test_any_values_give_a_config_or_a_message(chosen):
    with suppress(UserError):
        config = load_config(config_values(), chosen)
        assert Config.model_validate_json(config.model_dump_json()).name == config.name


@seeded(300)
@given(
    key=keys.map(into_lists) | names,
    pieces=st.lists(st.sampled_from([*ODD, *"[]{}=,'\"\\\n#.1", "type", "true", "1979-05-27"]), max_size=6),
)
def test_any_text_as_an_override_or_a_file_gives_a_config_or_a_message(tmp_path, key, pieces):
    line = f"{key}={''.join(pieces)}"
    (tmp_path / "a.toml").write_text(line, "utf-8", "surrogatepass")
    with pytest.raises(UserError, match=r"a\.toml"):  # one line is never a whole config
        load_config("a.toml")
    with suppress(UserError):
        assert load_config(config_values(), [line]).envs
