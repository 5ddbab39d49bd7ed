import sys

import psutil
import pytest
from tiny import wait_for

from skerry.config.placement import PlacementConfig
from skerry.jobs.job import JobState
from skerry.jobs.process import ProcessJob
from skerry.jobs.restarts import Restarts
from skerry.jobs.supervisor import Supervisor

FAILING = """
from skerry import UserError
from skerry.jobs.process import reported_to_parent
with reported_to_parent():
    raise UserError("no such\\nmodel")
"""


def supervise(code, max_restarts=2, **options):
    lines = []
    settings = PlacementConfig.model_construct(lost_seconds=options.pop("lost_seconds", 60))

    def start(launch):
        return ProcessJob(
            [sys.executable, "-uc", f"import os, time; launch = {launch}\n{code}"], lines.append
        )

    supervisor = Supervisor(
        "The job", start, settings, Restarts(max_restarts, lambda: 0), start_seconds=0, **options
    )
    return wait_for(lambda: (state := supervisor.poll(False)).has_ended and state), supervisor.launch, lines


def test_a_job_that_crashes_is_replaced_a_bounded_number_of_times(caplog):
    assert supervise("launch < 2 and os.kill(os.getpid(), 9)")[:2] == (JobState("finished"), 2)
    assert "The job was lost (killed by signal 9)" in caplog.text
    assert supervise("1 / 0")[:2] == (
        JobState("crashed", "exit code 1: ZeroDivisionError: division by zero"),
        2,
    )


def test_a_job_that_fails_on_the_users_input_is_not():
    assert supervise(FAILING)[:2] == (JobState("failed", "no such model"), 0)


def test_a_service_is_replaced_also_when_it_just_ends():
    assert supervise("pass", is_service=True)[1] == 2


def test_a_silent_job_is_stopped_before_the_next_starts():
    state, _, lines = supervise("print(os.getpid()); time.sleep(60)", max_restarts=1, lost_seconds=1)
    assert state == JobState("crashed", "it has been silent for 1 s")
    assert [psutil.pid_exists(int(pid)) for pid in lines] == [False, False]


@pytest.mark.parametrize(
    ("phase", "limit"), [("waiting", "wait_minutes"), ("unattended", "no_worker_seconds")]
)
def test_waiting_has_a_limit_and_the_job_is_withdrawn(phase, limit):
    class Queued:
        is_stopped = False

        def state(self):
            return JobState(phase, "on the pool 'big'")

        def stop(self, patience_seconds=0):
            self.is_stopped = True

    job = Queued()
    supervisor = Supervisor(
        "The job", lambda _: job, PlacementConfig(**{limit: 0.01}), Restarts(3, lambda: 0), 0
    )
    state = wait_for(lambda: (state := supervisor.poll(False)).has_ended and state)
    assert job.is_stopped and state == JobState("failed", f"on the pool 'big' (waited for placement.{limit})")


def test_a_job_that_is_taken_over_alive_can_be_stopped():
    job = ProcessJob(["sleep", "60"], print)
    supervisor = Supervisor("The job", lambda _: job, PlacementConfig(), Restarts(0, lambda: 0), 0)
    assert supervisor.poll(shows_life=True) == JobState("running")
    supervisor.stop()
    assert job.state().has_ended


def test_restarts_are_counted_anew_only_after_progress():
    checkpoints = [0]
    restarts = Restarts(2, lambda: checkpoints[-1])
    checkpoints.append(5)
    assert [restarts.take() for _ in range(3)] == [True, True, False]
    checkpoints.append(9)
    assert [restarts.take() for _ in range(3)] == [True, True, False]
