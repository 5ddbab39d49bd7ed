import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from skerry.records import StepRecord
from skerry.storage.locks import Busy, Lease, Superseded, in_turn, lock_on
from skerry.store.run_store import RunStore


def test_of_holders_that_start_together_one_gets_the_folder(root):
    def hold(_):
        try:
            with lock_on(root).held():
                time.sleep(2)
                return True
        except Busy:
            return False

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(hold, range(4))) == [False, False, False, True]


def test_those_who_wait_their_turn_never_overlap(root):
    events = []

    def take(_):
        with in_turn(root):
            events.append("in")
            time.sleep(0.2)
            events.append("out")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(take, range(3)))
    assert events == ["in", "out"] * 3


def test_a_writer_that_fell_silent_is_replaced_and_then_writes_nothing(bucket, monkeypatch):
    frozen, second = RunStore(bucket / "run"), RunStore(bucket / "run")
    record = StepRecord(
        step=1, reward=0, seconds=1, completion_tokens=1, mismatch_kl=0, policy_version=1, metrics={}
    )
    with frozen.writing():
        with monkeypatch.context() as patch:
            patch.setattr(frozen._lock, "_renew", lambda _: None)
            with second.writing():
                second.history.write_step(record)
        for write in (lambda: frozen.history.compact(0), lambda: frozen.checkpoints.save(1, 1, dict)):
            with pytest.raises(Superseded):
                write()
    assert second.history.steps() == [record]


def test_a_holder_whose_clock_is_behind_is_not_taken_for_dead(bucket, monkeypatch):
    with Lease(bucket).held():

        def renew_late(self, number):
            self._file(number).write_bytes(b'{"holder": "other", "time": %f}' % (time.time() - 100))

        monkeypatch.setattr(Lease, "_renew", renew_late)
        time.sleep(0.7)
        with pytest.raises(Busy), Lease(bucket).held():
            pass
