"""What `skerry ui` shows of a run and a sweep, in Chromium."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
from playwright.sync_api import expect, sync_playwright
from programs import find_tool
from tiny import wait_for
from watching import NASTY

import skerry
from skerry.store.run_store import RunStore
from skerry.terminal import printable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project", "prefect")]


@pytest.fixture(scope="module")
def ui():
    """The URLs of Prefect and MLflow. Neither is on its usual port, which links must survive."""
    find_tool("chromium")
    command = [sys.executable, "-P", "-m", "skerry", "ui", "--prefect-port=0", "--mlflow-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield [process.stdout.readline().split()[1] for _ in range(2)]
        finally:
            process.send_signal(signal.SIGINT)


@pytest.fixture
def page(ui):
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        chromium = playwright.chromium.launch(executable_path=find_tool("chromium"), args=flags)
        page = chromium.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.route(lambda url: not url.startswith(tuple(f"{u}/" for u in ui)), lambda route: route.abort())
        page.route(re.compile("/mlflow/assistant"), lambda route: route.abort())  # it looks for local LLMs
        yield page


def open_table(page, *path):
    """The cells of a table among the artifacts of the MLflow run that is open, by column."""
    page.get_by_role("tab", name="Artifacts").click()
    for name in path:
        page.get_by_role("listitem").get_by_text(name).last.click()
    expect(page.get_by_role("button", name="Resize Column").first).to_be_visible()
    head, *rows = [
        row.locator("[role=columnheader], [role=cell]").all_text_contents()
        for row in page.get_by_role("table").last.get_by_role("row").all()
    ]
    return dict(zip(head, zip(*rows, strict=True), strict=True))


def test_a_quickstart_leads_from_its_task_graph_to_its_curve_and_samples(model, ui, page):
    name, requests = f"quickstart-{uuid4().hex[:8]}", []
    page.on("request", lambda request: requests.append(request.url))
    rows = [json.dumps({"prompt": f"{number} {NASTY}", "answer": "a b c"}) for number in range(4)]
    Path("words.jsonl").write_text("\n".join(rows))
    settings = {"name": name, "model": model, "steps": 3, "envs.0.data": Path("words.jsonl").absolute()}
    status = skerry.train("quickstart", settings)

    def graph():
        flow_run = RunStore(status.run).last_attempt().flow_run_id
        nodes = dict(page.request.get(f"{ui[0]}/api/flow_runs/{flow_run}/graph-v2").json()["nodes"])
        return {n["label"]: {nodes[parent["id"]]["label"] for parent in n["parents"]} for n in nodes.values()}

    wait_for(lambda: "export-model" in graph())
    assert graph()["train-step-3"] == {"filter-groups-3"}
    page.goto(f"{ui[0]}/runs")
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator("canvas").first).to_be_visible()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("heading", name="report", exact=True).click()
    assert any("/graph-v2" in url for url in requests)  # so that is what the canvas drew

    report = page.get_by_test_id("markdown-display")
    expect(report).to_contain_text(f"finished, step 3 of 3, reward {status.steps[-1].reward:.3f}")
    expect(report.get_by_role("img", name="The reward by step")).to_have_js_property("naturalWidth", 720)
    assert report.get_by_role("cell").nth(2).inner_text()[2:] == printable(NASTY)
    assert (report.get_by_role("img").count(), report.get_by_role("link").count()) == (1, 1)

    report.get_by_role("link", name="Open in MLflow").click()
    expect(page).to_have_url(re.compile(f"^{re.escape(ui[1])}/#/experiments/"))
    expect(page.get_by_role("heading", name=name)).to_be_visible()
    curve = page.locator(".js-plotly-plot").nth(1)  # of envs/words/reward
    expect(curve.locator(".point")).to_have_count(3)
    drawn = curve.evaluate("plot => [plot.data[0].x, plot.data[0].y]")
    assert drawn == [[1, 2, 3], pytest.approx([record.reward for record in status.steps])]

    table = open_table(page, "samples", "step-000002.json")
    stored = RunStore(status.run).history.rollouts(2)
    assert set(table["prompt"]) == {row["prompt"] for row in stored}
    assert list(map(float, table["reward"])) == pytest.approx([row["reward"] for row in stored[::2]])
    assert not [url for url in requests if "planted" in url] and page.evaluate("window.ran") is None


def test_a_sweeps_trials_are_compared_in_mlflow(ui, page, mlflow):
    name = f"sweep-{uuid4().hex[:8]}"
    search = {"parameters": {"optimizer.lr": [0.001, 0.02]}, "max_concurrent": 2}
    status = skerry.sweep(
        "config.toml", {"name": name, "steps": 2, "mlflow.experiment": name, "sweep": search}
    )
    objectives = [trial.objective for trial in status.trials]

    experiment = mlflow.get_experiment_by_name(name).experiment_id
    page.goto(runs := f"{ui[1]}/#/experiments/{experiment}/runs?workflowType=machine_learning")
    page.locator(".ag-row", has_text=name).get_by_role("button").last.click()  # unfolds its trials
    for trial in ("trial-0-seed-0", "trial-1-seed-0"):
        page.locator(".ag-row", has_text=trial).locator(".ag-checkbox-input").first.check()
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_role("heading", name="Comparing 2 Runs")).to_be_visible()
    rates = (
        page.get_by_role("row").filter(has=page.get_by_text("optimizer.lr", exact=True)).get_by_role("cell")
    )
    expect(rates).to_have_count(2)
    assert sorted(rates.all_inner_texts()) == ["0.001", "0.02"]
    page.get_by_role("link", name="eval/letters/reward", exact=True).click()
    plot = page.locator(".js-plotly-plot", has=page.locator(".scatterlayer .trace")).first
    ends = plot.evaluate("plot => plot.data.map(line => line.y.at(-1))")  # of plain and smoothed lines
    assert all(pytest.approx(objective) in ends for objective in objectives)

    page.goto(runs)
    page.locator(".ag-row").get_by_role("link", name=name, exact=True).click()
    table = open_table(page, "trials.json")
    assert table["optimizer/lr"] == ("0.001", "0.02")
    assert list(map(float, table["objective"])) == pytest.approx(objectives)
