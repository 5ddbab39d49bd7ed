import threading
from types import SimpleNamespace

import pytest
import torch
from islanders import drawn, flat, until
from s3fs import S3FileSystem

from skerry.config.load import load_config
from skerry.jobs.job import JobState
from skerry.store.rounds import StartingModel, SyncerRecord
from skerry.sync.audit import audit
from skerry.sync.crew import Crew


class Orphan:
    """A flow run whose worker has died is shown as running for ever."""

    is_stopped = False

    def state(self):
        return JobState("running")

    def stop(self, patience_seconds=0):
        self.is_stopped = True


@pytest.fixture
def crewed(sea, project, monkeypatch):
    """Two islands under a crew, whose clock moves when the test says so."""
    run, jobs, clock = sea(), [], [0]
    monkeypatch.setattr("skerry.jobs.supervisor.time", SimpleNamespace(monotonic=lambda: clock[0]))
    config = load_config("config.toml", ["islands.members=['east', 'west']", "placement.max_restarts=1"])
    base = StartingModel(name="", revision=None, commit=None, lora=None, chat_template=None)
    record = SyncerRecord(steps=4, roster=["east", "west"], private=[], base=base, experiment="")

    def start(name, key):
        jobs.append((key.partition("/")[2], job := Orphan()))
        return job

    def after(minutes):
        """Whether each job so far has been stopped."""
        clock[0] += 60 * minutes
        for _ in range(2):  # one look gives a job up, and the next starts another
            crew.poll(run.store.live_members())
        return {key: job.is_stopped for key, job in jobs}

    crew = Crew(run.store, config, record, start)
    crew.launch(record.roster)
    assert after(0) == {"east/0": False, "west/0": False}
    return run, crew, after


def test_an_island_that_is_cut_off_for_ten_minutes_is_left_alone(crewed):
    run, _, after = crewed
    run.members[1].close()
    after(10)
    run.join("west")
    assert after(10) == {"east/0": False, "west/0": False}


def test_an_island_whose_worker_has_died_is_replaced_a_bounded_number_of_times(crewed):
    run, crew, after = crewed
    run.members[1].close()
    assert after(11) == {"east/0": False, "west/0": True, "west/1": False}
    assert run.store.syncer().launches == {"east": 0, "west": 1}
    assert not after(40)["west/1"]  # it may be loading
    assert after(1) == {"east/0": False, "west/0": True, "west/1": True}
    assert list(crew.running) == ["east"] and "has crashed: it has been silent" in crew.why_ended("west")


@pytest.mark.parametrize("outlasts_patience", [False, True])
def test_a_round_survives_an_outage_of_the_store(sea, bucket, monkeypatch, outlasts_patience):
    monkeypatch.setattr("skerry.storage.locks.LEASE_SECONDS", 600)
    run, is_up, refused, real = sea(bucket / "run"), threading.Event(), [], S3FileSystem._call_s3

    async def call(files, method, *arguments, **keywords):
        if not is_up.is_set():
            refused.append(method)
            raise ConnectionResetError
        return await real(files, method, *arguments, **keywords)

    def look(island):
        """As the task that syncs does, which is retried."""
        try:
            return island.session.sync(None, False)
        except ConnectionError as error:
            errors.append(error)

    errors = []
    if outlasts_patience:
        monkeypatch.setattr("skerry.storage.s3.OUTAGE_SECONDS", 0)
    for number, island in enumerate(run.members):
        island.train(drawn(number + 1))
    monkeypatch.setattr(S3FileSystem, "_call_s3", call)
    try:
        until(lambda: list(map(look, run.members)) and len(refused) > 4 and (errors or not outlasts_patience))
    finally:
        is_up.set()
    until(lambda: list(map(look, run.members)) and len(run.store.inbox()) == 2)
    run.merge()
    for island in run.members:
        until(lambda island=island: (standing := look(island)) and standing.is_global)
        assert torch.equal(flat(island.tensors), run.weights())
    assert torch.allclose(run.weights(), flat(run.start) + (flat(drawn(1)) + flat(drawn(2))) / 2, atol=1e-6)
    assert bool(errors) == outlasts_patience and audit(run.store).recomputed == [1]
