"""A Prefect server that goes down, through a proxy in front of a real one."""

from concurrent.futures import wait
from math import inf

import pytest
from prefect import flow, settings
from prefect.client.schemas.filters import FlowRunFilter
from prefect.events.worker import EventsWorker
from proxy import CUT, Outage, proxy_for

import skerry
from skerry.flows.orchestration import all_flow_runs
from skerry.run.run import Run

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def proxy(prefect_url, monkeypatch):
    monkeypatch.setattr("skerry.flows.outages.DRAIN_SECONDS", 0.2)
    with (
        proxy_for(prefect_url) as proxy,
        settings.temporary_settings(
            {settings.PREFECT_API_URL: proxy.url, settings.PREFECT_CLIENT_MAX_RETRIES: 0}
        ),
    ):
        yield proxy


def down_from(proxy, monkeypatch, method, error=None):
    real = getattr(Run, method)

    def call(*arguments):
        proxy.outage = Outage(CUT, length=inf)
        if error:
            raise error
        return real(*arguments)

    monkeypatch.setattr(Run, method, call)


def test_a_run_on_s3_goes_on_without_it_and_nothing_is_left_to_hold_the_exit_up(
    proxy, bucket, monkeypatch, capsys
):
    down_from(proxy, monkeypatch, "connect")
    ended = EventsWorker.instance()
    status = skerry.train("config.toml", ["steps=2", f"store={bucket}/runs", "mlflow.enabled=false"])
    assert (status.state, status.step, len(status.evals)) == ("finished", 2, 2)
    assert "Prefect does not answer, so it has not been told" in capsys.readouterr().err
    assert not wait([ended._drain()], timeout=20).not_done  # which the interpreter's exit waits for


def test_a_runs_own_error_is_the_one_raised(proxy, monkeypatch):
    down_from(proxy, monkeypatch, "connect", skerry.UserError("its own"))
    with pytest.raises(skerry.UserError, match="its own"):
        skerry.train("config.toml", ["mlflow.enabled=false"])


def test_parameters_beyond_the_servers_limit_are_refused_in_words(proxy):
    with pytest.raises(skerry.UserError, match=r"Prefect refused a request: .*parameters"):
        skerry.train("config.toml", {"envs.0.system_prompt": "long " * 120_000})


@pytest.mark.parametrize("route", [rb"GET /api/admin/version", rb"POST /api/flow_runs/ "])
def test_an_outage_as_a_flow_run_starts_is_named(proxy, route):
    proxy.outage = Outage(503, length=inf, only=route)
    with pytest.raises(ConnectionError, match="Prefect does not answer"):
        skerry.train("config.toml")


def test_a_resume_does_not_depend_on_marking_the_last_flow_run(proxy, capsys):
    skerry.train("config.toml", ["steps=1", "mlflow.enabled=false"])
    proxy.outage = Outage(500, length=inf, only=rb"POST /api/flow_runs/filter")
    assert skerry.train("config.toml", ["steps=2", "mlflow.enabled=false"]).state == "finished"
    assert "may still show as running" in capsys.readouterr().err


def test_flow_runs_are_read_beyond_the_first_page(prefect, monkeypatch, tmp_path):
    made = [
        prefect.create_flow_run(flow(lambda: None, name="paged"), tags=[str(tmp_path)]).id for _ in range(5)
    ]
    read = prefect.read_flow_runs
    monkeypatch.setattr(prefect, "read_flow_runs", lambda **keywords: read(limit=2, **keywords))
    found = all_flow_runs(prefect, FlowRunFilter(tags={"all_": [str(tmp_path)]}))
    assert sorted(run.id for run in found) == sorted(made)
