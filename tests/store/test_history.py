import pytest

from skerry.errors import Damaged
from skerry.records import StepRecord
from skerry.store.run_store import RunStore

RECORD = StepRecord(
    step=1, reward=0.1, seconds=1, completion_tokens=1, mismatch_kl=0, policy_version=1, metrics={"loss": 2}
)


@pytest.fixture
def history(tmp_path):
    history = RunStore(str(tmp_path)).history
    history.write_step(RECORD)
    history.compact(1)
    return history


def test_records_are_read_with_and_without_their_metrics(history):
    assert history.steps() == [RECORD]
    assert history.steps(with_metrics=False) == [RECORD.model_copy(update={"metrics": {}})]


@pytest.mark.parametrize(
    "damage",
    [lambda content: content[:-9], lambda content: content.replace(b"\x9a\x99\x99", b"\x9a\x98\x99")],
    ids=["cut off", "a bit of the reward"],
)
def test_a_damaged_table_is_named(history, tmp_path, damage):
    file = tmp_path / "metrics.parquet"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(Damaged, match=f"{file} is damaged"):
        history.steps()
