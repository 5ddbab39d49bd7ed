"""The artifacts of a flow run, on real Prefect."""

import json
import re
from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4
from xml.etree import ElementTree

import httpx
import pytest
from markdown_it import MarkdownIt
from prefect import flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.runtime import flow_run
from tiny import use_reward
from watching import NASTY, artifacts

import skerry
from skerry.flows.artifacts import linked
from skerry.flows.launch import launch
from skerry.monitors.chart import chart
from skerry.monitors.mlflow_sweep import MlflowSweepMonitor
from skerry.store.run_store import RunStore
from skerry.store.status import read_status
from skerry.store.sweep_store import SweepStore
from skerry.terminal import printable

pytestmark = pytest.mark.usefixtures("project", "prefect")


class Page(HTMLParser):
    """Markdown as an independent renderer reads it."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.rows, self._is_in_cell = [], [], False
        self.feed(MarkdownIt("commonmark").enable("table").render(markdown))

    def handle_starttag(self, tag, _):
        self.tags.append(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.rows[-1].append("")
            self._is_in_cell = True
        elif tag == "br":
            self.handle_data("\n")

    def handle_endtag(self, tag):
        self._is_in_cell &= tag != "td"

    def handle_data(self, data):
        if self._is_in_cell:
            self.rows[-1][-1] += data


def shapes(svg, tag):
    return ElementTree.fromstring(svg).findall(f"{{*}}{tag}")


def test_the_report_has_the_curve_and_the_extremes_with_their_text_as_text(prefect, mlflow_run):
    Path("train.jsonl").write_text("\n".join(json.dumps({"prompt": f"{n} {NASTY}"}) for n in range(4)))
    skerry.train("config.toml", {"steps": 2})
    status = skerry.train("config.toml")
    found = {artifact.key: artifact for artifact in artifacts(prefect, status)}
    assert found["progress"].data == 100
    assert found["progress"].description == f"Finished, step 4 of 4, reward {status.steps[-1].reward:.3f}"
    assert f"/runs/{mlflow_run(status).info.run_id}" in found["mlflow"].data

    svg = b64decode(re.search(r"base64,([\w+/=]*)", found["report"].data)[1])
    heights = [float(point.split(",")[1]) for point in shapes(svg, "polyline")[0].get("points").split()]
    assert [heights[i] for i in sorted(range(4), key=lambda i: -status.steps[i].reward)] == sorted(heights)
    assert len(shapes(svg, "circle")) == len(status.evals)

    page, episodes = Page(found["report"].data), RunStore(status.run).history.rollouts(4)
    assert set(page.tags) == {"p", "b", "br", "a", "img", "h3", "table", "thead", "tbody", "tr", "th", "td"}
    assert (page.tags.count("a"), page.tags.count("img")) == (1, 1)
    rows, rewards = [row for row in page.rows if row], [episode["reward"] for episode in episodes]
    assert (len(rows), rows[0][0], rows[3][0]) == (6, f"{max(rewards):.3f}", f"{min(rewards):.3f}")
    assert {row[2] for row in rows} <= {printable(episode["prompt"]) for episode in episodes}


def test_a_failed_run_says_so_and_samples_can_be_kept_out(prefect):
    use_reward("letters = lambda completions: [0.35] * len(completions)")
    with pytest.raises(skerry.UserError, match="no learning signal"):
        skerry.train("config.toml", {"steps": 12, "mlflow.samples": 0})
    found = {
        artifact.key: artifact.data for artifact in artifacts(prefect, read_status(RunStore("runs/tiny")))
    }
    assert found["progress"] == 75
    assert "failed, step 9 of 12, reward 0.350" in found["report"] and "Say" not in found["report"]


def test_a_sweeps_flow_run_links_to_its_mlflow_run(prefect, mlflow_run):
    info = SimpleNamespace(id=str(uuid4()), resolved=RunStore(skerry.train("config.toml").run).config())

    @flow
    def search():
        with linked(MlflowSweepMonitor(SweepStore("runs/sweep"), info)):
            return flow_run.id

    (artifact,) = prefect.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [launch(lambda: search)]}))
    run = mlflow_run(info).info
    assert f'href="/api/mlflow#/experiments/{run.experiment_id}/runs/{run.run_id}/' in artifact.data


def test_a_prefect_that_takes_no_artifact_stops_nothing(monkeypatch, capsys):
    request = SyncPrefectClient.request

    def failing(self, method, path, *arguments, **options):
        if path.startswith("/artifacts"):
            raise httpx.ConnectError("refused")
        return request(self, method, path, *arguments, **options)

    monkeypatch.setattr(SyncPrefectClient, "request", failing)
    assert skerry.train("config.toml").state == "finished"
    assert re.search(r"Prefect's report at \S+ failed \(ConnectError", capsys.readouterr().err)


@pytest.mark.parametrize("values", [[0.0], [5.0, 5.0], [-3e9, 1e-9, float("nan")], [1.0, 0.0] * 50_000])
def test_any_curve_fits_a_small_image(values):
    svg = chart({"a <b>": list(enumerate(values, 1))}, len(values))
    points = [point.split(",") for line in shapes(svg, "polyline") for point in line.get("points").split()]
    points += [(dot.get("cx"), dot.get("cy")) for dot in shapes(svg, "circle")]
    assert points and all(0 <= float(x) <= 720 and 0 <= float(y) <= 250 for x, y in points)
    assert len(svg) < 6000
