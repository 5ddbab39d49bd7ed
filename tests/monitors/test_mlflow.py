import socket
from contextlib import closing

import pytest
from tiny import use_reward, wait_for
from watching import artifacts

import skerry
from skerry.flows.embedded import start_mlflow
from skerry.monitors import mlflow_run as monitor
from skerry.monitors import sender
from skerry.monitors.mlflow import MlflowMonitor
from skerry.monitors.samples import sample_items
from skerry.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("project", "prefect")


def test_odd_metric_names_and_changed_parameters_do_not_end_the_run(mlflow_run, capsys):
    use_reward(
        "def letters(completions, log_metric):\n"
        "    for name in ['pass@1', '../up//', 'é (%)', 'é [%]', 'x' * 999, *map(str, range(1100))]:\n"
        "        log_metric(name, 0.5)\n"
        "    log_metric('nan', float('nan'))\n"
        "    return list(map(len, completions))"
    )
    tags = {"long": "x" * 9000, "nul": "a\0b"}
    skerry.train("config.toml", {"steps": 1})
    run = mlflow_run(skerry.train("config.toml", {"steps": 2, "mlflow.tags": tags}))
    assert sum("envs/letters/logged/" in name for name in run.data.metrics) == 1105  # all distinct
    assert (len(run.data.tags["long"]), run.data.tags["nul"]) == (8000, r"a\x00b")
    assert run.data.metrics["envs/letters/logged/pass_at_1"] == 0.5
    assert (run.data.params["steps"], run.data.tags["now.steps"]) == ("1", "2")
    assert "MLflow" not in capsys.readouterr().err


@pytest.mark.parametrize("hangs", [False, True])
def test_a_server_that_is_down_costs_nothing_and_gets_the_steps_later(
    hangs, monkeypatch, capsys, mlflow, mlflow_run
):
    with socket.create_server(("127.0.0.1", 0)) as listener, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://user:hunter2@127.0.0.1:{listener.getsockname()[1]}")
        patch.setattr(sender, "_PATIENCE_SECONDS", 1)
        if not hangs:
            listener.close()
        assert skerry.train("config.toml").state == "finished"
    output = capsys.readouterr()
    assert "MLflow lacks some of this run" in output.err
    assert "hunter2" not in output.out + output.err
    run = mlflow_run(skerry.train("config.toml"))
    assert sorted(m.step for m in mlflow.get_metric_history(run.info.run_id, "reward")) == [1, 2, 3, 4]


def test_a_tracking_server_is_honoured(monkeypatch, project, prefect):
    monkeypatch.setenv("SKERRY_HOME", str(project / "server"))
    with closing(start_mlflow()) as server:
        server.wait_until_ready()
        monkeypatch.setenv("SKERRY_HOME", str(project / "client"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        status = skerry.train("config.toml", {"mlflow.experiment": "mine"})
        client = monitor.open_client(server.url)
        (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
        assert run.data.metrics["reward"] == status.steps[-1].reward
    (link,) = [artifact.data for artifact in artifacts(prefect, status) if artifact.key == "mlflow"]
    assert f'"{server.url}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/' in link
    assert not (project / "client/mlflow.db").exists()


def test_a_run_that_someone_deletes_refuses_its_steps_and_holds_up_nothing(mlflow, mlflow_run, caplog):
    status = skerry.train("config.toml", {"steps": 1})
    with MlflowMonitor(RunStore(status.run)) as watching:
        wait_for(lambda: watching.url)
        mlflow.delete_run(mlflow_run(status).info.run_id)
        for step in (2, 3):
            watching.log_step(status.steps[0].model_copy(update={"step": step}))
    (warning,) = [record.getMessage() for record in caplog.records if record.name == sender.__name__]
    assert "did not take some of this run" in warning and "deleted" in warning


def test_an_artifact_store_that_fails_costs_no_metric(mlflow, project, capsys):
    (project / "a file").touch()
    experiment = mlflow.create_experiment(project.name, artifact_location=(project / "a file/below").as_uri())
    status = skerry.train("config.toml", {"mlflow.experiment": project.name})
    (run,) = mlflow.search_runs([experiment])
    curve = mlflow.get_metric_history(run.info.run_id, "reward")
    assert [point.value for point in curve] == [record.reward for record in status.steps]
    assert capsys.readouterr().err.count("did not take some of this run") == 1


def test_a_search_reads_every_page(mlflow, mlflow_run, monkeypatch):
    monkeypatch.setattr(monitor, "_PAGE_RUNS", 2)
    status = skerry.train("config.toml", {"steps": 1})
    parent = mlflow_run(status).info
    children = [mlflow.create_run(parent.experiment_id, tags={"child": status.id}) for _ in range(5)]
    run = monitor.MlflowRun(RunStore(status.run).config(), status.id, status.run)
    run.start()
    run.put(lambda: run.adopt("child"))
    run.close(None)
    assert [mlflow.get_parent_run(c.info.run_id).info.run_id for c in children] == [parent.run_id] * 5


def test_samples_are_spread_evenly():
    assert (sample_items(range(12), 3), sample_items("ab", 5), sample_items("ab", 0)) == (
        [0, 4, 8],
        ["a", "b"],
        [],
    )
