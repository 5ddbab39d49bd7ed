import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import config_values, seeded

from skerry.config.contracts import Contracts
from skerry.config.load import load_config
from skerry.model.source import find_model
from skerry.sync.contracts import algorithm_spec, contracts_of

TRAINED = {"actor": {f"layer{n}": torch.empty(2, n + 1) for n in range(4)}}

# What islands must agree on. Each key's first value is its default.
AGREED = {
    "group_size": [8, 4],
    "max_policy_age": [0, 1],
    "refill": [False, True],
    "retry_slots": [1, 0],
    "sampling.temperature": [1, 0.7],
    "sampling.top_k": [0, 5],
    "loss.type": ["ipo", "clip", "cispo"],
    "loss.kl_beta": [0, 0.1, 1],
    "optimizer.lr": [1e-6, 1e-5],
    "optimizer.betas": [[0.9, 0.999], [0.9, 0.95]],
    "optimizer.schedule": ["constant", "cosine"],
    "trainer.dtype": ["auto", "bfloat16"],
    "envs.0.algorithm.type": ["grpo", "rloo", "max_rl"],
    "envs.0.filters": [["zero_advantage"], [], ["truncated", "zero_advantage"]],
    "islands.mode": ["strict", "decoupled"],
    "islands.sync_every": [4, 2],
    "islands.wire": ["float32", "compressed"],
    "islands.outer.momentum": [0, 0.9],
}
OWN = {
    "name": ["other"],
    "seed": [1, 2],
    "groups_per_step": [1],
    "store": ["elsewhere"],
    "trainer.micro_batch_tokens": [99],
    "checkpoint.keep": [5],
    "islands.members": [["west", "east"]],
    "islands.wait_minutes": [3],
    "envs.0.name": ["mine"],
    "envs.0.data": ["mine.jsonl"],
    "envs.0.rewards": [["exact_match"]],
    "envs.0.system_prompt": ["Be brief."],
}


def some_of(table):
    return st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in table.items()})


@pytest.fixture(scope="module")
def contracts(model):
    source, values = find_model(str(model)), config_values(islands={"members": ["east", "west"]})
    return lambda overrides: contracts_of(load_config(values, overrides), source, TRAINED)


@seeded(80)
@given(agreed=some_of(AGREED), own=some_of(OWN))
def test_an_islands_own_settings_and_spelt_out_defaults_change_no_hash(contracts, agreed, own):
    defaults = {key: values[0] for key, values in AGREED.items()}
    ours, theirs = contracts(agreed), contracts(defaults | agreed | own)
    assert (ours.sha256, ours.differences(theirs)) == (theirs.sha256, [])


@seeded(120)
@given(agreed=some_of(AGREED), key=st.sampled_from(sorted(AGREED)))
def test_any_one_agreed_setting_changes_the_hash_and_is_named(contracts, agreed, key):
    ours, theirs = (contracts(agreed | {key: value}) for value in AGREED[key][:2])
    assert ours.sha256 != theirs.sha256
    assert any(key.rpartition(".")[2] in line.partition(":")[0] for line in ours.differences(theirs))


@seeded(60)
@given(agreed=some_of(AGREED))
def test_stored_contracts_come_back_equal_with_the_same_hash(contracts, agreed):
    ours = contracts(agreed)
    stored = Contracts.model_validate_json(ours.model_dump_json())
    assert (stored, stored.sha256) == (ours, ours.sha256)


@seeded(40)
@given(kinds=st.lists(st.sampled_from(["grpo", "rloo", "max_rl"]), min_size=1, max_size=4))
def test_the_order_and_repeats_of_envs_change_no_spec(kinds):
    def spec(kinds):
        return algorithm_spec(load_config(config_values([{"algorithm": {"type": kind}} for kind in kinds])))

    assert spec(kinds).sha256 == spec(sorted(set(kinds))).sha256
    assert len(spec(kinds).envs) == len(set(kinds))
