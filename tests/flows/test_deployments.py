"""Deployments on real servers, through process workers that share no folder."""

import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from cluster import real_cluster
from playwright.sync_api import sync_playwright
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import TaskRunFilter
from programs import find_tool
from tiny import REWARDS, use_reward, wait_for

import skerry
from skerry.store.islands_status import read_islands_status
from skerry.store.islands_store import IslandsStore
from skerry.store.run_store import RunStore
from skerry.store.status import read_status
from skerry.store.sweep_store import SweepStore

pytestmark = pytest.mark.usefixtures("project")

SLOW_REWARDS = "import time\n" + REWARDS.replace("    return", "    time.sleep(0.3)\n    return")


@pytest.fixture(scope="module")
def cluster():
    with real_cluster() as cluster:
        cluster.command("skerry", "deploy", cwd=cluster.folder)
        cluster.start_worker("drivers", "skerry-cpu")
        cluster.start_worker("gpu", "skerry-gpu")
        yield cluster


@pytest.fixture(autouse=True)
def nothing_is_left(cluster):
    yield
    try:
        wait_for(cluster.is_idle, 60, pause=1)
    finally:  # so that one failure does not starve the later tests
        for flow_run in cluster.unfinished():
            cluster.prefect.delete_flow_run(flow_run.id)
        for process in cluster.jobs():
            process.kill()


def deploy(cluster, name, *options):
    """Upload the project, and take it out of the workers' reach."""
    output = cluster.command("skerry", "deploy", "config.toml", f"--set=name={name}", *options).stdout
    for file in [*Path().glob("*.py"), *Path().glob("*.csv"), *Path().glob("*.jsonl")]:
        file.unlink()
    return re.search(r"Config: (s3://\S+)", output)[1]


@contextmanager
def browser(cluster):
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=find_tool("chromium"), args=["--disable-quic"])
        page = chromium.new_page(base_url=cluster.ui)
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(cluster.ui), lambda route: route.abort())
        yield page


def curve(cluster, status):
    experiments = [experiment.experiment_id for experiment in cluster.mlflow.search_experiments()]
    (run,) = cluster.mlflow.search_runs(experiments, f"tags.`skerry.run_id` = '{status.id}'")
    return sorted((m.step, m.value) for m in cluster.mlflow.get_metric_history(run.info.run_id, "reward"))


def test_a_users_csv_and_reward_start_from_the_form_and_train_on_two_nodes(cluster, prefect):
    Path("train.csv").write_text("\ufeffPrompt;answer\r\n" + "".join(f"Say {n};{n}\r\n" for n in range(7)))
    Path("config.toml").write_text(Path("config.toml").read_text().replace("train.jsonl", "train.csv"))
    expected, uri = skerry.train("config.toml"), deploy(cluster, "form")
    cluster.prefect.create_work_pool(WorkPoolCreate(name="nodes", type="process"))
    for name in ("node-a", "node-b"):
        cluster.start_worker(name, "nodes", "--limit=1")
    with browser(cluster) as page:
        page.goto(
            f"/deployments/deployment/{cluster.prefect.read_deployment_by_name('train/default').id}/run"
        )
        page.get_by_role("tabpanel", name="str").get_by_role("textbox").fill(uri)
        overrides = page.get_by_role("tabpanel", name="list")
        for setting in ("trainer.nodes=2", "placement.trainer.pool=nodes"):
            overrides.get_by_role("button", name="Add item").click()
            overrides.get_by_role("textbox").last.fill(setting)
        with page.expect_response(re.compile("create_flow_run")) as created:
            page.get_by_role("button", name="Submit").click()
        driver = created.value.json()["id"]
    wait_for(
        lambda: all(cluster.processes(node, "skerry.services.main") for node in ("node-a", "node-b")), 200, 1
    )
    assert cluster.ended(driver).is_completed()
    services = {run.name.partition("/")[2]: run.work_pool_name for run in cluster.children(driver)}
    assert services == {"trainer-0": "nodes", "trainer-1": "nodes", "inference-0": "skerry-gpu"}
    status = read_status(RunStore(cluster.store / "form"))
    assert curve(cluster, status) == [(record.step, record.reward) for record in expected.steps]
    norms = [[record.metrics["grad_norm"] for record in run.steps] for run in (status, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    cluster.power_off("node-")

    evaluation = cluster.submit("evaluate/default", uri, model=status.run)
    assert cluster.ended(evaluation).is_completed() and len(cluster.children(evaluation)) == 1
    (artifact,) = [found for found in cluster.prefect.read_artifacts() if found.flow_run_id == evaluation]
    assert json.loads(artifact.data)[0]["reward"] == status.evals[-1].reward


def test_killing_the_sampler_the_trainer_a_worker_and_the_driver_loses_nothing(cluster, prefect):
    settings = ["steps=24", "optimizer.lr=1e-3", "checkpoint.every_steps=3"]
    expected = skerry.train("config.toml", settings)
    use_reward(SLOW_REWARDS)
    uri, store = deploy(cluster, "kills"), RunStore(cluster.store / "kills")
    driver = cluster.submit("train/default", uri, *settings, "placement.lost_seconds=12")

    def reach(step, attempt):
        wait_for(lambda: (status := store.info() and read_status(store)) and status.step >= step, 300, 0.3)
        assert store.last_attempt().number == attempt

    reach(2, attempt=1)
    cluster.processes("gpu", "/inference-0-")[0].kill()
    reach(7, attempt=1)
    cluster.processes("gpu", "/trainer-0-")[0].kill()
    reach(13, attempt=2)
    cluster.power_off("gpu")
    cluster.start_worker("gpu", "skerry-gpu")
    reach(19, attempt=3)
    cluster.power_off("drivers")
    cluster.start_worker("drivers", "skerry-cpu")

    wait_for(lambda: read_status(store).state == "finished", 300, 1)
    status, last = read_status(store), store.last_attempt()
    assert (last.number, status.weights_sha256) == (4, expected.weights_sha256)
    assert cluster.ended(last.flow_run_id).is_completed() and cluster.ended(driver).is_crashed()
    assert curve(cluster, status) == [(record.step, record.reward) for record in status.steps]
    assert [(r.step, r.reward) for r in status.steps] == [(r.step, r.reward) for r in expected.steps]


def test_cancelling_in_the_ui_saves_the_last_step_and_leaves_nothing(cluster):
    use_reward(SLOW_REWARDS)
    uri, store = deploy(cluster, "cancelled"), RunStore(cluster.store / "cancelled")
    driver = cluster.submit("train/default", uri, "steps=9999", "optimizer.lr=1e-5")
    wait_for(lambda: store.history.steps(), 200, 1)
    with browser(cluster) as page:
        page.goto(f"/runs/flow-run/{driver}")
        page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name="Cancel").click()
        with page.expect_response(re.compile("set_state")):
            page.get_by_role("button", name="Cancel Flow Run").click()
    wait_for(cluster.is_idle, 60, 1)
    status = read_status(store)
    states = [state.name for state in cluster.prefect.read_flow_run_states(driver)]
    assert states[-1] == "Cancelled" and "Crashed" not in states
    assert (status.state, status.checkpoints) == ("stopped", [status.step])


def test_what_keeps_a_run_from_starting_is_named(cluster):
    uri = deploy(cluster, "refused")
    cluster.prefect.create_work_pool(WorkPoolCreate(name="empty", type="process"))
    colocated, in_a_container = "placement.type=colocated", {"env": {"SKERRY_CONTAINER": "1"}}
    cases = {
        "the work pool 'empty' has no worker": [
            colocated,
            "placement.trainer.pool=empty",
            "placement.no_worker_seconds=2",
        ],
        "there is no work pool 'nowhere'": [colocated, "placement.trainer.pool=nowhere"],
        "trainer-0 failed: trainer.device is cuda, but torch sees 0 GPUs": [colocated, "trainer.device=cuda"],
        "would vanish with the worker's temporary folder": ["store=runs"],
    }
    runs = {
        message: cluster.submit("train/default", uri, f"name=refused-{number}", *overrides)
        for number, (message, overrides) in enumerate(cases.items())
    }
    runs["would vanish with this container"] = cluster.prefect.create_flow_run_from_deployment(
        cluster.prefect.read_deployment_by_name("train/refused").id,
        parameters={"overrides": ["store=/skerry-runs"]},
        job_variables=in_a_container,
    ).id
    for message, flow_run in runs.items():
        assert (state := cluster.ended(flow_run)).is_failed() and message in state.message


def test_a_driver_that_keeps_dying_is_given_up(cluster):
    Path("crash.py").write_text("import os\ndef crash(group):\n    os._exit(9)")
    uri = deploy(cluster, "dying", "--set=envs.0.filters=['crash.py:crash']", "--set=placement.type=embedded")
    store = cluster.folder / "drivers/volume"
    first = cluster.submit(
        "train/default", uri, f"store={store}", "placement.lost_seconds=5", "placement.max_restarts=1"
    )
    last = wait_for(lambda: cluster.flow_runs(name={"any_": ["dying/restart-2"]}), 200, 1)[0]
    assert "placement.max_restarts allows no more" in cluster.ended(last.id).message
    assert cluster.ended(first).is_crashed() and RunStore(store / "dying").last_attempt().number == 2


def test_a_scheduled_sweep_fires_by_itself_on_new_data_and_never_overlaps(cluster):
    data, rows = cluster.bucket / "nightly.jsonl", Path("train.jsonl").read_bytes()
    data.write_bytes(rows)
    gate = Path("open").absolute()
    use_reward(f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.2)\n{REWARDS}")
    settings = [
        f"envs.0.data={data}",
        "eval.max_tokens=5",  # which no other test has cached
        "sweep={max_concurrent = 2, parameters = {'optimizer.lr' = [1e-7, -1, 1e-2, 1e-6]}}",
    ]
    deploy(cluster, "nightly", "--cron=* * * * *", *(f"--set={setting}" for setting in settings))
    deployment = cluster.prefect.read_deployment_by_name("sweep/nightly").id

    def firings():
        return [SweepStore(child) for child in cluster.store.children() if child.name.startswith("nightly-2")]

    def sweep_runs(state):
        return cluster.flow_runs(deployment_id={"any_": [deployment]}, state={"name": {"any_": [state]}})

    skipped, *_ = wait_for(lambda: sweep_runs("Skipped"), 300, 1)
    assert "is still running" in skipped.state.message
    gate.touch()
    wait_for(lambda: sweep_runs("Completed"), 600, 1)
    data.write_bytes(rows + b'\n{"prompt": "Say more", "answer": "1"}')
    wait_for(lambda: len(firings()) == 2, 200, 1)
    cluster.prefect.pause_deployment(deployment)
    for waiting in sweep_runs("Scheduled"):
        cluster.prefect.delete_flow_run(waiting.id)
    first, second = wait_for(lambda: len(found := sweep_runs("Completed")) == 2 and found, 600, 1)
    assert first.end_time < second.start_time or second.end_time < first.start_time

    for status in (firing.status() for firing in firings()):
        assert [bool(trial.errors) for trial in status.trials] == [False, True, False, False]
        assert status.trials[status.best].objective == max(trial.objective or 0 for trial in status.trials)
    trials = [trial for sweep in (first, second) for trial in cluster.children(sweep.id)]
    assert sorted(trial.state_name for trial in trials) == ["Completed"] * 6 + ["Failed"] * 2
    only = TaskRunFilter(
        flow_run_id={"any_": [trial.id for trial in trials]}, name={"like_": "sample-base-model"}
    )
    states = [task.state_name for task in cluster.prefect.read_task_runs(task_run_filter=only)]
    assert sorted(states) == ["Cached"] * 5 + ["Completed"]
    experiment = [cluster.mlflow.get_experiment_by_name("skerry").experiment_id]
    tags = [run.data.tags for run in cluster.mlflow.search_runs(experiment) if "trial" in run.data.tags]
    varying = ("mlflow.parentRunId", "skerry.data_sha256", "skerry.rewards_sha256")
    assert [len({run[tag] for run in tags}) for tag in varying] == [2, 2, 1]


def test_islands_run_on_their_own_pools_and_outlive_their_syncer(cluster):
    site = cluster.folder / "west/volume"  # the only place that has its tasks
    site.mkdir(parents=True)
    (site / "tasks.jsonl").write_text("".join(f'{{"prompt": "Whisper {n}"}}\n' for n in range(5)))
    Path("config.toml").write_text(
        f"""{Path("config.toml").read_text()}
        [[envs]]
        name = "secrets"
        data = "{site}/tasks.jsonl"
        rewards = ["rewards.py:letters"]

        [islands]
        sync_every = 2
        members = [
            {{ name = "east", envs = ["letters"] }},
            {{ name = "west", envs = ["secrets"], pool = "west", store = "{site}" }},
        ]"""
    )
    uri, store = deploy(cluster, "sites"), IslandsStore(cluster.store / "sites")
    cluster.prefect.create_work_pool(WorkPoolCreate(name="west", type="process"))
    cluster.start_worker("west", "west")
    first = cluster.submit(
        "islands/default", uri, "steps=12", "optimizer.lr=1e-3", "placement.lost_seconds=12"
    )
    wait_for(lambda: len(store.round_numbers()) > 1, 200, 0.3)
    for process in set(cluster.processes("drivers")) & cluster.jobs():
        process.kill()
    wait_for(lambda: store.syncer().state == "finished", 300, 1)
    assert cluster.ended(store.syncer().flow_run_id).is_completed() and store.syncer().flow_run_id != str(
        first
    )
    islands = cluster.flow_runs(tags={"all_": ["skerry-island"]})
    assert [(run.name, run.work_pool_name, run.state_name) for run in islands] == [
        ("sites/east", "skerry-gpu", "Completed"),
        ("sites/west", "west", "Completed"),
    ]
    east, west = (
        read_status(RunStore(f"{at}/sites/islands/{n}"))
        for at, n in [(cluster.store, "east"), (site, "west")]
    )
    assert east.weights_sha256 == west.weights_sha256 and read_islands_status(store).round == 6
    assert not any(b"Whisper" in (cluster.bucket / name).read_bytes() for name in cluster.bucket.files())
    cluster.power_off("west")


def test_prefects_own_deploy_registers_the_same_deployments(cluster, tmp_path):
    def registered():
        flows = ("train", "evaluate", "sweep", "islands", "inference", "trainer")
        found = [cluster.prefect.read_deployment_by_name(f"{flow}/default") for flow in flows]
        return [
            (d.entrypoint, d.work_pool_name, d.parameters, d.parameter_openapi_schema["properties"])
            for d in found
        ]

    ours = registered()
    shutil.copy(Path(__file__).parents[2] / "prefect.yaml", tmp_path)
    cluster.command("prefect", "--no-prompt", "deploy", "--all")
    assert registered() == ours
    assert all(p["description"] for *_, form in ours for p in form.values())
    assert (
        cluster.ended(cluster.submit("train/default", "nothing")).message.count("neither a config file") == 1
    )


def test_no_planted_secret_is_in_the_store_the_logs_prefect_or_mlflow(cluster):
    """It comes last, to search what all the other tests have left."""
    assert cluster.ended(cluster.submit("train/default", deploy(cluster, "secrets"))).is_completed()
    dump = cluster.command(find_tool("pg_dump"), f"postgresql://{cluster.database}").stdout.encode()
    files = [
        *cluster.folder.glob("*.log"),
        *cluster.folder.glob("mlflow.db*"),
        *cluster.folder.glob("artifacts/**/*"),
    ]
    places = [dump, *(f.read_bytes() for f in files if f.is_file())]
    places += [(cluster.bucket / name).read_bytes() for name in cluster.bucket.files()]
    assert b"secrets.json" in dump and len(places) > 20
    for planted in [*cluster.secrets.values(), "Bearer "]:
        assert not any(planted.encode() in content for content in places)
