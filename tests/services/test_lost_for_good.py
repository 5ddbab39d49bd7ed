import signal

import psutil
import pytest

import skerry
from skerry.monitors.console import ConsoleMonitor
from skerry.services.fleet import ProcessLauncher


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_service_that_may_not_restart_ends_the_run_with_its_name(project, prefect, monkeypatch, number):
    harmed = []

    def harm(monitor, record):
        alive = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
        for child in [] if harmed else alive:
            if "skerry.services.main" in child.cmdline():
                child.send_signal(number)
                harmed.append(child)

    monkeypatch.setattr("skerry.flows.train.Deployments", ProcessLauncher)
    monkeypatch.setattr(ConsoleMonitor, "log_step", harm)
    placement = {"type": "colocated", "lost_seconds": 8, "max_restarts": 0}
    with pytest.raises(skerry.UserError, match=r"the service trainer-0 was lost .* allows no more restarts"):
        skerry.train("config.toml", {"placement": placement})
    assert [child.is_running() for child in harmed] == [False]
